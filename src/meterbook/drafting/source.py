"""The file that is being drafted from, as flat rows."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from meterbook.core.errors import InvalidFile
from meterbook.drafting.profile import flattened
from meterbook.ingest.faults import BadRow
from meterbook.ingest.files import nested_rows
from meterbook.ingest.files.input_files import InputFile
from meterbook.ingest.files.reading import rows_of
from meterbook.ingest.options import FileOptions, Wanted
from meterbook.ingest.shapes import Record, Shaper, as_event_fields

SAMPLE = 2_000  # rows


class Source(Struct, frozen=True):
    file: InputFile
    now: int
    notes: list[str] = []  # what a person should check

    def records(self, options: FileOptions, wanted: Wanted | None = None) -> Iterator[Record]:
        rows = rows_of(self.file, options, wanted or Wanted())
        return (record for _, record in rows if isinstance(record, dict))

    def rows(self, options: FileOptions) -> Iterator[Record]:
        """The rows that the options would make events of."""
        shaper = Shaper(options, Wanted())
        for record in self.records(options):
            with suppress(BadRow):
                if not shaper.skips(record):
                    yield _flat(record, options)

    def rows_with_parents(self, options: FileOptions) -> Iterator[Record]:
        """The rows with all that they could inherit, since no option has named any of it yet."""
        for row, parents in self.nested(options):
            with suppress(BadRow):
                yield _flat(nested_rows.with_inherited(row, parents, None), options)

    def nested(self, options: FileOptions) -> Iterator[tuple[Record, Sequence[nested_rows.Parent]]]:
        for record in self.records(replace(options, rows=options.rows and ".")):
            for row, parents in nested_rows.within(record, options.rows or "."):
                if isinstance(row, dict):
                    yield row, parents

    def refusal(self, problem: str) -> InvalidFile:
        return InvalidFile(f"{self.file.name}: {problem}")


def _flat(record: Record, options: FileOptions) -> Record:
    row = flattened(as_event_fields(record))
    return {name: value for name, value in row.items() if value not in options.null}
