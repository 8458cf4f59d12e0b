"""An event's full keys: its id's bytes, then a number for its customer and type."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
from sqlalchemy import Connection, select

from meterbook.errors import NotFound, did_you_mean, quoted
from meterbook.event import key_of
from meterbook.storage import key_index, rows
from meterbook.storage.schema import streams

_NOTHING = pa.scalar(b"")


def with_full_keys(batch: pa.Table, logs: Sequence[Connection]) -> pa.Table:
    """The batch with its keys completed. New streams are numbered in the first log."""
    pairs = pc.binary_join_element_wise(batch["customer"], batch["type"], "\0")
    pairs = pairs.combine_chunks().dictionary_encode()
    wanted = [tuple(pair.split("\0")) for pair in pairs.dictionary.to_pylist()]
    numbers = {}
    for tx in logs:
        found = rows.among(tx, select(streams), streams.c.customer, {one[0] for one in wanted})
        numbers.update({(customer, kind): number for number, customer, kind in found})
    if new := [pair for pair in wanted if pair not in numbers]:
        first = max(rows.next_id(tx, streams) for tx in logs)
        numbers.update({pair: number for number, pair in enumerate(new, first)})
        added = [{"id": numbers[pair], "customer": pair[0], "type": pair[1]} for pair in new]
        rows.add(logs[0], streams, added)
    suffixes = pa.array([_suffix(numbers[pair]) for pair in wanted]).take(pairs.indices)
    for name in ("key", "request_key"):
        joined = pc.binary_join_element_wise(batch[name], suffixes, _NOTHING)
        batch = batch.set_column(batch.schema.get_field_index(name), name, joined)
    return batch


def full_key(tx: Connection, customer: str, kind: str, event_id: str) -> bytes | None:
    named = (streams.c.customer == customer) & (streams.c.type == kind)
    number = tx.scalar(select(streams.c.id).where(named))
    return None if number is None else key_of(event_id) + _suffix(number)


def origin_of(tx: Connection, customer: str, kind: str, event_id: str) -> int:
    """The seq of the first version of the event with this id."""
    key = full_key(tx, customer, kind, event_id)
    if key and (claims := key_index.find(tx, pa.array([key]))):
        return claims[0][1]
    types = tx.scalars(select(streams.c.type).where(streams.c.customer == customer)).all()
    if not types:
        hint = did_you_mean(customer, tx.scalars(select(streams.c.customer)))
        raise NotFound(f"there are no events of the customer {quoted(customer)}{hint}")
    hint = "" if key else did_you_mean(kind, types)
    raise NotFound(
        f"{customer} has no event of type {quoted(kind)} with id {quoted(event_id)}{hint}"
    )


def _suffix(stream: int) -> bytes:
    return stream.to_bytes(4)
