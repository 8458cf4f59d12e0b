"""Tables that are derived from an archived batch, each stored under a name with its checksum."""

from collections.abc import Collection, Mapping
from hashlib import sha256

import pyarrow as pa
from sqlalchemy import Connection, delete, select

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


def save(tx: Connection, last_seq: int, bodies: Mapping[str, bytes]) -> None:
    stored = [
        {"last_seq": last_seq, "name": name, "digest": digest_of(body), "body": body}
        for name, body in bodies.items()
    ]
    rows.put(tx, batch_summaries, stored)


def keep_only(tx: Connection, last_seq: int, names: Collection[str]) -> None:
    others = _columns.last_seq == last_seq, _columns.name.not_in(names)
    tx.execute(delete(batch_summaries).where(*others))


def names_of(tx: Connection, last_seq: int) -> set[str]:
    return set(tx.scalars(select(_columns.name).where(_columns.last_seq == last_seq)))


def load(tx: Connection, last_seq: int, names: Collection[str]) -> dict[str, tuple[str, pa.Table]]:
    """Those that are intact, each with its checksum."""
    query = select(batch_summaries).where(_columns.last_seq == last_seq, _columns.name.in_(names))
    return {
        row.name: (row.digest, pa.ipc.open_stream(row.body).read_all())
        for row in tx.execute(query)
        if digest_of(row.body) == row.digest
    }
