"""Batches of the log whose events stay in the stream's archive.

The books keep each file's checksum, so that the chain covers its events as it does a segment's.
"""

import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime
from hashlib import sha256
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from sqlalchemy import Connection, desc, func, select, update

from meterbook.core import codec
from meterbook.core.errors import Damaged
from meterbook.core.instants import to_micros
from meterbook.core.runtime.threads import in_order
from meterbook.events import stream_progress
from meterbook.events.store import archive_files, chain
from meterbook.events.store.batch_ranges import BatchRange
from meterbook.events.store.scope import Scope
from meterbook.storage import rows
from meterbook.storage.schema import archived_batches, batches, head, unindexed_types

_FROM_SENDER = {"source", "import_id"}
_ADDED = {"seq", "ingested_at", "corrects", "backfill", *_FROM_SENDER}


class ArchivedFile(Struct, frozen=True):
    path: str
    digest: str
    rows: int
    taken: bytes  # a bit for each row, compressed: whether it is an event of the log

    @classmethod
    def of(cls, path: str, parquet: pa.Buffer, taken: pa.Array) -> "ArchivedFile":
        bits = pa.concat_arrays([taken]).buffers()[1]
        return cls(path, sha256(parquet).hexdigest(), len(taken), zlib.compress(bits))

    def which(self) -> pa.Array:
        bits = pa.py_buffer(zlib.decompress(self.taken))
        return pa.Array.from_buffers(pa.bool_(), self.rows, [None, bits])


class ArchivedBatch(BatchRange, frozen=True, kw_only=True):
    """Its files' rows have one seq each, in order, whether they are taken or not."""

    at: datetime
    events: int
    files: tuple[ArchivedFile, ...]
    topic: str  # what the books call it
    senders: tuple[str, ...]  # of each of its imports
    sizes: tuple[int, ...]  # how many of the events each import has
    sources: Mapping[str, int]  # how many of the events came by each

    def placed_files(self) -> Iterator[tuple[int, ArchivedFile]]:
        """Each with the seq of its first row."""
        seq = self.first_seq
        for file in self.files:
            yield seq, file
            seq += file.rows


def latest(tx: Connection) -> tuple[int, int]:
    """The last batch's last seq, and the events of all batches."""
    query = select(*archived_batches.c["last_seq", "total"]).order_by(desc("last_seq")).limit(1)
    last_seq, total = tx.execute(query).first() or (0, 0)
    return last_seq, total


def record(tx: Connection, batch: ArchivedBatch) -> None:
    body, last_seq, total = codec.encode(batch), batch.last_seq, latest(tx)[1] + batch.events
    rows.add(tx, archived_batches, [{"last_seq": last_seq, "total": total, "body": body}])
    rows.add(tx, unindexed_types, [{"type": kind, "last_seq": last_seq} for kind in batch.types])
    last = chain.head_of(tx)
    chain.record_batch(tx, last, last_seq, batch.events, codec.checksum(body), batch.at)
    tx.execute(update(head), {"archived": True})


def listed(tx: Connection, *conditions: Any) -> list[ArchivedBatch]:
    table = archived_batches.c
    in_force = func.coalesce(table.digest, batches.c.digest)
    query = select(table.last_seq, table.body, in_force).where(*conditions)
    query = query.outerjoin(batches, batches.c.last_seq == table.last_seq).order_by(table.last_seq)
    found = []
    for last_seq, body, digest in tx.execute(query):
        if codec.checksum(body) != digest:
            raise Damaged(f"the batch up to seq {last_seq} has changed; run `meterbook verify`")
        found.append(codec.decode(body, ArchivedBatch))
    return found


def root_of(tx: Connection) -> str:
    if (progress := stream_progress.load(tx)) is None:
        raise Damaged("the books do not say where their archive is; run `meterbook verify`")
    return progress.archive


def events_of(
    root: str, batch: ArchivedBatch, scope: Scope, columns: Collection[str]
) -> Iterator[pa.Table]:
    """Of the files that have seqs in the scope. The columns may be the archive's own, too."""
    wanted = [
        (seq, file)
        for seq, file in batch.placed_files()
        if seq <= scope.through and seq + file.rows - 1 > scope.after
    ]
    return in_order(lambda placed: _events_in(root, batch, *placed, [*columns]), wanted)


def intact(root: str, file: ArchivedFile) -> pa.Buffer:
    parquet = archive_files.fetch(root, file.path)
    if parquet is None or sha256(parquet).hexdigest() != file.digest:
        problem = "is missing" if parquet is None else "has changed"
        raise Damaged(f"{file.path} in the archive at {root} {problem}")
    return parquet


def _events_in(
    root: str, batch: ArchivedBatch, first_seq: int, file: ArchivedFile, columns: Sequence[str]
) -> pa.Table:
    has_senders = not _FROM_SENDER.isdisjoint(columns)
    read = {"type", *columns} - _ADDED | (
        {"sender", "source", "partition"} if has_senders else set()
    )
    messages = archive_files.messages_in(intact(root, file), sorted(read))
    numbered = messages.append_column("seq", pa.arange(first_seq, first_seq + file.rows))
    events = numbered.filter(file.which())
    if has_senders:
        events = archive_files.with_senders(events, batch.topic)
        place = pc.index_in(events["sender"], pa.array(batch.senders, pa.string()))
        imports = pa.array(batch.import_ids, pa.int64())
        events = events.append_column("import_id", imports.take(place))
    alike = {
        "ingested_at": pa.scalar(to_micros(batch.at)),
        "corrects": pa.scalar(None, pa.int64()),
        "backfill": pa.scalar(False),
    }
    added = {name: pa.repeat(alike[name], len(events)) for name in alike.keys() & set(columns)}
    return pa.table({name: added[name] if name in added else events[name] for name in columns})


def with_ids(
    root: str,
    among: Sequence[ArchivedBatch],
    ids: pa.Array,
    request_ids: pa.Array,
    columns: Collection[str],
) -> Iterator[pa.Table]:
    """The events that have one of the ids or request ids. No index has them, so this is a scan."""
    for batch in among:
        for named in events_of(root, batch, Scope(), ["seq", "id", "request_id"]):
            by_id, by_request = (
                pc.is_in(named["id"], ids),
                pc.is_in(named["request_id"], request_ids),
            )
            if seqs := named["seq"].filter(pc.or_(by_id, by_request)).to_pylist():
                scope = Scope(after=seqs[0] - 1, through=seqs[0])
                (events,) = events_of(root, batch, scope, {"seq", *columns})
                yield events.filter(pc.is_in(events["seq"], pa.array(seqs))).select([*columns])


def unindexed(
    tx: Connection, types: Collection[str] | None = None, after: int = 0
) -> list[ArchivedBatch]:
    """Those with events of the types whose keys the books do not have."""
    table = unindexed_types.c
    seqs = select(table.last_seq).where(*([] if types is None else [table.type.in_(types)]))
    return listed(tx, archived_batches.c.last_seq.in_(seqs.where(table.last_seq > after)))
