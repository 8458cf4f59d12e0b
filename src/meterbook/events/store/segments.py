"""Events as Parquet files inside the database, each with the ranges that it covers."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import asdict
from sqlalchemy import Connection, desc, func, select, update
from xxhash import xxh3_128_hexdigest

from meterbook.core import codec
from meterbook.core.errors import Damaged, Refused, Unavailable
from meterbook.events.store import archive_files, archived, batch_groups, recent
from meterbook.events.store.scope import Scope
from meterbook.events.store.segment_files import Packed, Ranges, from_parquet, pack
from meterbook.storage import rows
from meterbook.storage.prepared import Prepared
from meterbook.storage.schema import archived_batches, head, recent_batches, segment_files, segments

OVERTAKEN = "a compaction got there first, and the log is unchanged; try again"
_COUNTS = Prepared(
    select(
        select(func.sum(segments.c.events)).where(segments.c.live).scalar_subquery(),
        select(func.sum(recent_batches.c.events)).scalar_subquery(),
        select(archived_batches.c.total).order_by(desc("last_seq")).limit(1).scalar_subquery(),
        head.c.events - func.coalesce(head.c.deleted, 0),
    )
)


class Segment(Ranges, frozen=True):
    id: int
    size: int
    digest: str
    run: int | None
    place: str | None
    types: str | None


def store(
    tx: Connection,
    packed: Sequence[Packed],
    now: datetime,
    run: int | None = None,
    live: bool = True,
) -> list[int]:
    """Those that are not `live` stay hidden until they are swapped in."""
    first = rows.next_id(tx, segments)
    for number, (ranges, parquet) in enumerate(packed, first):
        file = {"id": number, "size": len(parquet), "digest": xxh3_128_hexdigest(parquet)}
        state = {"live": live, "changed_at": now, "run": run}
        rows.add(tx, segments, [{**asdict(ranges), **file, **state}])
        rows.add(tx, segment_files, [{"id": number, "parquet": parquet}])
    return list(range(first, first + len(packed)))


def seal(tx: Connection, now: datetime) -> None:
    """Make a segment of the recent batches."""
    store(tx, pack(recent.take_all(tx)), now)
    tx.execute(update(head), {"unsealed": 0})


def swap(tx: Connection, old: Sequence[int], new: Sequence[int], now: datetime) -> None:
    for ids, live in ((old, False), (new, True)):
        for part in rows.in_parts(ids):
            flip = update(segments).where(segments.c.id.in_(part), segments.c.live != live)
            if tx.execute(flip, {"live": live, "changed_at": now}).rowcount != len(part):
                raise Refused(OVERTAKEN)
    check_complete(tx)


def listed(tx: Connection, *conditions: Any) -> list[Segment]:
    columns = [segments.c[name] for name in Segment.__struct_fields__]
    return [Segment(*row) for row in tx.execute(select(*columns).where(*conditions).order_by("id"))]


def pin(tx: Connection, scope: Scope) -> list[Segment]:
    """The segments that may hold events in the scope. They stay readable through a compaction."""
    found = listed(
        tx,
        segments.c.live,
        segments.c.last_seq > scope.after,
        segments.c.first_seq <= scope.through,
    )
    if (types := scope.types) is not None:
        # A level is read from the beginning of time, and must not fetch every file that has moved.
        found = [
            segment
            for segment in found
            if not (segment.types and codec.decode(segment.types, set[str]).isdisjoint(types))
        ]
    if scope.times is None:
        start, end = scope.during
        return [segment for segment in found if start <= segment.last_at and segment.first_at < end]
    customers = sorted(scope.times)  # here, not in SQL, whose order depends on its collation
    times = [scope.times[customer] for customer in customers]

    def wanted(segment: Segment) -> bool:
        low = bisect_left(customers, segment.first_customer)
        high = bisect_right(customers, segment.last_customer)
        return any(
            start <= segment.last_at and segment.first_at < end for start, end in times[low:high]
        )

    return [segment for segment in found if wanted(segment)]


def check_complete(tx: Connection) -> bool:
    """Says whether some events are in the stream's archive."""
    sealed, unsealed, in_archive, accepted = _COUNTS.rows(tx)[0]
    if (stored := sum(int(count or 0) for count in (sealed, unsealed, in_archive))) != accepted:
        raise Damaged(
            f"the log accepted {accepted:,} events but holds {stored:,}; run `meterbook verify`"
        )
    return bool(in_archive)


def fetch(tx: Connection, segment: Segment) -> bytes:
    query = select(segment_files.c.parquet).where(segment_files.c.id == segment.id)
    if not segment.place and (parquet := tx.scalar(query)) is not None:
        return bytes(parquet)
    # Its file may have been moved or erased since it was pinned.
    live, place = tx.execute(
        select(segments.c.live, segments.c.place).where(segments.c.id == segment.id)
    ).first() or (False, None)
    if place and (parquet := archive_files.fetch(*place.rsplit("/", 1))) is not None:
        return bytes(parquet)
    if not live:
        raise Unavailable("the log was rewritten while this was reading it; try again")
    what = f"{place}, which is segment" if place else "segment"
    raise Damaged(f"{what} {segment.id} of the log is missing; run `meterbook verify`")


def is_intact(segment: Segment, parquet: bytes) -> bool:
    return xxh3_128_hexdigest(parquet) == segment.digest


class Sieve:
    """Opens segment files, and keeps the wanted columns of the events in a scope."""

    def __init__(self, scope: Scope, columns: Sequence[str]) -> None:
        self._scope = scope
        self._columns = list(dict.fromkeys([*columns, "seq", "customer", "type", "occurred_at"]))
        self._among = {
            column: pa.array(list(values), pa.string())
            for column, values in (("customer", scope.times), ("type", scope.types))
            if values is not None
        }
        times = list((scope.times or {}).values()) or [scope.during]
        self._start, self._end = (
            min(instant[0] for instant in times),
            max(instant[1] for instant in times),
        )

    def __call__(self, segment: Segment, parquet: bytes) -> pa.Table:
        if not is_intact(segment, parquet):
            raise Damaged(f"segment {segment.id} of the log has changed; run `meterbook verify`")
        events, scope = from_parquet(parquet, self._columns), self._scope
        tests = [pc.is_in(events[column], values) for column, values in self._among.items()]
        if segment.first_seq <= scope.after or segment.last_seq > scope.through:
            tests += (
                pc.greater(events["seq"], scope.after),
                pc.less_equal(events["seq"], scope.through),
            )
        if segment.first_at < self._start or segment.last_at >= self._end:
            at = events["occurred_at"]
            tests += pc.greater_equal(at, self._start), pc.less(at, self._end)
        return keep(events, *tests)

    def fetched(
        self, read: Callable[[], AbstractContextManager[Connection]], segment: Segment
    ) -> pa.Table:
        """The file is fetched in a transaction of its own, and opened once that has ended."""
        with read() as tx:
            parquet = fetch(tx, segment)
        return self(segment, parquet)

    def unsealed(self, tx: Connection) -> pa.Table:
        """The same of the recent batches. Read them in the transaction that pins the segments."""
        return self._in_scope(recent.read(tx, self._scope, self._columns))

    def archived(self, root: str, batch: archived.ArchivedBatch) -> Iterator[pa.Table]:
        scope = self._scope
        for events in archived.events_of(root, batch, scope, self._columns):
            tests = (
                pc.greater(events["seq"], scope.after),
                pc.less_equal(events["seq"], scope.through),
            )
            yield self._in_scope(keep(events, *tests))

    def _in_scope(self, events: pa.Table) -> pa.Table:
        if not events.num_rows:
            return events
        at = events["occurred_at"]
        tests = [pc.is_in(events[column], values) for column, values in self._among.items()]
        return keep(events, *tests, pc.greater_equal(at, self._start), pc.less(at, self._end))


def keep(events: pa.Table, *tests: pa.ChunkedArray) -> pa.Table:
    """The rows that pass every test, with no copy if all do."""
    failing = [test for test in tests if not pc.all(test, min_count=0).as_py()]
    return events.filter(reduce(pc.and_, failing)) if failing else events


def read(tx: Connection, scope: Scope, columns: Sequence[str]) -> Iterator[pa.Table]:
    """Every stored version in the scope, inside a transaction that the caller already has."""
    sieve = Sieve(scope, columns)
    for segment in pin(tx, scope):
        yield sieve(segment, fetch(tx, segment))
    yield sieve.unsealed(tx)
    for batch in batch_groups.batches_in(tx, scope):
        yield from sieve.archived(archived.root_of(tx), batch)
