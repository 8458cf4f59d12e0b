"""An archived batch in outline: its events' span, by customer, type and quarter of an hour."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc
from sqlalchemy import Connection

from meterbook.core.errors import Damaged
from meterbook.core.instants import MINUTE
from meterbook.events.store import summary_store
from meterbook.events.store.batch_ranges import BatchRange
from meterbook.events.store.scope import Scope

NAME = "outline"
QUARTER = 15 * MINUTE  # midnight is a multiple of it in every time zone
_GROUP = ["customer", "type", "quarter"]


def of_events(events: pa.Table) -> pa.Table:
    at = events["occurred_at"]
    spans = {"quarter": pc.divide(at, QUARTER), "first_at": at, "last_at": at}
    return merged([pa.table({"customer": events["customer"], "type": events["type"], **spans})])


def merged(outlines: Iterable[pa.Table]) -> pa.Table:
    groups = pa.concat_tables(outlines).group_by(_GROUP, use_threads=False)
    spans = groups.aggregate([("first_at", "min"), ("last_at", "max")])
    return spans.rename_columns([*_GROUP, "first_at", "last_at"])


def load(tx: Connection, batches: BatchRange) -> pa.Table:
    if (outline := summary_store.load(tx, batches, [NAME], batches.outline).get(NAME)) is None:
        seqs = f"seq {batches.first_seq} to {batches.last_seq}"
        raise Damaged(f"the outline of {seqs} is missing or has changed")
    return outline


def within(outline: pa.Table, scope: Scope) -> pa.Table:
    """The part that overlaps a scope's types and times."""
    if scope.types is not None:
        outline = outline.filter(pc.is_in(outline["type"], pa.array(scope.types, pa.string())))
    if scope.times is None:
        return outline
    whose = pc.index_in(outline["customer"], pa.array(scope.times.keys(), pa.string()))
    start, end = (
        pa.array([span[at] for span in scope.times.values()], pa.int64()).take(whose)
        for at in (0, 1)
    )
    return outline.filter(
        pc.and_(pc.less_equal(start, outline["last_at"]), pc.less(outline["first_at"], end))
    )


def as_events(outline: pa.Table, seq: int) -> pa.Table:
    """The first and last event of each span."""
    both = pa.concat_tables(
        outline.select([end, "customer", "type"]).rename_columns({end: "occurred_at"})
        for end in ("first_at", "last_at")
    )
    return both.append_column("seq", pa.repeat(seq, len(both)))
