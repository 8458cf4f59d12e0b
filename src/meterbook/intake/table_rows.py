"""Records from a CSV file or a spreadsheet."""

from collections.abc import Collection, Iterator, Sequence

from meterbook import codec
from meterbook.errors import InvalidFile
from meterbook.event import FIELDS
from meterbook.intake import columns, number_styles
from meterbook.intake.faults import BadRow
from meterbook.intake.files import InputFile
from meterbook.intake.grids import Cells, Grid, grid_of
from meterbook.intake.options import DecimalMark, FileOptions, Wanted
from meterbook.intake.shapes import with_data_unpacked
from meterbook.intake.validation import Row


def rows(
    file: InputFile, known: Collection[str], options: FileOptions, wanted: Wanted
) -> Iterator[Row]:
    """The table's rows. A header that spells one of the `known` names takes that spelling."""
    if (grid := grid_of(file, known, options.sheet)) is None:
        return
    try:
        names = columns.matched(grid.headers, known)
    except ValueError as error:
        raise InvalidFile(f"{file.name}: {error}") from None
    try:
        marks = {} if wanted.everything_is_text else _decimal_marks(grid, names, options, wanted)
    except ValueError as error:
        if isinstance(error, UnicodeError):
            raise
        raise InvalidFile(f"{file.name}, {error}") from None
    always = {*FIELDS, *options.columns}
    for number, cells in _filled(grid):
        if isinstance(cells, BadRow):
            yield number, cells
            continue
        values = list(cells)
        for place, mark in marks.items():
            values[place] = number_styles.plain(values[place], mark)
        named = zip(names, values, strict=True)
        yield number, with_data_unpacked({k: v for k, v in named if v != "" or k in always})


def _filled(grid: Grid) -> Iterator[Cells]:
    """The rows that hold something, each as wide as the header."""
    headers, width = list(grid.headers), len(grid.headers)
    named = max((place for place, header in enumerate(headers, 1) if header), default=0)
    for number, cells in grid.body():
        if isinstance(cells, BadRow):
            yield number, cells
        elif cells.count("") == len(cells) or _is_header(cells, headers):
            continue
        elif len(cells) == width:
            yield number, cells
        elif len(cells) < named or any(cells[width:]):
            # A missing or extra separator would put values under the wrong headers.
            problem = f"has {len(cells)} cells, but the header has {width}"
            yield number, BadRow(problem, "ragged", content=codec.encode(cells))
        else:
            yield number, [*cells, *[""] * width][:width]


def _is_header(cells: Sequence[object], headers: list[str]) -> bool:
    """Exports that were joined end to end repeat their header, perhaps after a byte-order mark."""
    return cells[1:] == headers[1:] and str(cells[0]).strip('\ufeff"') == headers[0]


def _decimal_marks(
    grid: Grid, names: Sequence[str], options: FileOptions, wanted: Wanted
) -> dict[int, DecimalMark]:
    field_of = {column: field for field, column in options.map.items()}
    text = {*FIELDS, "ingested_at", "source", *options.id, *wanted.texts}
    surveyed = {
        place: number_styles.Column(name, field in wanted.numbers)
        for place, name in enumerate(names)
        if (field := field_of.get(name, "value" if name == "data" else name)) in wanted.numbers
        or field not in text
    }
    good = ((number, cells) for number, cells in _filled(grid) if not isinstance(cells, BadRow))
    number_styles.survey(good, surveyed, options.null)
    return number_styles.decimal_marks(surveyed, grid.delimiter, options.decimal, not wanted.fields)
