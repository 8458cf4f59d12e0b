"""Finds the header in a CSV file or a spreadsheet, and reads the cells under it."""

import csv
import io
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import islice
from typing import IO, Any

from msgspec import Struct

from meterbook.errors import InvalidFile, did_you_mean, quoted
from meterbook.event import LARGEST_EVENT
from meterbook.intake.columns import folded
from meterbook.intake.faults import BadRow
from meterbook.intake.files import InputFile

_DELIMITERS = ",;\t|"
_ROWS_ABOVE_HEADER = 100

# A row's number, and its cells or why it has none.
Cells = tuple[int, Sequence[Any] | BadRow]


class Grid(Struct, frozen=True):
    headers: Sequence[str]
    delimiter: str | None  # None for a spreadsheet
    body: Callable[[], Iterator[Cells]]  # each call starts again


class _Candidate(Struct, frozen=True, order=True):
    """A row that may be the header. The likeliest sorts last."""

    known: int
    width: int
    earliness: int
    headers: list[str]


def grid_of(file: InputFile, wanted: Collection[str], sheet: str | None) -> Grid | None:
    """The file's table; None if the file is empty."""
    known = frozenset(map(folded, wanted))
    return _sheet_grid(file, known, sheet) if file.format == "sheet" else _csv_grid(file, known)


def _likeliest_header(rows: Iterable[Cells], known: frozenset[str]) -> _Candidate | None:
    candidates = []
    for number, cells in islice(rows, _ROWS_ABOVE_HEADER):
        if not isinstance(cells, BadRow) and any(cells):
            headers = [str(cell) for cell in cells]
            matches = len(known.intersection(map(folded, headers)))
            words = sum(any(map(str.isalpha, header)) for header in headers)
            # One known word may be a title or a value; then the row with most words wins.
            candidates.append(_Candidate(matches * (words > 1), words, -number, headers))
    return max(candidates, default=None)


def _csv_grid(file: InputFile, known: frozenset[str]) -> Grid | None:
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_EVENT))
    with file.text(newline="") as text:
        sample = text.read(LARGEST_EVENT)
    options = [
        (header, delimiter)
        for delimiter in _DELIMITERS
        if (
            header := _likeliest_header(
                _csv_rows(io.StringIO(sample, newline=""), delimiter), known
            )
        )
    ]
    if not options:
        if sample.strip(" \r\n" + _DELIMITERS):
            raise InvalidFile(f"{file.name}: has no header row that can be read as CSV")
        return None
    header, delimiter = max(options, key=lambda option: option[0])

    def body() -> Iterator[Cells]:
        with file.text(newline="") as text:
            for number, cells in _csv_rows(text, delimiter):
                if isinstance(cells, BadRow) and cells.cause == "open quote":
                    raise InvalidFile(f"{file.name}, row {number}: {cells}")
                if number > -header.earliness:
                    yield number, cells

    return Grid(header.headers, delimiter, body)


def _csv_rows(text: IO[str], delimiter: str) -> Iterator[Cells]:
    line = ""

    def lines() -> Iterator[str]:
        nonlocal line
        while line := text.readline(2 * LARGEST_EVENT):
            if len(line) == 2 * LARGEST_EVENT:
                raise OverflowError
            yield line

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        number = reader.line_num + 1
        try:
            yield number, [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except OverflowError:
            yield number, BadRow(f"is longer than {LARGEST_EVENT >> 20} MiB", "open quote")
            return
        except csv.Error as error:
            if reader.line_num > number:  # it has swallowed other rows
                yield number, BadRow(f"a quote opens here and is not closed: {error}", "open quote")
            else:
                yield number, BadRow(f"is not valid CSV: {error}", "not CSV", content=line)


def _sheet_grid(file: InputFile, known: frozenset[str], name: str | None) -> Grid | None:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        workbook = CalamineWorkbook.from_filelike(file.binary())
        if name and name not in workbook.sheet_names:
            hint = did_you_mean(name, workbook.sheet_names)
            raise InvalidFile(f"{file.name}: has no sheet {quoted(name)}{hint}")
        sheets = {
            one: workbook.get_sheet_by_name(one, load_merged_cells=False)
            for one in ([name] if name else workbook.sheet_names)
        }
    except CalamineError as error:
        raise InvalidFile(f"{file.name}: cannot be read as a spreadsheet: {error}") from error

    def rows(title: str) -> Iterator[Cells]:
        cells = sheets[title].iter_rows() if sheets[title].height else iter(())
        return enumerate(([_cell(one) for one in row] for row in cells), 1)

    headers = {one: header for one in sheets if (header := _likeliest_header(rows(one), known))}
    if not headers:
        return None
    title = max(headers, key=lambda one: headers[one].known)
    if (
        len(alike := [one for one in headers if headers[one].known >= min(3, headers[title].known)])
        > 1
    ):
        listed = ", ".join(map(quoted, alike))
        raise InvalidFile(
            f"{file.name}: the sheets {listed} could each be meant; name one with --sheet"
        )
    return Grid(
        headers[title].headers, None, lambda: islice(rows(title), -headers[title].earliness, None)
    )


def _cell(value: object) -> object:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float):
        # A spreadsheet holds a double; its shortest decimal is what was typed.
        return int(value) if value.is_integer() and abs(value) < 10**15 else Decimal(repr(value))
    if isinstance(value, date | time):
        return value.isoformat()
    return str(value) if isinstance(value, timedelta) else value
