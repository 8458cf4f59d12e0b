"""Rewrites segments by month and then by customer, so that a reader opens few of them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta

import pyarrow as pa
from msgspec import Struct
from sqlalchemy import delete, func, select

from meterbook.core.errors import Damaged
from meterbook.core.instants import from_micros
from meterbook.core.runtime.duckdb_sessions import DuckDBSession, gathered
from meterbook.events.event import STORED
from meterbook.events.store import key_index, rewritten, segment_files, segments
from meterbook.events.store.chain import Log
from meterbook.events.store.scope import Scope
from meterbook.events.store.segment_files import SEGMENT_ROWS
from meterbook.events.store.segments import Segment
from meterbook.events.store.sorting import Sorter, sorter
from meterbook.storage import rows, schema

# A reader that pinned a segment before the swap has this long to fetch it.
KEPT_FOR = timedelta(hours=6)

_MONTH = "date_diff('month', TIMESTAMP '1970-01-01', make_timestamp(occurred_at))"
_COLUMNS = ", ".join(STORED.names)
_TALLY = f"SELECT count(*), coalesce(sum(hash({_COLUMNS})), 0) FROM"


class Compaction(Struct, frozen=True):
    events: int
    segments_before: int
    segments_after: int
    deleted: int  # segments that an earlier compaction replaced


def compact(log: Log) -> Compaction:
    deleted = _delete_replaced(log)
    key_index.shrink_recent(log.database)
    with log.database.write() as tx:
        segments.seal(tx, log.now())
    with log.database.read() as tx:
        live, began = segments.pin(tx, Scope()), rewritten.last_rewrite(tx)
    live = [segment for segment in live if not segment.place]
    old = [segment for segment in live if segment.run is None]
    if not old:
        return Compaction(0, 0, 0, deleted)
    with sorter(STORED) as events:
        events.add(_contents(log, old))
        merged = _worth_merging(events.session, live)
        events.add(_contents(log, merged))
        old += merged
        expected = _tally(log, events.session, old)
        run, new = max(segment.id for segment in old), []
        for part in _in_order(events):
            packed = segment_files.pack(part)
            with log.database.write() as tx:
                rewritten.refuse_if_rewritten(tx, began)
                new += segments.store(tx, packed, log.now(), run, live=False)
        if _tally(log, events.session, _listed(log, new)) != expected:
            raise Damaged("a compaction did not write what it read; the log is unchanged")
    with log.database.write() as tx:
        rewritten.refuse_if_rewritten(tx, began)  # it has deleted the hidden segments' files
        segments.swap(tx, [segment.id for segment in old], new, log.now())
    return Compaction(expected[0], len(old), len(new), deleted)


def _contents(log: Log, wanted: Iterable[Segment]) -> Iterator[pa.Table]:
    sieve = segments.Sieve(Scope(), STORED.names)
    return (sieve.fetched(log.database.read, segment) for segment in wanted)


def _worth_merging(session: DuckDBSession, live: Sequence[Segment]) -> list[Segment]:
    """Earlier runs that are small beside what is new, so an event is rewritten only a few times."""
    runs: dict[int, dict[int, list[Segment]]] = defaultdict(lambda: defaultdict(list))
    for segment in live:
        if segment.run is not None:
            start = from_micros(segment.first_at)
            runs[(start.year - 1970) * 12 + start.month - 1][segment.run].append(segment)
    chosen = []
    for month, size in session.execute(
        f"SELECT {_MONTH}, count(*) FROM events GROUP BY 1"
    ).fetchall():
        for run in sorted(runs[month].values(), key=_events_in):
            if _events_in(run) <= max(2 * size, SEGMENT_ROWS):
                chosen += run
                size += _events_in(run)
    return chosen


def _events_in(run: Sequence[Segment]) -> int:
    return sum(segment.events for segment in run)


def _in_order(events: Sorter) -> Iterator[pa.Table]:
    months = events.session.execute(f"SELECT DISTINCT {_MONTH} FROM events ORDER BY 1").fetchall()
    for (month,) in months:
        yield from events.ordered("customer, occurred_at, seq", SEGMENT_ROWS, f"{_MONTH} = {month}")


def _listed(log: Log, ids: Sequence[int]) -> list[Segment]:
    with log.database.read() as tx:
        return [
            segment
            for part in rows.in_parts(ids)
            for segment in segments.listed(tx, schema.segments.c.id.in_(part))
        ]


def _tally(log: Log, session: DuckDBSession, wanted: Sequence[Segment]) -> tuple[int, int]:
    count = total = 0
    for part in gathered(_contents(log, wanted), 2 * SEGMENT_ROWS):
        session.register("part", part)
        events, hashes = session.execute(f"{_TALLY} part").fetchall()[0]
        count, total = count + events, total + hashes
    return count, total


def _delete_replaced(log: Log) -> int:
    table = schema.segments
    # The highest id stays, so that no id is ever given out twice.
    newest = select(func.max(table.c.id)).scalar_subquery()
    stale = ~table.c.live & (table.c.changed_at <= log.now() - KEPT_FOR) & (table.c.id < newest)
    stale &= table.c.place.is_(None)  # or nothing would know of a file that is yet to be deleted
    deleted = 0
    while True:
        with log.database.write() as tx:
            ids = tx.scalars(select(table.c.id).where(stale).limit(100)).all()
            for holder in (schema.segment_files, table):
                tx.execute(delete(holder).where(holder.c.id.in_(ids)))
        if not ids:
            return deleted
        deleted += len(ids)
        log.database.give_way()
