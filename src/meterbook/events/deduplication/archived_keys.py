"""The keys of archived events are in Flink's state. The books index one only when they need it."""

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
from sqlalchemy import Connection, delete, select

from meterbook.catalog import catalog_store
from meterbook.events import event
from meterbook.events.deduplication import keys
from meterbook.events.deduplication.attribution import VENDOR
from meterbook.events.deduplication.deduplicator import Mode
from meterbook.events.store import archived, batch_groups, chain, key_index
from meterbook.events.store.archived import ArchivedBatch
from meterbook.events.store.chain import Log
from meterbook.events.store.scope import Scope
from meterbook.storage.schema import archived_batches, unindexed_types

_COLUMNS = [*(field.name for field in event.CONTENT), "seq", VENDOR]


def with_keys(events: pa.Table) -> pa.Table:
    """Archived events, with the keys and the fingerprint that validation would have given them."""
    at, data = events["occurred_at"].combine_chunks(), events["data"].cast(pa.binary()).to_pylist()
    return with_keys_alone(events).append_column("fingerprint", event.fingerprints_of(at, data))


def with_keys_alone(events: pa.Table) -> pa.Table:
    ids, second = events["id"].combine_chunks(), pa.nulls(len(events), pa.binary())
    if events["request_id"].null_count < len(events):
        requests = (events[name].to_pylist() for name in ("id", "request_id", "occurred_at"))
        second = pa.array(map(event.request_key_of, *requests), pa.binary())
    events = events.append_column("key", event.keys_of(ids)).append_column("request_key", second)
    if pc.any(by_orb := pc.equal(events[VENDOR], "orb").fill_null(False)).as_py():
        second = pc.if_else(by_orb, keys.across_types(events)["request_key"], second)
        events = event.with_column(events, "request_key", second)
    return events


def index_rivals(logs: Sequence[Connection], batch: pa.Table, mode: Mode) -> None:
    """Of the archived events that a batch may repeat."""
    tx = logs[-1]
    if mode.rivals_at is None:
        among = archived.unindexed(tx, pc.unique(batch["type"]).to_pylist(), mode.indexed_through)
    else:
        among = batch_groups.holding(tx, sorted(mode.rivals_at)) if mode.rivals_at else []
    for events in _rivals(archived.root_of(tx), among, batch) if among else ():
        _index(logs, events)


def index_ahead(log: Log, batches: Iterable[pa.Table]) -> int:
    """The same, for many batches in one scan and outside the write lock. Gives how far it read."""
    with log.database.read() as tx:
        if not (head := chain.head_of(tx)).archived:
            return 0
        named = pa.concat_tables(batch.select(["type", "id", "request_id"]) for batch in batches)
        among = archived.unindexed(tx, pc.unique(named["type"]).to_pylist())
        root = archived.root_of(tx)
    for events in _rivals(root, among, named):
        with log.database.write() as tx:
            _index([tx], events)
    return head.seq


def _rivals(root: str, among: Sequence[ArchivedBatch], batch: pa.Table) -> Iterator[pa.Table]:
    ids, request_ids = (pc.unique(batch[name]).drop_null() for name in ("id", "request_id"))
    return archived.with_ids(root, among, ids, request_ids, _COLUMNS)


def index_moved_back(log: Log) -> int:
    """Of one batch, the events whose type is no longer streamed. Gives how many there were."""
    table = unindexed_types.c
    with log.database.read() as tx:
        if not tx.scalar(select(select(table.type).exists())):
            return 0
        streamed = catalog_store.current_catalog(tx).streamed_types
        found = tx.execute(select(unindexed_types).where(table.type.not_in(streamed)).limit(1))
        if not (row := found.first()):
            return 0
        (batch,) = archived.listed(tx, archived_batches.c.last_seq == row.last_seq)
        root = archived.root_of(tx)
    count = _index_type(log, root, batch, row.type)
    with log.database.write() as tx:
        done = table.type == row.type, table.last_seq == row.last_seq
        tx.execute(delete(unindexed_types).where(*done))
    return count


def _index_type(log: Log, root: str, batch: ArchivedBatch, kind: str) -> int:
    count = 0
    for events in archived.events_of(root, batch, Scope(), _COLUMNS):
        for part in events.filter(pc.field("type") == kind).to_batches(50_000):
            with log.database.write() as tx:
                _index([tx], pa.Table.from_batches([part]))
            count += len(part)
            log.database.give_way()
    return count


def _index(logs: Sequence[Connection], events: pa.Table) -> None:
    if not events.num_rows:
        return
    claims = keys.claims_of(keys.with_full_keys(with_keys(events), logs))
    taken = [key for tx in logs for key, _, _ in key_index.find(tx, claims["key"])]
    is_taken = pc.is_in(claims["key"], pa.array(taken, pa.binary()))
    key_index.claim(logs[0], claims.filter(pc.invert(is_taken)))
