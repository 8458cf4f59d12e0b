"""Appends one batch: keys, events, and what is kept of the others, in the caller's transaction."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from functools import cache, partial

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.catalog import catalog_store
from meterbook.core import codec
from meterbook.core.formula import field_path
from meterbook.core.instants import from_micros
from meterbook.events import reservations, set_aside
from meterbook.events.deduplication import archived_keys, keys, vendor_ids
from meterbook.events.deduplication.attribution import attribute
from meterbook.events.deduplication.deduplicator import Counts, Deduplicator, Delivered, Mode
from meterbook.events.deduplication.versions import Versions
from meterbook.events.event import ARRIVAL, INCOMING, STORED, Reject
from meterbook.events.store import chain, key_index, recent, segment_files, segments
from meterbook.events.trimming import trimming_of
from meterbook.storage import rows
from meterbook.storage.schema import revisions

_WORTH_A_THREAD = 500  # keys
_BEFORE_DECIDING = STORED.names[:-2]
_FLAGS = pa.scalar(False), pa.scalar(True)
_NONE = pa.array([], pa.int64())


class Appended(Struct, frozen=True):
    by_import: dict[int, Counts]
    taken: pa.Table  # the events that were not rejected
    stored: pa.Table
    seqs: range = range(0)  # those stored lie in it
    # Places in the batch.
    duplicates: Sequence[int] = ()
    conflicts: Sequence[int] = ()
    rejected: Sequence[tuple[int, str]] = ()

    @property
    def counts(self) -> Counts:
        return sum(self.by_import.values(), Counts())


def arrived(batch: pa.Table, at: int, source: str | None, import_id: int) -> pa.Table:
    batch = batch.select(INCOMING.names)
    for field, value in zip(ARRIVAL, (at, source, import_id), strict=True):
        batch = batch.append_column(field, pa.repeat(pa.scalar(value, field.type), batch.num_rows))
    return batch


def append(logs: Sequence[Connection], batch: pa.Table, now: datetime, mode: Mode) -> Appended:
    """Write to the first log, finding repeats in all of them."""
    if not batch.num_rows:
        return Appended({}, batch, STORED.empty_table())
    tx = logs[0]
    last = chain.head_of(tx)
    if (head := last if tx is logs[-1] else chain.head_of(logs[-1])).archived:
        archived_keys.index_rivals(logs, batch, mode)
    # A repeat leaves a gap in the seqs. They only have to grow.
    seqs = pa.arange(last.seq + 1, last.seq + 1 + batch.num_rows)
    whose = attribute(logs, batch, mode.correction)
    if renamed := vendor_ids.of_reused(tx, whose):
        whose = attribute(logs, vendor_ids.with_ids(batch, renamed), mode.correction)
    mode = replace(mode, carried=whose.by_any_name(mode.carried))
    batch = keys.with_full_keys(whose.batch, logs).append_column("seq", seqs)
    # Fingerprints stay those of the whole events, so a repeat is known whatever it would lose now.
    if trimming := trimming_of(logs[-1], head):
        batch = trimming.events(batch)
    unowned = {last.seq + 1 + at: reason for at, reason in whose.ambiguous.items()}

    offered = keys.claims_of(batch)
    known = {
        key: (seq, mark) for log in logs for key, seq, mark in key_index.find(log, offered["key"])
    }
    doubtful = _doubtful(batch, offered, list(known))
    versions = Versions(logs, trimming.data if trimming else None)
    deduplicator = Deduplicator(known, versions, mode, cache(partial(_metered, logs[-1])))
    if unowned:
        doubtful = pc.unique(pa.chunked_array([doubtful, pa.array(list(unowned), pa.int64())]))
    events = _delivered(batch, doubtful)
    deduplicator.rejected += (
        (event, unowned[event.seq]) for event in events if event.seq in unowned
    )
    deduplicator.decide([event for event in events if event.seq not in unowned])

    choosing = partial(_to_store, batch, doubtful, deduplicator, mode)
    stored, last_seq = _store(tx, last, choosing, _claims(offered, doubtful, deduplicator), now)
    imports, sizes = pc.value_counts(batch["import_id"]).flatten()
    counts = deduplicator.counts(dict(zip(imports.to_pylist(), sizes.to_pylist(), strict=True)))
    _keep_the_rest(tx, deduplicator, last.seq)
    taken = _without(batch, [event.seq for event, _ in deduplicator.rejected])
    if last.watches_spend:
        reservations.end(tx, taken, last_seq, now)
    return Appended(
        counts,
        taken,
        stored,
        range(last.seq + 1, last_seq + 1),
        [event.seq - last.seq - 1 for event, _ in deduplicator.duplicates],
        [event.seq - last.seq - 1 for event, _ in deduplicator.conflicts],
        [(event.seq - last.seq - 1, reason) for event, reason in deduplicator.rejected],
    )


def _metered(tx: Connection, kind: str) -> set[str]:
    meters = (
        meter for meter in catalog_store.current_catalog(tx).meters.values() if meter.event == kind
    )
    return {field_path(name)[0] for meter in meters for name in meter.fields}


def _doubtful(batch: pa.Table, offered: pa.Table, known: list[bytes]) -> pa.Array:
    """The seqs of the events that need a second look. All others are plainly new."""
    ordered = offered["key"].combine_chunks()
    if not known and len(ordered) == 1 and not batch["by_content"][0].as_py():
        return _NONE
    twice = ordered[1:].filter(pc.equal(ordered[1:], ordered[:-1]))
    contested = pa.concat_arrays([twice, pa.array(known, pa.binary())])
    by_key = offered["seq"].filter(pc.is_in(ordered, contested))
    return pc.unique(
        pa.chunked_array(
            [*by_key.chunks, *batch["seq"].filter(batch["by_content"]).chunks], pa.int64()
        )
    )


def _without(events: pa.Table, seqs: Sequence[int] | pa.Array) -> pa.Table:
    if not len(seqs):
        return events
    return segments.keep(events, pc.invert(pc.is_in(events["seq"], pa.array(seqs, pa.int64()))))


def _delivered(batch: pa.Table, seqs: pa.Array) -> list[Delivered]:
    if not len(seqs):
        return []
    events = batch.filter(pc.is_in(batch["seq"], seqs))
    columns = (events[name].to_pylist() for name in Delivered.__struct_fields__)
    return list(map(Delivered, *columns))


def _to_store(
    batch: pa.Table, doubtful: pa.Array, deduplicator: Deduplicator, mode: Mode
) -> pa.Table:
    kept = {event.seq for event in deduplicator.accepted} | {
        event.seq for event, _ in deduplicator.corrections
    }
    dropped = [seq for seq in doubtful.to_pylist() if seq not in kept]
    batch = _without(batch.select(_BEFORE_DECIDING), dropped)
    if not deduplicator.corrections:
        added = pa.nulls(len(batch), pa.int64()), pa.repeat(_FLAGS[mode.backfill], len(batch))
        return pa.Table.from_arrays([*batch.columns, *added], schema=STORED)
    corrections = pa.array([event.seq for event, _ in deduplicator.corrections], pa.int64())
    which = pc.index_in(batch["seq"], corrections)
    origins = pa.array([old.origin for _, old in deduplicator.corrections], pa.int64())
    backfilled = pa.array([old.backfill for _, old in deduplicator.corrections], pa.bool_())
    batch = batch.append_column("corrects", origins.take(which))
    return batch.append_column("backfill", pc.fill_null(backfilled.take(which), mode.backfill))


def _claims(offered: pa.Table, doubtful: pa.Array, deduplicator: Deduplicator) -> pa.Table:
    plain = _without(offered, doubtful)
    if not (decided := [(key, *claim) for key, claim in sorted(deduplicator.new_claims.items())]):
        return plain
    columns = list(map(list, zip(*decided, strict=True)))
    return pa.concat_tables([plain, pa.table(columns, schema=plain.schema)])


def _store(
    tx: Connection,
    last: chain.Head,
    choose: Callable[[], pa.Table],
    claims: pa.Table,
    now: datetime,
) -> tuple[pa.Table, int]:
    """Gives the events that it stored, and the log's new end."""
    if len(claims) < _WORTH_A_THREAD:
        key_index.claim(tx, claims)
        stored, packed = _packed(choose)
    else:
        with ThreadPoolExecutor(1) as beside:  # the files are made while the database takes keys
            packing = beside.submit(_packed, choose)
            key_index.claim(tx, claims)
            stored, packed = packing.result()
    if not (count := stored.num_rows):
        return stored, last.seq
    if packed:
        segments.store(tx, packed[0], now)
        digest = packed[1]
    else:
        recent.add(tx, columns := [column.to_pylist() for column in stored.columns])
        digest = segment_files.digest_of_columns(columns)
        last = replace(last, unsealed=(last.unsealed or 0) + count)
    last_seq: int = stored["seq"][-1].as_py()
    chain.record_batch(tx, last, last_seq, count, digest, now)
    if (last.unsealed or 0) >= recent.SEALED_AT:
        segments.seal(tx, now)
    return stored, last_seq


def _packed(
    choose: Callable[[], pa.Table],
) -> tuple[pa.Table, tuple[list[segment_files.Packed], str] | None]:
    """The events; and their files and their digest, unless they are few."""
    if not (stored := choose()).num_rows or recent.is_small(stored):
        return stored, None
    return stored, (segment_files.pack(stored), segment_files.digest_of(stored))


def _keep_the_rest(tx: Connection, deduplicator: Deduplicator, seq: int) -> None:
    replaced = [
        {
            "seq": event.seq,
            "origin": old.origin,
            "customer": event.customer,
            "previous_at": old.occurred_at,
            "import_id": event.import_id,
            "occurred_at": event.occurred_at,
        }
        for event, old in deduplicator.corrections
    ]
    rows.add(tx, revisions, replaced)
    set_aside.keep_conflicts(tx, deduplicator.conflicts, seq)
    set_aside.keep_repeats(tx, deduplicator.duplicates)
    for event, reason in deduplicator.rejected:
        at = from_micros(event.occurred_at)
        said = {"id": event.id, "customer": event.customer, "type": event.type, "occurred_at": at}
        content = codec.encode({**said, "data": codec.decode_exact(event.data)}).encode()
        reject = Reject(event.row, reason, content)
        set_aside.keep_rejects(tx, [reject], event.import_id, from_micros(event.ingested_at))
