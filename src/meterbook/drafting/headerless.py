"""Names the columns of a table that has no header row."""

from itertools import islice

from msgspec.structs import replace

from meterbook.drafting import exports
from meterbook.drafting.source import SAMPLE, Source
from meterbook.drafting.times import is_time
from meterbook.events.event import FIELDS
from meterbook.ingest.faults import BadRow
from meterbook.ingest.files.table_rows import grid_of
from meterbook.ingest.options import FileOptions


def with_header(source: Source, options: FileOptions) -> FileOptions:
    """A table has no header if the row that would be its header has a time where others do."""
    if options.header or source.file.format not in ("csv", "sheet"):
        return options
    if not (grid := grid_of(source.file, {*FIELDS, *options.columns}, options)):
        return options
    first = grid.header.names
    places = [place for place, cell in enumerate(first) if is_time(cell, source.now)]
    below = [
        list(map(str, cells))
        for number, cells in islice(grid.rows(), SAMPLE if places else 0)
        if number > grid.header.row and not isinstance(cells, BadRow) and any(cells)
    ]
    times_below = (
        is_time(cells[place], source.now) for cells in below for place in places if cells[place:]
    )
    if not places or (below and not any(times_below)):
        return options
    width = max(map(len, [first, *below])) if grid.delimiter is None else len(first)
    known = exports.header_for(first)
    header = [*known, *(f"column_{place + 1}" for place in range(len(known), width))]
    if not known:
        source.notes.append(
            "The file has no header row, so its columns are numbered, and any number may be an id."
            " To name them, draft again with --header NAME,NAME."
        )
    return replace(options, header=header)
