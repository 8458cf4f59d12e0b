"""Batches of the log whose events stay in the stream's archive.

The books keep each file's checksum, so that the chain covers its events as it does a segment's.
"""

import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime
from hashlib import sha256
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from sqlalchemy import Connection, select, update

from meterbook.core import codec
from meterbook.core.errors import Damaged
from meterbook.core.instants import to_micros
from meterbook.core.runtime.threads import in_order
from meterbook.events import stream_progress
from meterbook.events.store import archive_files, chain, outlines
from meterbook.events.store.scope import ALWAYS, Scope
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


class ArchivedBatch(Struct, frozen=True):
    """Its files' rows have one seq each, in order, whether they are taken or not."""

    first_seq: int
    at: datetime
    events: int
    types: tuple[str, ...]
    files: tuple[ArchivedFile, ...]
    topic: str  # what the books call it
    imports: Mapping[str, int]  # by sender
    sources: Mapping[str, int]  # how many of the events came by each
    outline: str  # its checksum

    @property
    def last_seq(self) -> int:
        return self.first_seq + sum(file.rows for file in self.files) - 1

    def placed_files(self) -> Iterator[tuple[int, ArchivedFile]]:
        """Each with the seq of its first row."""
        seq = self.first_seq
        for file in self.files:
            yield seq, file
            seq += file.rows


def record(tx: Connection, batch: ArchivedBatch, outline: pa.Table) -> None:
    body, last_seq = codec.encode(batch), batch.last_seq
    times = {"first_at": pc.min(outline["first_at"]), "last_at": pc.max(outline["last_at"])}
    row = {"last_seq": last_seq, "first_seq": batch.first_seq, "events": batch.events}
    rows.add(
        tx, archived_batches, [row | {k: at.as_py() for k, at in times.items()} | {"body": body}]
    )
    rows.add(tx, unindexed_types, [{"type": kind, "last_seq": last_seq} for kind in batch.types])
    chain.record_batch(
        tx, chain.head_of(tx), last_seq, batch.events, codec.checksum(body), batch.at
    )
    tx.execute(update(head), {"archived": True})


def listed(tx: Connection, *conditions: Any) -> list[ArchivedBatch]:
    table = archived_batches.c
    query = select(table.last_seq, table.body, batches.c.digest).where(*conditions)
    query = query.outerjoin(batches, batches.c.last_seq == table.last_seq).order_by(table.last_seq)
    found = []
    for last_seq, body, digest in tx.execute(query):
        if codec.checksum(body) != digest:
            raise Damaged(f"the batch up to seq {last_seq} has changed; run `meterbook verify`")
        found.append(codec.decode(body, ArchivedBatch))
    return found


def pin(tx: Connection, scope: Scope) -> list[ArchivedBatch]:
    """Those that may hold events in the scope."""
    table, times = archived_batches.c, [ALWAYS] if scope.times is None else scope.times.values()
    if not times:
        return []
    found = listed(
        tx,
        table.last_seq > scope.after,
        table.first_seq <= scope.through,
        table.last_at >= min(start for start, _ in times),
        table.first_at < max(end for _, end in times),
    )
    types = scope.types
    return [batch for batch in found if types is None or not set(batch.types).isdisjoint(types)]


def root_of(tx: Connection) -> str:
    if (progress := stream_progress.load(tx)) is None:
        raise Damaged("the books do not say where their archive is; run `meterbook verify`")
    return progress.archive


def has_any(tx: Connection, batch: ArchivedBatch, scope: Scope) -> bool:
    """Whether its files are worth reading."""
    return scope.times is None or bool(outlines.within(outline_of(tx, batch), scope).num_rows)


def outline_of(tx: Connection, batch: ArchivedBatch) -> pa.Table:
    return outlines.load(tx, batch.last_seq, batch.outline)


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
        place = pc.index_in(events["sender"], pa.array(batch.imports.keys(), pa.string()))
        imports = pa.array(batch.imports.values(), pa.int64())
        events = events.append_column("import_id", imports.take(place))
    alike = {
        "ingested_at": pa.scalar(to_micros(batch.at)),
        "corrects": pa.scalar(None, pa.int64()),
        "backfill": pa.scalar(False),
    }
    added = {name: pa.repeat(alike[name], len(events)) for name in alike.keys() & set(columns)}
    return pa.table({name: added[name] if name in added else events[name] for name in columns})


def with_ids(
    tx: Connection,
    among: Sequence[ArchivedBatch],
    ids: pa.Array,
    request_ids: pa.Array,
    columns: Collection[str],
) -> Iterator[pa.Table]:
    """The events that have one of the ids or request ids. No index has them, so this is a scan."""
    for batch in among:
        root = root_of(tx)
        for named in events_of(root, batch, Scope(), ["seq", "id", "request_id"]):
            by_id, by_request = (
                pc.is_in(named["id"], ids),
                pc.is_in(named["request_id"], request_ids),
            )
            if seqs := named["seq"].filter(pc.or_(by_id, by_request)).to_pylist():
                scope = Scope(after=seqs[0] - 1, through=seqs[0])
                (events,) = events_of(root, batch, scope, {"seq", *columns})
                yield events.filter(pc.is_in(events["seq"], pa.array(seqs))).select([*columns])


def holding(tx: Connection, times: Collection[int]) -> list[ArchivedBatch]:
    """Those that may have an event at one of the times."""
    if not times:
        return []
    ordered, table = sorted(times), archived_batches.c

    def holds_any(first: int, last: int) -> bool:
        return bisect_left(ordered, first) < bisect_right(ordered, last)

    def is_near(batch: ArchivedBatch) -> bool:
        outline = outline_of(tx, batch)
        return any(map(holds_any, outline["first_at"].to_pylist(), outline["last_at"].to_pylist()))

    around = table.last_at >= ordered[0], table.first_at <= ordered[-1]
    spans = tx.execute(select(table.last_seq, table.first_at, table.last_at).where(*around))
    seqs = [seq for seq, first, last in spans if holds_any(first, last)]
    found = (its for part in rows.in_parts(seqs) for its in listed(tx, table.last_seq.in_(part)))
    return list(filter(is_near, found))


def unindexed(tx: Connection, types: Collection[str] | None = None) -> list[ArchivedBatch]:
    """Those with events of the types whose keys the books do not have."""
    table = unindexed_types.c
    seqs = select(table.last_seq).where(*([] if types is None else [table.type.in_(types)]))
    return listed(tx, archived_batches.c.last_seq.in_(seqs))
