"""Statements that several tables need, alike on both databases."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from sqlalchemy import Column, Connection, Row, Select, Table, func, insert, select
from sqlalchemy.dialects import postgresql, sqlite

_MOST_PARAMETERS = 10_000

Values = Sequence[Mapping[str, Any]]


def next_id(tx: Connection, table: Table) -> int:
    (key,) = table.primary_key
    return int(tx.scalar(select(func.max(key))) or 0) + 1


def add(tx: Connection, table: Table, rows: Values) -> None:
    if rows:
        tx.execute(insert(table), rows)


def add_numbered(tx: Connection, table: Table, rows: Values) -> None:
    if rows:
        first = next_id(tx, table)
        add(tx, table, [{**row, "id": n} for n, row in enumerate(rows, first)])


def add_if_new(tx: Connection, table: Table, rows: Values) -> None:
    if rows:
        tx.execute(_insert(tx, table).on_conflict_do_nothing(), rows)


def put(tx: Connection, table: Table, rows: Values) -> None:
    """Insert the rows, replacing any with the same primary key."""
    if rows:
        statement = _insert(tx, table)
        others = {c.name: statement.excluded[c.name] for c in table.c if not c.primary_key}
        upsert = statement.on_conflict_do_update(index_elements=table.primary_key, set_=others)
        tx.execute(upsert, rows)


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


def _insert(tx: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    return sqlite.insert(table) if tx.dialect.name == "sqlite" else postgresql.insert(table)
