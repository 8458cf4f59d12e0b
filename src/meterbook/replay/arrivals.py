"""The events of several files, in the order that they say they arrived."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from meterbook.events.event import ARRIVAL, INCOMING, with_column
from meterbook.events.store.sorting import Sorter
from meterbook.ingest.files.spool import CHUNK_ROWS, SpooledFile

SCHEMA = pa.schema([*INCOMING, *ARRIVAL])


class Arrivals:
    """A file's `import_id` is its place in the list. An event with no arrival is punctual."""

    def __init__(self, events: Sorter, import_files: Sequence[SpooledFile]) -> None:
        self.import_files, self._events = import_files, events
        events.add(_stamped(import_files))
        summary = "SELECT count(*), min(ingested_at), max(occurred_at), list(DISTINCT source)"
        found = events.session.execute(f"{summary} FROM events").fetchall()[0]
        self.count: int = found[0]
        self.first_arrival: int = found[1]
        self.last_at: int = found[2]
        self.sources: set[str | None] = set(found[3])

    def in_order(self, unnamed_source: str) -> Iterator[pa.Table]:
        for events in self._events.ordered('ingested_at, import_id, "row"', CHUNK_ROWS):
            named = pc.fill_null(events["source"], unnamed_source)
            yield with_column(events, "source", named)


def _stamped(import_files: Sequence[SpooledFile]) -> Iterator[pa.Table]:
    for place, import_file in enumerate(import_files, 1):
        for chunk in import_file.chunks():
            if (events := chunk.events).num_rows:
                arrival = pc.coalesce(events["ingested_at"], events["occurred_at"])
                stamps = [arrival, events["source"], pa.repeat(place, events.num_rows)]
                yield pa.table([*events.select(INCOMING.names).columns, *stamps], schema=SCHEMA)
