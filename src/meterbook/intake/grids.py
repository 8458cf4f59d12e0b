"""The header and the cells of a CSV file or a spreadsheet."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterator
from datetime import date, time, timedelta
from decimal import Decimal
from typing import IO

from msgspec import Struct
from python_calamine import CalamineError, CalamineWorkbook, CellError

from meterbook.errors import InvalidFile, did_you_mean, quoted
from meterbook.event import LARGEST_EVENT
from meterbook.intake import headers
from meterbook.intake.faults import BadRow
from meterbook.intake.files import InputFile
from meterbook.intake.headers import Cells, Header

_DELIMITERS = ",;\t|"
_FATAL = "spoils the rows after it"
_DIGITS_KEPT = 10**15  # by a spreadsheet


class Grid(Struct, frozen=True):
    header: Header
    delimiter: str | None  # None for a spreadsheet
    rows: Callable[[], Iterator[Cells]]  # all of them, from the top; each call starts again


def grid_of(file: InputFile, known: Collection[str], sheet: str | None) -> Grid | None:
    """The file's table, or None if it is empty. `known` holds folded names."""
    return _sheet_grid(file, known, sheet) if file.format == "sheet" else _csv_grid(file, known)


def _csv_grid(file: InputFile, known: Collection[str]) -> Grid | None:
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_EVENT))
    with file.text(newline="") as text:
        sample = text.read(LARGEST_EVENT)
    found = {
        one: headers.find(_csv_rows(io.StringIO(sample, newline=""), one), known)
        for one in _DELIMITERS
    }
    if not sample.strip(" \r\n" + _DELIMITERS):
        return None
    if not (options := [(header, one) for one, header in found.items() if header]):
        raise InvalidFile(f"{file.name}: has no header row that can be read as CSV")
    header, delimiter = max(options, key=lambda option: option[0].merit)

    def rows() -> Iterator[Cells]:
        with file.text(newline="") as text:
            for number, cells in _csv_rows(text, delimiter):
                if isinstance(cells, BadRow) and cells.cause == _FATAL:
                    raise InvalidFile(f"{file.name}, row {number}: {cells}")
                yield number, cells

    return Grid(header, delimiter, rows)


def _csv_rows(text: IO[str], delimiter: str) -> Iterator[Cells]:
    line = ""

    def lines() -> Iterator[str]:
        nonlocal line
        while line := text.readline(2 * LARGEST_EVENT):
            if len(line) == 2 * LARGEST_EVENT:
                raise OverflowError
            yield line

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
    open_quote = BadRow("a quote opens here, and takes in the rows after it", _FATAL)
    while True:
        number = reader.line_num + 1
        try:
            cells = list(map(str.strip, next(reader)))
        except StopIteration:
            return
        except OverflowError:
            yield number, BadRow(f"is longer than {LARGEST_EVENT >> 20} MiB", _FATAL)
            return
        except csv.Error:
            yield number, open_quote if reader.line_num > number else _unpadded(line, delimiter)
        else:
            # Two stray quotes can pair up, and make one cell of all the rows between.
            whole_row = reader.line_num > number and line.count(delimiter) == len(cells) - 1 > 2
            yield number, open_quote if whole_row and _swallows(cells, delimiter) else cells


def _swallows(cells: list[str], delimiter: str) -> bool:
    return any("\n" in cell and cell.count(delimiter) >= len(cells) - 1 for cell in cells)


def _unpadded(line: str, delimiter: str) -> list[str] | BadRow:
    """A line that strict CSV refuses, if only for spaces after its closing quotes."""
    tight = re.sub(rf'" +(?=[{delimiter}]|$)', '"', line.rstrip("\r\n"))
    try:
        cells = next(csv.reader([tight], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        return BadRow(f"is not valid CSV: {error}", "not CSV", content=line)
    return list(map(str.strip, cells))


def _sheet_grid(file: InputFile, known: Collection[str], name: str | None) -> Grid | None:
    try:
        workbook = CalamineWorkbook.from_filelike(file.binary())
        if name and name not in workbook.sheet_names:
            hint = did_you_mean(name, workbook.sheet_names)
            raise InvalidFile(f"{file.name}: has no sheet {quoted(name)}{hint}")
        titles = [name] if name else workbook.sheet_names
        sheets = {one: workbook.get_sheet_by_name(one, load_merged_cells=False) for one in titles}
    except CalamineError as error:
        raise InvalidFile(f"{file.name}: cannot be read as a spreadsheet: {error}") from error

    def rows(title: str) -> Iterator[Cells]:
        cells = sheets[title].iter_rows(preserve_errors=True) if sheets[title].height else iter(())
        return enumerate((list(map(_cell, row)) for row in cells), 1)

    found = {one: header for one in sheets if (header := headers.find(rows(one), known))}
    if not found:
        return None
    title, best = max(found.items(), key=lambda option: option[1].merit)
    alike = [
        one
        for one, header in found.items()
        if header.is_sure
        or header.merit == best.merit
        or (header.filled >= best.filled and not header.all_words)
    ]
    if len(alike) > 1:
        listed = ", ".join(map(quoted, alike))
        raise InvalidFile(
            f"{file.name}: the sheets {listed} could each be meant; name one with --sheet"
        )
    return Grid(best, None, lambda: rows(title))


def _cell(value: object) -> object:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float):
        # A spreadsheet holds a double; its shortest decimal is what was typed.
        return (
            int(value) if value.is_integer() and abs(value) < _DIGITS_KEPT else Decimal(repr(value))
        )
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, CellError):
        return value.value
    return str(value) if isinstance(value, timedelta) else value
