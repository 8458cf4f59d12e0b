"""Bulk reads and writes of `event_keys`.

This is the limit on ingestion, so a batch's keys do not pass through Python: each database gets
one statement, with the keys side by side in one blob.
"""

from array import array
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from sqlalchemy import Connection

_FEW = 8  # so many keys cost less as parameters
_MARK = 8  # bytes of a fingerprint

# json_each only counts here: `key` is an item's place in the list, and `value` the item.
_SQLITE_FIND = """
    SELECT k.key, k.seq, k.fingerprint FROM json_each(:places) AS each CROSS JOIN event_keys AS k
    ON k.key = substr(:keys, each.key * :width + 1, :width)"""
_SQLITE_CLAIM = f"""
    INSERT OR FAIL INTO event_keys (key, fingerprint, seq)
    SELECT substr(:keys, key * :width + 1, :width),
        substr(:marks, key * {_MARK} + 1, {_MARK}), value
    FROM json_each(:seqs)"""
# LIMIT keeps it to one index probe for each key, whatever the planner believes of the table.
_POSTGRESQL_FIND = """
    SELECT k.* FROM generate_series(0, %(count)s::int - 1) AS place, LATERAL (
        SELECT key, seq, fingerprint FROM event_keys
        WHERE key = substr(%(keys)b, place * %(width)s::int + 1, %(width)s::int) LIMIT 1) AS k"""
_POSTGRESQL_CLAIM = "COPY event_keys (key, fingerprint, seq) FROM STDIN (FORMAT BINARY)"
_COPY_START, _COPY_END = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff\xff"


def find(tx: Connection, keys: pa.Array) -> list[tuple[bytes, int, int]]:
    """The key, seq and fingerprint of each key that is already claimed."""
    cursor, on_sqlite = _cursor(tx), tx.dialect.name == "sqlite"
    if 0 < len(keys) <= _FEW:
        places = ", ".join(["?" if on_sqlite else "%s"] * len(keys))
        query = f"SELECT key, seq, fingerprint FROM event_keys WHERE key IN ({places})"
        return _as_claims(cursor.execute(query, keys.to_pylist()).fetchall())
    last = cursor.execute("SELECT key FROM event_keys ORDER BY key DESC LIMIT 1").fetchone()
    if last is None:
        return []
    found = []
    # Ids that come in order are nearly all past the last, and need no search.
    for width, part in _by_width(pa.table({"key": keys.filter(pc.less_equal(keys, last[0]))})):
        given = {"keys": _blob(part["key"]), "width": width, "count": len(part)}
        if on_sqlite:
            given["places"] = f"[{'0,' * (len(part) - 1)}0]"
        found += cursor.execute(_SQLITE_FIND if on_sqlite else _POSTGRESQL_FIND, given).fetchall()
    return _as_claims(found)


def _as_claims(found: Iterable[Any]) -> list[tuple[bytes, int, int]]:
    return [(key, seq, int.from_bytes(mark, "little", signed=True)) for key, seq, mark in found]


def claim(tx: Connection, claims: pa.Table) -> None:
    """Insert rows of key, seq and fingerprint. A key that is taken fails the transaction."""
    cursor = _cursor(tx)
    if 0 < len(claims) <= _FEW:
        _claim_few(tx, claims)
        return
    for width, part in _by_width(claims):
        keys, seqs, marks = (part[name].combine_chunks() for name in ("key", "seq", "fingerprint"))
        marks = marks.view(pa.binary(_MARK)).cast(pa.binary())
        if tx.dialect.name == "sqlite":
            listed = f"[{_blob(seqs.cast(pa.string()), b',').decode()}]"
            given = {"keys": _blob(keys), "marks": _blob(marks), "seqs": listed, "width": width}
            cursor.execute(_SQLITE_CLAIM, given)
            continue
        # A row is its number of columns, then each one's length and bytes.
        start, eight = (3).to_bytes(2) + width.to_bytes(4), (8).to_bytes(4)
        rows = pc.binary_join_element_wise(start, keys, eight, marks, eight, _big_endian(seqs), b"")
        with cursor.copy(_POSTGRESQL_CLAIM) as copy:
            copy.write(_COPY_START + _blob(rows) + _COPY_END)


def _claim_few(tx: Connection, claims: pa.Table) -> None:
    columns = (claims[name].to_pylist() for name in ("key", "fingerprint", "seq"))
    values = [
        value
        for key, mark, seq in zip(*columns, strict=True)
        for value in (key, mark.to_bytes(_MARK, "little", signed=True), seq)
    ]
    row = "(?, ?, ?)" if tx.dialect.name == "sqlite" else "(%s, %s, %s)"
    listed = ", ".join([row] * len(claims))
    _cursor(tx).execute(f"INSERT INTO event_keys (key, fingerprint, seq) VALUES {listed}", values)


def _cursor(tx: Connection) -> Any:
    return tx.connection.cursor()


def _by_width(rows: pa.Table) -> Iterator[tuple[int, pa.Table]]:
    lengths = pc.binary_length(rows["key"])
    widths = pc.unique(lengths).to_pylist()
    for width in widths:
        yield width, rows if len(widths) == 1 else rows.filter(pc.equal(lengths, width))


def _blob(values: pa.Array | pa.ChunkedArray, between: bytes = b"") -> bytes:
    whole = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    listed = pa.ListArray.from_arrays([0, len(whole)], whole.cast(pa.binary()))
    return bytes(pc.binary_join(listed, between)[0].as_buffer())


def _big_endian(numbers: pa.Array) -> pa.Array:
    swapped = array("q", _blob(numbers.view(pa.binary(8))))
    swapped.byteswap()
    return pa.Array.from_buffers(pa.binary(8), len(numbers), [None, pa.py_buffer(swapped)]).cast(
        pa.binary()
    )
