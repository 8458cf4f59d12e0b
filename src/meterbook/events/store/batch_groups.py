"""Groups of archived batches, and groups of those, so that no reader goes through every batch.

A group is derived. Where one is missing or damaged, the level below it is read.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace
from sqlalchemy import Connection, func, select

from meterbook.core import codec
from meterbook.core.errors import Damaged
from meterbook.events.store import archived, outlines, summary_store
from meterbook.events.store.archived import ArchivedBatch
from meterbook.events.store.batch_ranges import BatchRange
from meterbook.events.store.scope import Scope
from meterbook.storage import rows
from meterbook.storage.schema import archived_batches, batch_groups

TOP = 2  # the highest level
MEMBERS = 16  # of a group


def covering(tx: Connection, scope: Scope, level: int = TOP) -> list[BatchRange]:
    """As few as hold all the scope's archived events, in order. A group lies wholly inside it."""
    times = [scope.during] if scope.times is None else scope.times.values()
    if not times:
        return []
    start, end = min(span[0] for span in times), max(span[1] for span in times)
    through = min(scope.through, archived.latest(tx)[0])
    found = _covering(tx, replace(scope, through=through), level, scope.after, through)
    return [batches for batches in found if batches.may_have(scope, start, end)]


def members(tx: Connection, group: BatchRange, scope: Scope) -> list[BatchRange]:
    inside = replace(scope, after=group.first_seq - 1, through=group.last_seq)
    return covering(tx, inside, group.level - 1)


def _covering(
    tx: Connection, scope: Scope, level: int, after: int, through: int
) -> Iterator[BatchRange]:
    if after >= through:
        return
    if not level:
        for batch in archived.listed(tx, *_ending_in(after, through)):
            if batch.after > after:
                break
            yield batch
            after = batch.last_seq
        if after < through:
            raise Damaged(
                f"the archived batch after seq {after} is missing; run `meterbook verify`"
            )
        return
    for group in _listed(tx, level, batch_groups.c.last_seq.between(after + 1, through)):
        if group.is_inside(scope) and group.first_seq > after:
            yield from _covering(tx, scope, level - 1, after, group.after)
            yield group
            after = group.last_seq
    yield from _covering(tx, scope, level - 1, after, through)


def _ending_in(after: int, through: int) -> list[Any]:
    """The batches after one seq, up to the first that reaches another."""
    last_seq, others = archived_batches.c.last_seq, archived_batches.alias().c
    end = select(func.min(others.last_seq)).where(others.last_seq >= through).scalar_subquery()
    return [last_seq > after, last_seq <= end]


def _listed(tx: Connection, level: int, *conditions: Any) -> list[BatchRange]:
    query = select(batch_groups).where(batch_groups.c.level == level, *conditions)
    found = tx.execute(query.order_by(batch_groups.c.last_seq))
    return [
        codec.decode(its.body, BatchRange)
        for its in found
        if codec.checksum(its.body) == its.digest
    ]


def batches_in(
    tx: Connection,
    scope: Scope,
    is_wanted: Callable[[pa.Table], bool] | None = None,
    level: int = TOP,
) -> Iterator[ArchivedBatch]:
    """Those with events in the scope. `is_wanted` may choose among them by their outlines."""
    waiting = covering(tx, scope, level)[::-1]
    while waiting:
        batches = waiting.pop()
        if scope.times is not None or is_wanted:
            outline = outlines.within(outlines.load(tx, batches), scope)
            if not (len(outline) and (is_wanted is None or is_wanted(outline))):
                continue
        if isinstance(batches, ArchivedBatch):
            yield batches
        else:
            waiting += members(tx, batches, scope)[::-1]


def holding(tx: Connection, times: Sequence[int]) -> list[ArchivedBatch]:
    """The batches that may have an event at one of the times, which are in order."""

    def holds_any(first: int, last: int) -> bool:
        return bisect_left(times, first) < bisect_right(times, last)

    def is_near(outline: pa.Table) -> bool:
        spans = outline.filter(pc.is_in(outline["quarter"], quarters))
        return any(map(holds_any, spans["first_at"].to_pylist(), spans["last_at"].to_pylist()))

    quarters = pa.array({at // outlines.QUARTER for at in times}, pa.int64())
    near = (its for its in covering(tx, Scope()) if holds_any(its.first_at, its.last_at))
    scopes = (Scope(after=its.first_seq - 1, through=its.last_seq) for its in near)
    return [batch for scope in scopes for batch in batches_in(tx, scope, is_near)]


def ungrouped(tx: Connection) -> Sequence[BatchRange]:
    """The members of the next group to make, if there are enough."""
    for level in range(TOP, 0, -1):
        last = select(func.max(batch_groups.c.last_seq)).where(batch_groups.c.level == level)
        after, table = tx.scalar(last) or 0, batch_groups if level > 1 else archived_batches
        below = [table.c.last_seq > after, *([table.c.level == level - 1] if level > 1 else [])]
        nth = select(table.c.last_seq).where(*below).order_by("last_seq").offset(MEMBERS - 1)
        if through := tx.scalar(nth.limit(1)):
            return covering(tx, Scope(after=after, through=through), level - 1)
    return []


def outlined(tx: Connection, parts: Sequence[BatchRange]) -> tuple[BatchRange, bytes]:
    """The group of some members, and its outline."""
    outline = summary_store.packed(outlines.merged(outlines.load(tx, part) for part in parts))
    group = BatchRange(
        level=max(part.level for part in parts) + 1,
        after=parts[0].after,
        first_seq=parts[0].first_seq,
        last_seq=parts[-1].last_seq,
        first_at=min(part.first_at for part in parts),
        last_at=max(part.last_at for part in parts),
        types=tuple(sorted({kind for part in parts for kind in part.types})),
        import_ids=tuple(sorted({number for part in parts for number in part.import_ids})),
        outline=summary_store.digest_of(outline),
    )
    return group, outline


def save(tx: Connection, group: BatchRange) -> None:
    body, place = codec.encode(group), {"level": group.level, "last_seq": group.last_seq}
    rows.put(tx, batch_groups, [place | {"digest": codec.checksum(body), "body": body}])
