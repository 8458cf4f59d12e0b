"""Statements that several tables need, alike on both databases."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from sqlalchemy import Column, Connection, Row, Select, Table, func, select
from sqlalchemy.dialects import postgresql, sqlite

from meterbook.storage.prepared import Prepared

_MOST_PARAMETERS = 10_000

Values = Sequence[Mapping[str, Any]]


def is_id(number: int) -> bool:
    """Whether a row could have it. The databases refuse to look for a larger one."""
    return 0 < number < 1 << 62


def next_id(tx: Connection, table: Table) -> int:
    return int(_last_id(table).scalar(tx) or 0) + 1


def count(tx: Connection, table: Table) -> int:
    return tx.execute(select(func.count()).select_from(table)).scalar_one()


def add(tx: Connection, table: Table, rows: Values) -> None:
    if rows:
        _insert(tx.dialect.name, table, tuple(rows[0])).run(tx, rows)


def add_numbered(tx: Connection, table: Table, rows: Values) -> None:
    if rows:
        first = next_id(tx, table)
        add(tx, table, [{**row, "id": n} for n, row in enumerate(rows, first)])


def put(tx: Connection, table: Table, rows: Values) -> None:
    """Insert the rows, replacing any with the same primary key."""
    if rows:
        _upsert(tx.dialect.name, table, tuple(rows[0])).run(tx, rows)


def in_parts(values: Collection[Any]) -> Iterator[list[Any]]:
    """The values, in lists short enough for one `IN`."""
    listed = list(values)
    for start in range(0, len(listed), _MOST_PARAMETERS):
        yield listed[start : start + _MOST_PARAMETERS]


def among(
    tx: Connection,
    query: Select[*tuple[Any, ...]],
    column: Column[Any],
    values: Collection[Any] | None,
) -> Iterator[Row[*tuple[Any, ...]]]:
    """The query's rows whose `column` is one of `values`; all of them for None."""
    if values is None:
        yield from tx.execute(query).all()
        return
    for part in in_parts(values):
        yield from tx.execute(query.where(column.in_(part))).all()


def insert_into(dialect: str, table: Table) -> sqlite.Insert | postgresql.Insert:
    return (sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)).inline()


@cache
def _last_id(table: Table) -> Prepared:
    (key,) = table.primary_key
    return Prepared(select(func.max(key)))


@cache
def _insert(dialect: str, table: Table, columns: tuple[str, ...]) -> Prepared:
    return Prepared(insert_into(dialect, table), columns)


@cache
def _upsert(dialect: str, table: Table, columns: tuple[str, ...]) -> Prepared:
    statement = insert_into(dialect, table)
    others = {
        column.name: statement.excluded[column.name] for column in table.c if not column.primary_key
    }
    upsert = statement.on_conflict_do_update(index_elements=table.primary_key, set_=others)
    return Prepared(upsert, columns)
