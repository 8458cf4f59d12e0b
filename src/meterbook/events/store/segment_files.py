"""How events are stored: as Parquet files, with a checksum that does not depend on the files."""

import struct
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from msgspec import Struct

from meterbook.events.event import STORED

SEGMENT_ROWS = 50_000
_TEXT = pa.string()
_SEGMENT_BYTES = 48 << 20


class Ranges(Struct, frozen=True):
    events: int
    first_seq: int
    last_seq: int
    first_at: int
    last_at: int
    first_customer: str
    last_customer: str


Packed = tuple[Ranges, bytes]


def ranges_of(events: pa.Table) -> Ranges:
    ends = (pc.min_max(events[name]).as_py() for name in ("seq", "occurred_at", "customer"))
    return Ranges(events.num_rows, *(end for both in ends for end in both.values()))


def to_parquet(events: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(
        events,
        sink,
        compression="zstd",
        use_dictionary=["customer", "type", "source", "import_id"],
        column_encoding=dict.fromkeys(["seq", "occurred_at", "ingested_at"], "DELTA_BINARY_PACKED"),
        write_statistics=False,
        store_schema=False,
    )
    return bytes(sink.getvalue())


def from_parquet(parquet: bytes, columns: Sequence[str] | None = None) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(parquet)).read(columns, use_threads=False)


def pack(events: pa.Table) -> list[Packed]:
    """The events as segment files, in the order given."""
    count = max(-(-events.num_rows // SEGMENT_ROWS), -(-events.nbytes // _SEGMENT_BYTES), 1)
    step = max(-(-events.num_rows // count), 1)
    parts = [events.slice(start, step) for start in range(0, events.num_rows, step)]
    return [(ranges_of(part), to_parquet(part)) for part in parts]


def digest_of(events: pa.Table) -> str:
    """SHA-256 of rows in seq order, whatever files hold them.

    Column by column: whole numbers as 8 bytes, little-endian, -1 for null; text as the lengths of
    its values in that form, then their UTF-8.
    """
    digest = sha256()

    def add_numbers(column: pa.ChunkedArray) -> None:
        for chunk in pc.fill_null(column.cast(pa.int64()), -1).chunks:
            if len(chunk):
                digest.update(chunk.buffers()[1].slice(chunk.offset * 8, len(chunk) * 8))

    for column in events.columns:
        if not pa.types.is_string(column.type):
            add_numbers(column)
            continue
        add_numbers(pc.binary_length(column))
        for chunk in column.drop_null().chunks:
            if len(chunk):
                ends = memoryview(chunk.buffers()[1]).cast("i")
                start, end = ends[chunk.offset], ends[chunk.offset + len(chunk)]
                digest.update(chunk.buffers()[2].slice(start, end - start))
    return digest.hexdigest()


def digest_of_columns(columns: Sequence[Sequence[Any]]) -> str:
    """`digest_of`, for a few events whose values are already at hand."""
    digest = sha256()
    for values, kind in zip(columns, STORED.types, strict=True):
        spelled = None
        if kind == _TEXT:
            spelled = [value if value is None else value.encode() for value in values]
            values = [value if value is None else len(value) for value in spelled]
        digest.update(struct.pack(f"<{len(values)}q", *(-1 if n is None else n for n in values)))
        if spelled:
            digest.update(b"".join(filter(None, spelled)))
    return digest.hexdigest()
