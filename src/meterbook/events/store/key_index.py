"""Bulk reads and writes of the keys of events.

This is the limit on ingestion, so a batch's keys do not pass through Python: each database gets one
statement, with the keys side by side in one blob.

Random keys each change a page of their own, and SQLite writes such pages whole. So there they first
go to `recent_keys`, which is small. Each batch then moves the next run of those to `event_keys`,
where they are neighbours. Each table's primary key refuses a key twice, and a key that the other
table has is given no seq, which the database refuses too.
"""

from array import array
from collections.abc import Iterator
from math import isqrt
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from sqlalchemy import Connection

from meterbook.storage.database import Database

_FEW = 8  # so many keys cost less as parameters
_MARK = 8  # bytes of a fingerprint
_PAST_ALL = b"\xff"  # a key starts with a marker or with UTF-8, which never has this byte
_ALL, _RECENT = "event_keys", "recent_keys"
# A batch is scattered if it has this many keys, and so many times that lie among them.
_MANY, _SCATTER = 200, 8
_KEPT_BY_COMPACTION, _MOVED_AT_ONCE = 30_000, 50_000

# json_each only counts here: `key` is an item's place in the list, and `value` the item.
_KEY = "substr(:keys, each.key * :width + 1, :width)"
_SQLITE_FIND = f"""
    SELECT k.key, k.seq, k.fingerprint FROM json_each(:places) AS each CROSS JOIN {{}} AS k
    ON k.key = {_KEY}"""
_SQLITE_CLAIM = f"""
    INSERT OR FAIL INTO {{table}} (key, fingerprint, seq)
    SELECT {_KEY}, substr(:marks, each.key * {_MARK} + 1, {_MARK}), {{seq}}
    FROM json_each(:seqs) AS each"""
_UNLESS_IN = "CASE WHEN NOT EXISTS (SELECT 1 FROM {other} AS k WHERE k.key = {key}) THEN {seq} END"
# LIMIT keeps it to one index probe for each key, whatever the planner believes of the table.
_POSTGRESQL_FIND = """
    SELECT k.* FROM generate_series(0, %(count)s::int - 1) AS place, LATERAL (
        SELECT key, seq, fingerprint FROM {}
        WHERE key = substr(%(keys)b, place * %(width)s::int + 1, %(width)s::int) LIMIT 1) AS k"""
_POSTGRESQL_CLAIM = "COPY event_keys (key, fingerprint, seq) FROM STDIN (FORMAT BINARY)"
_COPY_START, _COPY_END = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff\xff"


def find(tx: Connection, keys: pa.Array) -> list[tuple[bytes, int, int]]:
    """The key, seq and fingerprint of each key that is already claimed."""
    found = (row for table in _tables(tx) for row in _find_in(tx, table, keys))
    return [(key, seq, int.from_bytes(mark, "little", signed=True)) for key, seq, mark in found]


def is_empty(tx: Connection) -> bool:
    queries = (f"SELECT 1 FROM {table} LIMIT 1" for table in _tables(tx))
    return not any(_cursor(tx).execute(query).fetchone() for query in queries)


def _tables(tx: Connection) -> tuple[str, ...]:
    return (_ALL, _RECENT) if _is_sqlite(tx) else (_ALL,)


def _find_in(tx: Connection, table: str, keys: pa.Array) -> Iterator[Any]:
    cursor = _cursor(tx)
    if 0 < len(keys) <= _FEW:
        places = ", ".join(["?" if _is_sqlite(tx) else "%s"] * len(keys))
        query = f"SELECT key, seq, fingerprint FROM {table} WHERE key IN ({places})"
        yield from cursor.execute(query, keys.to_pylist()).fetchall()
        return
    last = cursor.execute(f"SELECT key FROM {table} ORDER BY key DESC LIMIT 1").fetchone()
    if last is None:
        return
    query = (_SQLITE_FIND if _is_sqlite(tx) else _POSTGRESQL_FIND).format(table)
    # Ids that come in order are nearly all past the last, and need no search.
    for width, part in _by_width(pa.table({"key": keys.filter(pc.less_equal(keys, last[0]))})):
        given = {"keys": _blob(part["key"]), "width": width, "count": len(part)}
        if _is_sqlite(tx):
            given["places"] = f"[{'0,' * (len(part) - 1)}0]"
        yield from cursor.execute(query, given).fetchall()


def claim(tx: Connection, claims: pa.Table) -> None:
    """Insert rows of key, seq and fingerprint. A key that is taken fails the transaction."""
    if len(claims) > _FEW:
        (_claim_on_sqlite if _is_sqlite(tx) else _claim_on_postgresql)(tx, claims)
    elif len(claims):
        _claim_few(tx, claims)


def _claim_few(tx: Connection, claims: pa.Table) -> None:
    row, values = "(%s, %s, %s)", list[object]()
    if on_sqlite := _is_sqlite(tx):
        row = f"(?, ?, {_UNLESS_IN.format(other=_RECENT, key='?', seq='?')})"
    columns = (claims[name].to_pylist() for name in ("key", "fingerprint", "seq"))
    for key, mark, seq in zip(*columns, strict=True):
        values += key, mark.to_bytes(_MARK, "little", signed=True), *[key] * on_sqlite, seq
    listed = ", ".join([row] * len(claims))
    _cursor(tx).execute(f"INSERT INTO {_ALL} (key, fingerprint, seq) VALUES {listed}", values)


def _claim_on_postgresql(tx: Connection, claims: pa.Table) -> None:
    for width, keys, seqs, marks in _columns(claims):
        # A row is its number of columns, then each one's length and bytes.
        start, eight = (3).to_bytes(2) + width.to_bytes(4), (8).to_bytes(4)
        rows = pc.binary_join_element_wise(start, keys, eight, marks, eight, _big_endian(seqs), b"")
        with _cursor(tx).copy(_POSTGRESQL_CLAIM) as copy:
            copy.write(_COPY_START + _blob(rows) + _COPY_END)


def _claim_on_sqlite(tx: Connection, claims: pa.Table) -> None:
    cursor, count = _cursor(tx), len(claims)
    table, other = (_RECENT, _ALL) if _is_scattered(cursor, claims["key"]) else (_ALL, _RECENT)
    seq = "value"
    if cursor.execute(f"SELECT 1 FROM {other} LIMIT 1").fetchone():
        seq = _UNLESS_IN.format(other=other, key=_KEY, seq=seq)
    for width, keys, seqs, marks in _columns(claims):
        listed = f"[{_blob(seqs.cast(pa.string()), b',').decode()}]"
        given = {"keys": _blob(keys), "marks": _blob(marks), "seqs": listed, "width": width}
        cursor.execute(_SQLITE_CLAIM.format(table=table, seq=seq), given)
    if table == _RECENT:
        cursor.execute("UPDATE head SET recent_keys = coalesce(recent_keys, 0) + ?", [count])
        held, events = cursor.execute("SELECT recent_keys, events FROM head").fetchone()
        # At this size, a batch changes about as many pages of the one table as of the other.
        if (excess := held - isqrt(count * events // 2)) > 0:
            _move(cursor, min(excess, 2 * count))


def _is_scattered(cursor: Any, keys: pa.ChunkedArray) -> bool:
    """The keys are in order, or nearly all are."""
    if (count := len(keys)) < _MANY:
        return False
    low, high = keys[count // 10].as_py(), keys[count * 8 // 10].as_py()
    among = f"SELECT 1 FROM {_ALL} WHERE key BETWEEN ? AND ? LIMIT 1 OFFSET ?"
    return bool(cursor.execute(among, (low, high, _SCATTER * count)).fetchone())


def _move(cursor: Any, most: int) -> None:
    """The next recent keys in order. After the last, it starts again from the first."""
    (after,) = cursor.execute("SELECT coalesce(keys_moved_through, x'') FROM head").fetchone()
    nth = f"SELECT key FROM {_RECENT} WHERE key > ? ORDER BY key LIMIT 1 OFFSET ?"
    (last,) = cursor.execute(nth, (after, most - 1)).fetchone() or [None]
    run, ends = f"FROM {_RECENT} WHERE key > ? AND key <= ?", (after, last or _PAST_ALL)
    cursor.execute(f"INSERT OR FAIL INTO {_ALL} SELECT key, fingerprint, seq {run}", ends)
    moved = cursor.execute(f"DELETE {run}", ends).rowcount
    noting = "UPDATE head SET recent_keys = recent_keys - ?, keys_moved_through = ?"
    cursor.execute(noting, (moved, last))


def shrink_recent(database: Database) -> None:
    """A large import leaves far more of them than suits the small batches that follow."""
    while database.path:
        with database.write() as tx:
            beyond = f"SELECT 1 FROM {_RECENT} LIMIT 1 OFFSET ?"
            if not _cursor(tx).execute(beyond, [_KEPT_BY_COMPACTION + _MOVED_AT_ONCE]).fetchone():
                return
            _move(_cursor(tx), _MOVED_AT_ONCE)
        database.give_way()


def empty_recent(tx: Connection) -> None:
    """Leave every key in `event_keys`, which is the only place where PostgreSQL looks."""
    while _cursor(tx).execute(f"SELECT 1 FROM {_RECENT} LIMIT 1").fetchone():
        _move(_cursor(tx), _MOVED_AT_ONCE)


def _is_sqlite(tx: Connection) -> bool:
    return tx.dialect.name == "sqlite"


def _columns(claims: pa.Table) -> Iterator[tuple[int, pa.Array, pa.Array, pa.Array]]:
    for width, part in _by_width(claims):
        keys, seqs, marks = (part[name].combine_chunks() for name in ("key", "seq", "fingerprint"))
        yield width, keys, seqs, marks.view(pa.binary(_MARK)).cast(pa.binary())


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
