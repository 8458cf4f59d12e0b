"""Records from a CSV file or a spreadsheet."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial

from meterbook.core import codec
from meterbook.core.errors import InvalidFile, quoted
from meterbook.events.event import FIELDS
from meterbook.ingest.faults import BadRow
from meterbook.ingest.files import columns, number_styles
from meterbook.ingest.files.csv_grid import csv_grid
from meterbook.ingest.files.headers import Cells, Grid, Header, as_header
from meterbook.ingest.files.input_files import InputFile
from meterbook.ingest.files.workbooks.sheet_grid import sheet_grid
from meterbook.ingest.options import DecimalMark, FileOptions, Wanted
from meterbook.ingest.shapes import with_data_unpacked
from meterbook.ingest.validation import Row


def rows(
    file: InputFile, known: Collection[str], options: FileOptions, wanted: Wanted
) -> Iterator[Row]:
    """The table's rows. A header that spells one of the `known` names takes that spelling."""
    if (grid := grid_of(file, known, options)) is None:
        return
    body = partial(_body, file.name, grid)
    try:
        names = columns.matched(grid.header.names, known)
        marks = (
            {}
            if wanted.everything_is_text
            else _decimal_marks(grid, body(), names, options, wanted)
        )
    except UnicodeError:
        raise
    except ValueError as error:
        raise InvalidFile(f"{file.name}: {error}") from None
    always, empty = {*FIELDS, *options.columns}, True
    for number, cells in body():
        empty = False
        if isinstance(cells, BadRow):
            yield number, cells
            continue
        values = list(cells)
        for place, mark in marks.items():
            values[place] = number_styles.plain(values[place], mark)
        record = dict(zip(names, values, strict=True))
        if "" in values:
            record = {
                name: value for name, value in record.items() if value != "" or name in always
            }
        yield number, with_data_unpacked(record)
    if empty and not (grid.header.all_words and grid.header.known):
        raise InvalidFile(
            f"{file.name}: has no header row; its first is {quoted(', '.join(grid.header.names))};"
            " name its columns with --header"
        )


def grid_of(file: InputFile, known: Collection[str], options: FileOptions) -> Grid | None:
    folded = set(map(columns.folded, known))
    is_sheet = file.format == "sheet"
    grid = sheet_grid(file, folded, options.sheet) if is_sheet else csv_grid(file, folded)
    if not (grid and options.header):
        return grid
    rows = partial(_padded, grid, len(options.header)) if is_sheet else grid.rows
    return Grid(as_header(0, options.header, folded), grid.delimiter, rows)


def _padded(grid: Grid, width: int) -> Iterator[Cells]:
    """A sheet does not keep the empty cells at the end of a row."""
    for number, cells in grid.rows():
        yield number, cells if isinstance(cells, BadRow) else [*cells, *[""] * (width - len(cells))]


def _body(name: str, grid: Grid) -> Iterator[Cells]:
    """The rows that hold something, each as wide as the header."""
    header, width = grid.header, len(grid.header.names)
    named = max(place for place, name in enumerate(header.names, 1) if name)
    words = set(header.names) - {""}
    for number, cells in grid.rows():
        if number > header.row and not isinstance(cells, BadRow) and len(cells) > named + 1:
            cells = _without_notes(cells, named, grid)
        if number <= header.row:
            if not isinstance(cells, BadRow) and number < header.row and _is_usage(cells, header):
                yield number, BadRow("is above the header", "above", content=codec.encode(cells))
        elif isinstance(cells, BadRow):
            yield number, cells
        elif cells.count("") == len(cells):
            continue
        elif not words.isdisjoint(cells) and len(words.intersection(cells)) > max(
            1, len(words) // 2
        ):
            # Exports that were joined end to end repeat their header, perhaps after a mark.
            if [str(cells[0]).strip('\ufeff"'), *cells[1:]] != header.names:
                raise InvalidFile(
                    f"{name}, row {number}: is another header, with other columns; split the file"
                )
        elif len(cells) < named or any(cell != "" for cell in cells[named:]):
            # A missing or extra separator would put values under the wrong headers.
            filled = (
                len(cells)
                if len(cells) < named
                else max(n for n, cell in enumerate(cells, 1) if cell != "")
            )
            problem = f"has {filled} cells, but the header has {named}"
            if grid.delimiter is None or len(cells) == width:
                problem = f"has {quoted(str(cells[filled - 1]))} in a column with no header"
            yield number, BadRow(problem, "ragged", content=codec.encode(cells))
        else:
            yield number, cells if len(cells) == width else [*cells, *[""] * width][:width]


def _without_notes(cells: Sequence[object], named: int, grid: Grid) -> Sequence[object]:
    """What is typed beside a sheet's table, past an empty column, is no part of its row."""
    own, beside = cells[:named], cells[named:]
    is_of_sheet = grid.delimiter is None or len(cells) == len(grid.header.names)
    is_apart = beside[0] == "" and own.count("") < named and not _is_usage(beside, grid.header)
    return own if is_of_sheet and is_apart else cells


def _is_usage(cells: Sequence[object], header: Header) -> bool:
    row = as_header(0, cells, ())
    return not row.all_words and row.filled >= max(3, header.filled - 1)


def _decimal_marks(
    grid: Grid, body: Iterator[Cells], names: Sequence[str], options: FileOptions, wanted: Wanted
) -> dict[int, DecimalMark]:
    field_of = {column: field for field, column in options.map.items()}
    text = {*FIELDS, "ingested_at", "source", *options.id, *wanted.texts}
    surveyed = {
        place: number_styles.Column(name, field in wanted.numbers)
        for place, name in enumerate(names)
        if (field := field_of.get(name, "value" if name == "data" else name)) in wanted.numbers
        or field not in text
    }
    good = ((number, cells) for number, cells in body if not isinstance(cells, BadRow))
    number_styles.survey(good, surveyed, options.null)
    marks = number_styles.decimal_marks(
        surveyed, grid.delimiter, options.decimal, not wanted.fields
    )
    return {place: mark for place, mark in marks.items() if mark == "," or surveyed[place].grouped}
