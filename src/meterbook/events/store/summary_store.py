"""Tables that are derived from archived batches, each stored under a name with its checksum."""

from collections.abc import Collection, Mapping
from hashlib import sha256
from typing import Any

import pyarrow as pa
from sqlalchemy import Connection, delete, func, select

from meterbook.events.store.batch_ranges import BatchRange
from meterbook.storage import rows
from meterbook.storage.schema import batch_summaries

_columns = batch_summaries.c


def packed(table: pa.Table) -> bytes:
    sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_stream(sink, table.schema, options=options) as stream:
        stream.write_table(table.combine_chunks())
    return bytes(sink.getvalue())


def digest_of(body: bytes) -> str:
    return sha256(body).hexdigest()


def _of(batches: BatchRange) -> Any:
    return (_columns.level == batches.level) & (_columns.last_seq == batches.last_seq)


def save(
    tx: Connection, batches: BatchRange, bodies: Mapping[str, bytes], kept: Collection[str] = ()
) -> None:
    """In place of all that it has, but for those that are `kept`."""
    tx.execute(delete(batch_summaries).where(_of(batches), _columns.name.not_in(kept)))
    place = {"level": batches.level, "last_seq": batches.last_seq}
    stored = [
        place | {"name": name, "digest": digest_of(body), "body": body}
        for name, body in bodies.items()
    ]
    rows.add(tx, batch_summaries, stored)


def sizes_of(tx: Connection, batches: BatchRange) -> dict[str, int]:
    query = select(_columns.name, func.length(_columns.body)).where(_of(batches))
    return dict(tx.execute(query).all())


def load(
    tx: Connection, batches: BatchRange, names: Collection[str], digest: str | None = None
) -> dict[str, pa.Table]:
    """Those that are intact."""
    found = tx.execute(select(batch_summaries).where(_of(batches), _columns.name.in_(names)))
    return {
        row.name: pa.ipc.open_stream(row.body).read_all()
        for row in found
        if digest_of(row.body) == (digest or row.digest)
    }
