"""Sorts more events than fit in memory, however large each one is."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from meterbook.core.runtime import temporary
from meterbook.core.runtime.duckdb_sessions import DuckDBSession, duckdb_session, load, streamed
from meterbook.events.event import STORED, texts_of, with_column

# DuckDB holds thousands of rows at once, whatever their size, so longer data waits in a file.
_LONGEST_SORTED = 2_000
_BYTES_READ_BACK = 48 << 20
_PLACE = [pa.field("data_start", pa.int64()), pa.field("data_size", pa.int64())]


class Sorter:
    """`session` has the rows as the table `events`, in which long `data` is null."""

    def __init__(self, session: DuckDBSession, schema: pa.Schema, long_data: IO[bytes]) -> None:
        self.session, self._schema, self._long_data = session, schema, long_data
        self._loaded = pa.schema([*schema, *_PLACE])
        self.add(())

    def add(self, tables: Iterable[pa.Table]) -> None:
        load(self.session, "events", self._loaded, map(self._without_long_data, tables))

    def ordered(self, by: str, rows: int, where: str = "true") -> Iterator[pa.Table]:
        """In parts of at most so many rows."""
        query = f"FROM events WHERE {where} ORDER BY {by}"
        for part in streamed(self.session, query, self._loaded, rows):
            if part["data_size"].null_count == part.num_rows:
                yield part.select(self._schema.names)
                continue
            size_so_far = pc.cumulative_sum(pc.fill_null(part["data_size"], 0))
            piece_of_row = pc.divide(size_so_far, _BYTES_READ_BACK)
            for piece in pc.unique(piece_of_row):
                yield self._with_long_data(part.filter(pc.equal(piece_of_row, piece)))

    def _without_long_data(self, events: pa.Table) -> pa.Table:
        events = events.select(self._schema.names)
        is_long = pc.greater(pc.binary_length(events["data"]), _LONGEST_SORTED)
        starts = sizes = pa.nulls(events.num_rows, pa.int64())
        if pc.any(is_long).as_py():
            sizes = pc.if_else(is_long, pc.binary_length(events["data"]), None).cast(pa.int64())
            ends = pc.cumulative_sum(sizes, self._long_data.seek(0, 2), skip_nulls=True)
            starts = pc.subtract(ends, sizes)
            with temporary.room_needed():
                for data in events["data"].filter(is_long):
                    self._long_data.write(data.as_buffer())
                self._long_data.flush()
            events = with_column(events, "data", pc.if_else(is_long, None, events["data"]))
        return events.append_column(_PLACE[0], starts).append_column(_PLACE[1], sizes)

    def _with_long_data(self, events: pa.Table) -> pa.Table:
        def read(start: int | None, size: int) -> bytes:
            if start is None:
                return b""
            self._long_data.seek(start)
            return self._long_data.read(size)

        starts, sizes = events["data_start"], events["data_size"]
        long_data = texts_of(list(map(read, starts.to_pylist(), sizes.to_pylist())))
        data = pc.if_else(pc.is_valid(starts), long_data, events["data"])
        return with_column(events.select(self._schema.names), "data", data)


class InSeqOrder:
    """Hands out events that come in seq order, up to one seq after another."""

    def __init__(self, parts: Iterator[pa.Table]) -> None:
        self._parts, self._waiting = parts, STORED.empty_table()

    def through(self, seq: int) -> pa.Table:
        waiting = self._waiting
        while not waiting.num_rows or waiting["seq"][-1].as_py() <= seq:
            if (more := next(self._parts, None)) is None:
                break
            waiting = pa.concat_tables([waiting, more])
        end = bisect_right(waiting["seq"], seq, key=lambda found: found.as_py())
        self._waiting = waiting.slice(end)
        return waiting.slice(0, end)

    def count_rest(self) -> int:
        return len(self._waiting) + sum(map(len, self._parts))


@contextmanager
def sorter(schema: pa.Schema) -> Iterator[Sorter]:
    with duckdb_session() as session, TemporaryFile() as long_data:
        yield Sorter(session, schema, long_data)
