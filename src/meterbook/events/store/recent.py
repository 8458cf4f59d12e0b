"""Small batches, kept as rows until there are enough of them for a segment.

A file for each would cost more to write than its events do, and every reader would open them all.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import pyarrow as pa
from sqlalchemy import Connection, bindparam, delete, select
from xxhash import xxh3_128_hexdigest

from meterbook.core.errors import Damaged
from meterbook.events.event import STORED
from meterbook.events.store.scope import Scope
from meterbook.storage import rows
from meterbook.storage.prepared import Prepared
from meterbook.storage.schema import recent_batches

SEALED_AT = 1_000  # events
_LARGEST_BATCH, _LARGEST_EVENT = 200, 8_000  # in events, and in bytes on average
_AFTER = Prepared(
    select(recent_batches)
    .where(recent_batches.c.last_seq > bindparam("after"))
    .order_by("last_seq")
)
_SEQ, _CUSTOMER = map(STORED.get_field_index, ("seq", "customer"))

# The values of `STORED`, in its order.
Row = Sequence[Any]


def is_small(events: pa.Table) -> bool:
    count = events.num_rows
    return bool(count <= _LARGEST_BATCH and events["data"].nbytes <= count * _LARGEST_EVENT)


def add(tx: Connection, columns: Sequence[Sequence[Any]]) -> None:
    body, seqs = msgspec.msgpack.encode(list(zip(*columns, strict=True))), columns[_SEQ]
    row = {"last_seq": seqs[-1], "events": len(seqs), "digest": xxh3_128_hexdigest(body)}
    rows.add(tx, recent_batches, [row | {"body": body}])


def batches(tx: Connection, after: int) -> Iterator[tuple[int, list[Row] | None]]:
    """Each one's last seq, and its events; or None if they are not those that were written."""
    for last_seq, _, digest, body in _AFTER.rows(tx, after=after):
        is_intact = isinstance(body, bytes) and xxh3_128_hexdigest(body) == digest
        yield last_seq, msgspec.msgpack.decode(body) if is_intact else None


def read(tx: Connection, scope: Scope, columns: Sequence[str] = STORED.names) -> pa.Table:
    """Those of the scope's customers and seqs."""
    found, theirs = list[Row](), scope.times
    for last_seq, events in batches(tx, scope.after):
        if events is None:
            raise Damaged(f"the batch up to seq {last_seq} has changed; run `meterbook verify`")
        for event in events:
            is_theirs = theirs is None or event[_CUSTOMER] in theirs
            if is_theirs and scope.after < event[_SEQ] <= scope.through:
                found.append(event)
    return table_of(found, columns)


def table_of(events: Sequence[Row], columns: Sequence[str] = STORED.names) -> pa.Table:
    places = map(STORED.get_field_index, columns)
    arrays = [pa.array([event[at] for event in events], STORED.types[at]) for at in places]
    return pa.table(arrays, names=columns)


def take_all(tx: Connection) -> pa.Table:
    events = read(tx, Scope())
    tx.execute(delete(recent_batches))
    return events
