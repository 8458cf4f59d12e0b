"""The log as another biller may have seen it: without late events, or with their repeats."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from sqlalchemy import select

from meterbook.core.instants import to_micros
from meterbook.events import set_aside
from meterbook.events.event import STORED, with_column
from meterbook.events.store.scope import ALWAYS, Scope
from meterbook.events.store.view import View
from meterbook.ingest.faults import BadRow
from meterbook.ingest.times import TimeReader
from meterbook.storage.schema import conflicts

COLUMNS = [name for name in STORED.names if name != "import_id"]
_FIRST_COPY = 1 << 50  # of the seqs that repeats are given, above any real one
_SAID_ARRIVAL = r'"ingested_at":"?(?P<at>[^",}]+)'


class Repeats(IntEnum):
    """Which repeats count as new events."""

    NONE = 0
    SENT = 1  # but for those of a whole file that was imported again, which is mostly our own doing
    ALL = 2


class Scenario(Struct, frozen=True):
    cutoff: int = ALWAYS[1]  # what arrived after it is missed
    repeats: Repeats = Repeats.NONE


class Deliveries:
    """When each event arrived, and how often."""

    def __init__(self, view: View) -> None:
        self.view = view

    @cached_property
    def _repeated(self) -> dict[Repeats, pa.Array]:
        with self.view.database.read() as tx:
            found = [(pa.array(seqs, pa.int64()), its) for seqs, its in set_aside.every_repeat(tx)]
        none = pa.array([], pa.int64())
        return {
            Repeats.SENT: pa.concat_arrays([none, *(seqs for seqs, again in found if not again)]),
            Repeats.ALL: pa.concat_arrays([none, *(seqs for seqs, _ in found)]),
        }

    @cached_property
    def conflicting(self) -> pa.Table:
        """Repeats that said something else. A biller that does not deduplicate counts them too."""
        with self.view.database.read() as tx:
            found = [
                row._asdict()
                | {name: to_micros(getattr(row, name)) for name in ("occurred_at", "ingested_at")}
                | {"id": row.event_id, "seq": _FIRST_COPY - n, "corrects": row.origin}
                | {"backfill": False}
                for n, row in enumerate(tx.execute(select(conflicts)), 1)
            ]
        return pa.Table.from_pylist(found, STORED).select(COLUMNS)

    @property
    def kinds(self) -> list[Repeats]:
        """Those that make a difference."""
        sent, every = (len(self._repeated[its]) for its in (Repeats.SENT, Repeats.ALL))
        return [Repeats.SENT] * bool(sent or len(self.conflicting)) + [Repeats.ALL] * (every > sent)

    def copies(self, events: pa.Table, repeats: Repeats, counted: int = 0) -> pa.Table:
        """A row for each time that one of the events came again. `counted` rows came before."""
        origins = pc.coalesce(events["corrects"], events["seq"]).combine_chunks()
        places = pc.index_in(self._repeated[repeats], origins).drop_null()
        seqs = pa.arange(_FIRST_COPY + counted, _FIRST_COPY + counted + len(places))
        copies = with_column(events.take(places), "corrects", origins.take(places))
        return with_column(copies, "seq", seqs)


def arrivals(events: pa.Table) -> pa.ChunkedArray:
    """An export that is imported later has the real times in a column `ingested_at` of its own."""
    times = events["ingested_at"]
    if pc.any(pc.match_substring(events["data"], '"ingested_at":')).as_py():
        said = pc.struct_field(pc.extract_regex(events["data"], _SAID_ARRIVAL), "at")
        times = pc.coalesce(_in_micros(said), times)
    # Without its correction an event would be missing whole, which is not what they saw.
    return pc.if_else(pc.is_null(events["corrects"]), times, 0)


def _in_micros(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    with suppress(pa.ArrowInvalid):
        return pc.divide(texts.cast(pa.timestamp("ns", "UTC")).cast(pa.int64()), 1_000)
    times, distinct = TimeReader("UTC", None, alone=True), pc.unique(texts)

    def read(text: str | None) -> int | None:
        with suppress(BadRow):
            return times.read(text, "ingested_at")
        return None

    return pa.array(map(read, distinct.to_pylist()), pa.int64()).take(pc.index_in(texts, distinct))


def of_each(events: pa.Table, by_customer: Mapping[str, int]) -> pa.ChunkedArray:
    """The number of each event's customer."""
    places = pc.index_in(events["customer"], pa.array(by_customer, pa.string()))
    return pc.take(pa.array(by_customer.values(), pa.int64()), places)


class AsSeen:
    """A reader for metering, with a scenario for each customer."""

    def __init__(self, deliveries: Deliveries, scenarios: Mapping[str, Scenario]) -> None:
        self._deliveries = deliveries
        self._cutoffs = {name: its.cutoff for name, its in scenarios.items()}
        self._repeats = {name: int(its.repeats) for name, its in scenarios.items()}

    def standing(self, scope: Scope, columns: Sequence[str]) -> Iterator[pa.Table]:
        kinds, counted = {*self._repeats.values()} - {Repeats.NONE}, 0
        misses_any = min(self._cutoffs.values()) < ALWAYS[1]
        wanted = [*columns, *["ingested_at", "data"] * misses_any]
        for events in self._deliveries.view.standing(scope, wanted):
            if misses_any:
                events = events.filter(
                    pc.less_equal(arrivals(events), of_each(events, self._cutoffs))
                )
            yield events
            for kind in kinds:
                theirs = events.filter(pc.equal(of_each(events, self._repeats), kind))
                yield (copies := self._deliveries.copies(theirs, Repeats(kind), counted))
                counted += len(copies)
        if kinds:
            others = self._deliveries.conflicting
            yield others.filter(pc.greater(of_each(others, self._repeats), int(Repeats.NONE)))
