"""Reads and writes every row of a table through the drivers, in bounded memory."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

from sqlalchemy import Boolean, Column, Connection, LargeBinary, Table, Text, select

Row = tuple[Any, ...]

_ROWS_AT_ONCE, _BYTES_AT_ONCE = 100_000, 16 << 20


def is_empty(tx: Connection, table: Table) -> bool:
    return tx.execute(select(*table.primary_key).limit(1)).first() is None


def read(tx: Connection, table: Table, skip: int = 0) -> Generator[Row, None, None]:
    """In the order of their keys' bytes, which is the same on both databases."""
    cursor: Any = tx.connection.cursor()
    query = f"SELECT {_listed(table.c)} FROM {table.name} ORDER BY"
    if tx.dialect.name == "sqlite":
        yield from cursor.execute(f"{query} {_listed(table.primary_key)} LIMIT -1 OFFSET {skip}")
        return
    keys = table.primary_key
    order = (f'"{key.name}"' + ' COLLATE "C"' * (_type_of(key) == "text") for key in keys)
    cursor.execute("SET LOCAL statement_timeout = 0")
    ordered = f"{query} {', '.join(order)} OFFSET {skip}"
    with cursor.copy(f"COPY ({ordered}) TO STDOUT (FORMAT BINARY)") as copy:
        copy.set_types([_type_of(column) for column in table.c])
        yield from copy.rows()


def in_batches(table: Table, rows: Iterable[Row]) -> Iterator[list[Row]]:
    sized = [place for place, its in enumerate(table.c) if _type_of(its) in ("text", "bytea")]
    batch, size = list[Row](), 0
    for row in rows:
        batch.append(row)
        for place in sized:
            size += len(row[place] or "")
        if size >= _BYTES_AT_ONCE or len(batch) >= _ROWS_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def append(tx: Connection, table: Table, rows: Sequence[Row]) -> None:
    cursor: Any = tx.connection.cursor()
    into = f"{table.name} ({_listed(table.c)})"
    if tx.dialect.name == "sqlite":
        cursor.executemany(f"INSERT INTO {into} VALUES ({', '.join('?' * len(table.c))})", rows)
        return
    with cursor.copy(f"COPY {into} FROM STDIN (FORMAT BINARY)") as copy:
        copy.set_types([_type_of(column) for column in table.c])
        for row in rows:
            copy.write_row(row)


def are_equal(ours: Iterable[Row], theirs: Iterable[Row]) -> bool:
    return all(left == right for left, right in zip_longest(ours, theirs))


def _listed(columns: Iterable[Column[Any]]) -> str:
    return ", ".join(f'"{column.name}"' for column in columns)


def _type_of(column: Column[Any]) -> str:
    """In PostgreSQL."""
    return {Text: "text", LargeBinary: "bytea", Boolean: "bool"}.get(type(column.type), "int8")
