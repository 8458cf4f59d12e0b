"""The header and the cells of a CSV file."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from typing import IO

from meterbook.core.errors import InvalidFile
from meterbook.events.event import LARGEST_EVENT
from meterbook.ingest.faults import BadRow
from meterbook.ingest.files import headers
from meterbook.ingest.files.headers import Cells, Grid
from meterbook.ingest.files.input_files import InputFile

_DELIMITERS = ",;\t|"
_FATAL = "spoils the rows after it"


def csv_grid(file: InputFile, known: Collection[str]) -> Grid | None:
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_EVENT))
    with file.text(newline="") as text:
        sample = text.read(LARGEST_EVENT)
    found = {
        delimiter: headers.find(_csv_rows(io.StringIO(sample, newline=""), delimiter), known)
        for delimiter in _DELIMITERS
    }
    if not sample.strip(" \r\n" + _DELIMITERS):
        return None
    if not (options := [(header, delimiter) for delimiter, header in found.items() if header]):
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
