"""Finds the table in a bank's file, among the lines that are above and below it."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from msgspec import Struct

from meterbook.core.errors import InvalidFile, quoted
from meterbook.ingest.faults import BadRow
from meterbook.ingest.files import statement_columns, table_rows
from meterbook.ingest.files.headers import ROWS_SEARCHED, Cells, Grid
from meterbook.ingest.files.input_files import InputFile
from meterbook.ingest.files.statement_columns import Layout, layout_of, meaning_of
from meterbook.ingest.options import FileOptions


class Line(Struct, frozen=True):
    row: int
    cells: Sequence[Any]  # at least as many as the header has
    section: int  # 0 above the header; it goes up each time that the header is repeated
    problem: str | None = None  # why its cells may not be under their headers


def read(file: InputFile, options: FileOptions) -> tuple[Layout, list[Line]]:
    if file.format not in ("csv", "sheet"):
        raise InvalidFile(f"{file.name}: a statement must be a CSV file or a spreadsheet")
    grid = table_rows.grid_of(file, [*statement_columns.KNOWN, *options.columns], options)
    if grid is None:
        raise InvalidFile(f"{file.name}: is empty")
    header_row, layout = _header(file.name, grid, options)
    return layout, list(_lines(file.name, grid, header_row, layout.names))


def _header(name: str, grid: Grid, options: FileOptions) -> tuple[int, Layout]:
    """The first row that has the columns. An account's details can look like a header too."""
    likeliest: Cells = (grid.header.row, grid.header.names)
    top = [likeliest] if options.header else list(islice(grid.rows(), ROWS_SEARCHED))
    problems: dict[int, str] = {}
    for number, cells in (*top, likeliest):
        if isinstance(cells, BadRow):
            continue
        try:
            layout = layout_of([str(cell) for cell in cells], options.map)
        except ValueError as error:
            problems[number] = str(error)
            continue
        if not layout.lacks:
            return number, layout
        what = "amounts" if layout.lacks == "amount" else "invoice numbers or remittance text"
        problems[number] = (
            f"no column of {what} is among {quoted(', '.join(filter(None, layout.names)))}; name it"
            f" with --map {layout.lacks}=COLUMN, or name every column with --header if the file"
            " has no header row"
        )
    raise InvalidFile(f"{name}: {problems[grid.header.row]}")


def _lines(name: str, grid: Grid, header_row: int, header: Sequence[str]) -> Iterator[Line]:
    named, repeats = _width(header), 0
    for number, cells in grid.rows():
        section = 0 if number < header_row else 1 + repeats
        if isinstance(cells, BadRow):
            yield Line(number, [cells.content or "", *[""] * named], section, str(cells))
            continue
        if number == header_row or not (width := _width(cells)):
            continue
        if section and [str(cells[0]).strip('\ufeff"'), *cells[1:width]] == [*header[:named]]:
            repeats += 1
            continue
        if section and _is_a_header(cells):
            raise InvalidFile(
                f"{name}, row {number}: is another header, with other columns; split the file"
            )
        # A missing or extra separator would put values under the wrong headers.
        is_ragged = grid.delimiter is not None and (
            len(cells) < named or (width > named and len(cells) != len(header))
        )
        is_ragged = is_ragged or (grid.delimiter is not None and any(cells[named : named + 1]))
        problem = f"has {max(width, min(len(cells), named))} cells, but the header has {named}"
        yield Line(number, [*cells, *[""] * named], section, problem if is_ragged else None)


def _width(cells: Sequence[Any]) -> int:
    return max((place for place, cell in enumerate(cells, 1) if cell != ""), default=0)


def _is_a_header(cells: Sequence[Any]) -> bool:
    words = [str(cell) for cell in cells if cell != ""]
    if any(letter.isdecimal() for word in words for letter in word[:1]):
        return False
    meanings = {meaning_of(word) for word in words} - {None}
    return len(meanings) >= 3 and bool(meanings & {"amount", "credit"})
