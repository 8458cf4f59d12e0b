"""The event: its columns, its keys, and when two deliveries say the same thing."""

import binascii
import re
from collections.abc import Collection, Sequence
from datetime import timedelta
from hashlib import blake2b
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from xxhash import xxh3_64_digest

from meterbook.core import codec, decimals, names
from meterbook.core.instants import MICROSECOND, from_micros, rfc3339

FIELDS = ("id", "request_id", "customer", "type", "occurred_at", "data")

# Marks a Parquet file as an export, whose columns beside an event's own are the log's.
EXPORT_MARK = b"meterbook.export"

LARGEST_EVENT = 1 << 20  # bytes
MOST_FIELDS = 10_000
DEEPEST_NESTING = 32
FURTHEST_AHEAD = timedelta(hours=24) // MICROSECOND

# What a producer says. `occurred_at` is in microseconds; `data` is JSON with sorted keys and with
# fractions in quotes, so that no reader takes them through a float.
CONTENT = [
    pa.field("customer", pa.string()),
    pa.field("type", pa.string()),
    pa.field("occurred_at", pa.int64()),
    pa.field("id", pa.string()),
    pa.field("request_id", pa.string()),
    pa.field("data", pa.string()),
]

# What the log adds to each event before it decides on it.
ARRIVAL = [
    pa.field("ingested_at", pa.int64()),
    pa.field("source", pa.string()),
    pa.field("import_id", pa.int64()),
]

# An event as the log keeps it and hands it out.
STORED = pa.schema(
    [
        pa.field("seq", pa.int64()),
        *CONTENT,
        *ARRIVAL,
        pa.field("corrects", pa.int64()),  # on a correction, the seq of the event's first version
        pa.field("backfill", pa.bool_()),  # that first version came in an approved backfill
    ]
)

# The same in an exported file, which has its times as timestamps.
EXPORTED = pa.schema(
    [
        field.with_type(pa.timestamp("us", "UTC")) if field.name.endswith("_at") else field
        for field in STORED
    ],
    metadata={EXPORT_MARK: b"1"},
)
# A batch on its way to the log.
INCOMING = pa.schema(
    [
        *CONTENT,
        pa.field("row", pa.int64()),
        pa.field("key", pa.binary()),
        pa.field("request_key", pa.binary()),  # null unless it differs from `key`
        pa.field("fingerprint", pa.int64()),
        pa.field("by_content", pa.bool_()),  # the id was made from the row's content
        pa.field("stamped", pa.bool_()),  # it came with no time, and was given that of its arrival
        pa.field("extensions", pa.string()),  # a CloudEvent's, with spaces between; else null
    ]
)


class Reject(Struct, frozen=True, array_like=True):
    row: int
    reason: str
    content: bytes


class Chunk(Struct, frozen=True):
    """Some rows of a file: the events, and the rows that are none."""

    events: pa.Table
    rejects: Sequence[Reject]


is_attribute_name = re.compile("[a-z0-9]+").fullmatch  # as CloudEvents allows
_UUID = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}")
_LONGEST_PLAIN_KEY = 36


def with_column(events: pa.Table, name: str, column: pa.Array | pa.ChunkedArray) -> pa.Table:
    return events.set_column(events.schema.get_field_index(name), name, column)


def request_identity(request_id: str, occurred_at: int) -> str:
    """The id that stands for a request at an instant. An event with no id takes it as its own."""
    return f"{rfc3339(from_micros(occurred_at))}|{request_id}"


def joined_id(*parts: str) -> str:
    """One id from several values, such that different values never give the same id."""
    return "|".join(part.replace("\\", "\\\\").replace("|", "\\|") for part in parts)


def key_of(event_id: str) -> bytes:
    """The id in few bytes and in its own order, so that ordered ids append to the index."""
    if _UUID.fullmatch(event_id):
        return b"\x01" + bytes.fromhex(event_id.replace("-", ""))
    spelled = event_id.encode()
    if len(spelled) <= _LONGEST_PLAIN_KEY:
        return spelled  # never starts with a marker: ids hold no control characters
    return b"\x02" + spelled[:19] + blake2b(spelled, digest_size=16).digest()


def request_key_of(event_id: str, request_id: str | None, occurred_at: int) -> bytes | None:
    """An event's second key, if it has one."""
    of_request = request_id and request_identity(request_id, occurred_at)
    return key_of(of_request) if of_request and of_request != event_id else None


def keys_of(ids: pa.Array) -> pa.Array:
    """`key_of` for a column."""
    if pc.all(pc.match_substring_regex(ids, f"^{_UUID.pattern}$")).as_py():
        text = pc.binary_join(pa.ListArray.from_arrays([0, len(ids)], ids), "01")[0].as_buffer()
        packed = binascii.a2b_hex(b"01" + text.to_pybytes().translate(None, b"-"))
        keys = pa.Array.from_buffers(pa.binary(17), len(ids), [None, pa.py_buffer(packed)])
        return keys.cast(pa.binary())
    if pc.max(pc.binary_length(ids)).as_py() < _LONGEST_PLAIN_KEY:
        return ids.cast(pa.binary())
    return pa.array(map(key_of, ids.to_pylist()), pa.binary())


def texts_of(spelled: Sequence[bytes]) -> pa.Array:
    return pa.array(spelled, pa.binary()).view(pa.string())


def fingerprint_of(occurred_at: int, data: bytes) -> int:
    """Equal for a repeat that is spelled alike. Where it differs, `canonical_form` decides."""
    return int.from_bytes(xxh3_64_digest(data), "little", signed=True) ^ occurred_at


def fingerprints_of(occurred_at: pa.Array, data: Sequence[bytes]) -> pa.Array:
    """`fingerprint_of` for columns."""
    hashes = pa.py_buffer(b"".join(map(xxh3_64_digest, data)))
    return pc.bit_wise_xor(
        pa.Array.from_buffers(pa.int64(), len(data), [None, hashes]), occurred_at
    )


def canonical_form(data: str, without: Collection[str] = ()) -> bytes:
    """The data with all that sameness ignores taken out."""
    fields = codec.decode_exact(data)
    for name in ("ingested_at", *without):
        fields.pop(name, None)
    return codec.encode_sorted(_essential(fields) or {})


def _essential(value: Any) -> object:
    if isinstance(value, dict):
        kept = ((key, _essential(item)) for key, item in value.items())
        return {key: item for key, item in kept if item is not None} or None
    if isinstance(value, list):
        return [_essential(item) for item in value] or None
    if value is None:
        return None
    text = names.comparable(value)
    if re.match(r"0[0-9]", text) or (number := decimals.parse(text)) is None:
        return text or None
    return decimals.plain(number.normalize(decimals.EXACT)) if number else "0"
