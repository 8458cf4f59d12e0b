"""An event's full keys: its id's bytes, then a number for its customer and type."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b

import pyarrow as pa
import pyarrow.compute as pc
from sqlalchemy import Connection, select

from meterbook.core.errors import NotFound, did_you_mean, quoted
from meterbook.events.event import key_of, with_column
from meterbook.events.store import archived, key_index
from meterbook.storage import rows
from meterbook.storage.schema import event_keys, recent_keys, streams

_ACROSS_TYPES = "\x03"  # starts no other key
_NOTHING, _BETWEEN = pa.scalar(b""), pa.scalar("\0")
_NO_STREAM = 0  # they are numbered from 1
_MOST_STREAMS = (1 << 29) - 1  # a suffix then starts below any character of a longer id


def with_full_keys(batch: pa.Table, logs: Sequence[Connection]) -> pa.Table:
    """The batch with its keys completed. New streams are numbered in the first log."""
    pairs = _pairs_of(batch)
    wanted = pairs.dictionary.to_pylist()
    # A stream's number never changes, so each connection remembers those that it has seen.
    known = logs[0].info.setdefault("streams", {})
    if unknown := [pair for pair in wanted if pair not in known]:
        known.update(_numbered(unknown, logs))
    suffixes = pa.array([known[pair] for pair in wanted], pa.binary())
    return _completed(batch, suffixes.take(pairs.indices))


def are_claimed(tx: Connection, batch: pa.Table) -> pa.ChunkedArray:
    """For each event, whether the index has one of its keys. It writes nothing."""
    pairs = _pairs_of(batch)
    wanted = pairs.dictionary.to_pylist()
    numbers = _stream_numbers(wanted, [tx])
    suffixes = pa.array([_suffix(numbers.get(pair, _NO_STREAM)) for pair in wanted], pa.binary())
    batch = _completed(batch, suffixes.take(pairs.indices))
    offered = pa.concat_arrays([*batch["key"].chunks, *batch["request_key"].drop_null().chunks])
    found = pa.array([key for key, _, _ in key_index.find(tx, offered.sort())], pa.binary())
    return pc.or_(pc.is_in(batch["key"], found), pc.is_in(batch["request_key"], found))


def _pairs_of(batch: pa.Table) -> pa.DictionaryArray:
    pairs = pc.binary_join_element_wise(batch["customer"], batch["type"], _BETWEEN)
    return pairs.combine_chunks().dictionary_encode()


def _completed(batch: pa.Table, suffixes: pa.Array) -> pa.Table:
    has_second = batch["request_key"].null_count < len(batch)
    for name in ("key", "request_key") if has_second else ("key",):
        joined = pc.binary_join_element_wise(batch[name], suffixes, _NOTHING)
        batch = with_column(batch, name, joined)
    if has_second and pc.any(across := pc.starts_with(batch["request_key"], _ACROSS_TYPES)).as_py():
        owners = batch["customer"].combine_chunks().dictionary_encode()
        digests = [_digest(name.encode()) for name in owners.dictionary.to_pylist()]
        wider = pc.binary_join_element_wise(
            pc.binary_slice(batch["request_key"], 0, -4),
            pa.array(digests, pa.binary()).take(owners.indices),
            _NOTHING,
        )
        batch = with_column(batch, "request_key", pc.if_else(across, wider, batch["request_key"]))
    return batch


def claims_of(batch: pa.Table) -> pa.Table:
    """Every key of the batch with its event, in the index's order."""
    first = batch.select(["key", "seq", "fingerprint"])
    if batch["request_key"].null_count == len(batch):
        return first.sort_by("key") if len(batch) > 1 else first
    second = batch.select(["request_key", "seq", "fingerprint"]).drop_null()
    return pa.concat_tables([first, second.rename_columns(first.column_names)]).sort_by("key")


def across_types(batch: pa.Table) -> pa.Table:
    """Give each event a second key, which its id shares among all of the customer's types."""
    second = [_ACROSS_TYPES.encode() + _digest(key) for key in batch["key"].to_pylist()]
    return with_column(batch, "request_key", pa.array(second, pa.binary()))


def _digest(value: bytes) -> bytes:
    return blake2b(value, digest_size=12).digest()


def _stream_numbers(pairs: Sequence[str], logs: Sequence[Connection]) -> dict[str, int]:
    customers = {pair.partition("\0")[0] for pair in pairs}
    return {
        f"{customer}\0{kind}": number
        for tx in logs
        for number, customer, kind in rows.among(tx, select(streams), streams.c.customer, customers)
    }


def _numbered(pairs: Sequence[str], logs: Sequence[Connection]) -> dict[str, bytes]:
    wanted = {pair: pair.split("\0") for pair in pairs}
    numbers = _stream_numbers(pairs, logs)
    if new := [pair for pair in pairs if pair not in numbers]:
        first = max(rows.next_id(tx, streams) for tx in logs)
        numbers.update({pair: number for number, pair in enumerate(new, first)})
        added = [
            {"id": numbers[pair], "customer": wanted[pair][0], "type": wanted[pair][1]}
            for pair in new
        ]
        rows.add(logs[0], streams, added)
    return {pair: _suffix(number) for pair, number in numbers.items()}


def add_streams(tx: Connection, pairs: Iterable[tuple[str, str]]) -> None:
    """For customers and types whose events get no keys here."""
    _numbered([f"{customer}\0{kind}" for customer, kind in pairs], [tx])


def event_types(tx: Connection) -> set[str]:
    return set(tx.scalars(select(streams.c.type).distinct()))


def full_key(tx: Connection, customer: str, kind: str, event_id: str) -> bytes | None:
    named = (streams.c.customer == customer) & (streams.c.type == kind)
    number = tx.scalar(select(streams.c.id).where(named))
    return None if number is None else key_of(event_id) + _suffix(number)


def origin_of(tx: Connection, customer: str, kind: str, event_id: str) -> int:
    """The seq of the first version of the event with this id."""
    key = full_key(tx, customer, kind, event_id)
    if key and (claims := key_index.find(tx, pa.array([key]))):
        return claims[0][1]
    if key and (seq := _archived_origins(tx, event_id, [kind]).get((customer, kind))):
        return seq
    types = tx.scalars(select(streams.c.type).where(streams.c.customer == customer)).all()
    if not types:
        hint = did_you_mean(customer, tx.scalars(select(streams.c.customer)))
        raise NotFound(f"there are no events of the customer {quoted(customer)}{hint}")
    hint = "" if key else did_you_mean(kind, types)
    raise NotFound(
        f"{customer} has no event of type {quoted(kind)} with id {quoted(event_id)}{hint}"
    )


def origins_of(tx: Connection, event_id: str) -> dict[tuple[str, str], int]:
    """As `origin_of`, for each customer and type that has an event with this id."""
    key = key_of(event_id)
    ends = key + _suffix(0), key + _suffix(_MOST_STREAMS)
    claims = (
        claim
        for table in (event_keys, recent_keys)
        for claim in tx.execute(select(table.c.key, table.c.seq).where(table.c.key.between(*ends)))
    )
    seqs = {int.from_bytes(k[-4:]): seq for k, seq in claims if k[:-4] == key}
    found = rows.among(tx, select(streams), streams.c.id, seqs)
    indexed = {(row.customer, row.type): seqs[row.id] for row in found}
    return _archived_origins(tx, event_id) | indexed


def _archived_origins(
    tx: Connection, event_id: str, types: Sequence[str] | None = None
) -> dict[tuple[str, str], int]:
    ids, columns = pa.array([event_id]), ["customer", "type", "seq"]
    if not (among := archived.unindexed(tx, types)):
        return {}
    found = archived.with_ids(archived.root_of(tx), among, ids, ids[:0], columns)
    events = (row for part in found for row in part.to_pylist())
    return {(row["customer"], row["type"]): row["seq"] for row in events}


def claimed_under(
    logs: Sequence[Connection], batch: pa.Table, customers: Mapping[int, str]
) -> dict[int, int]:
    """For the events at some places, each under a customer: the seqs of those that the log has."""
    named = set(customers.values())
    known = (
        row for tx in logs for row in rows.among(tx, select(streams), streams.c.customer, named)
    )
    suffixes = {(row.customer, row.type): _suffix(row.id) for row in known}
    chosen = batch.select(["type", "key", "request_key"]).take(
        pa.array(list(customers), pa.int64())
    )
    places = defaultdict(list)
    for (at, customer), event in zip(customers.items(), chosen.to_pylist(), strict=True):
        for key in filter(None, [event["key"], event["request_key"]]):
            if key.startswith(_ACROSS_TYPES.encode()):
                places[key + _digest(customer.encode())].append(at)
            elif suffix := suffixes.get((customer, event["type"])):
                places[key + suffix].append(at)
    wanted = pa.array(sorted(places), pa.binary())
    found = (claim for tx in logs for claim in key_index.find(tx, wanted))
    return {at: seq for key, seq, _ in found for at in places[key]}


def _suffix(stream: int) -> bytes:
    return stream.to_bytes(4)
