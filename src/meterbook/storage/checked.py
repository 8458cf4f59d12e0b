"""Rows that a later bill depends on. Each is written with a checksum, which every read tests."""

from collections.abc import Collection, Iterator, Mapping
from datetime import datetime
from typing import Any, TypeVar

from sqlalchemy import Connection, Row, Table, select

from meterbook.core import codec
from meterbook.core.errors import DamagedRecord
from meterbook.core.instants import to_micros
from meterbook.storage import rows, schema

T = TypeVar("T")

_PERIOD = "subscription {subscription_id}, the period from {starts_at:%Y-%m-%d %H:%M} UTC"
_NAMES = {
    schema.catalogs: "catalog version {version}",
    schema.periods: _PERIOD,
    schema.advances: "subscription {subscription_id}, its fees in advance",
    schema.grants: "grant {id}",
    schema.shares: f"what grants paid for {_PERIOD}",
    schema.one_offs: "one-off {id}",
    schema.payments: "payment {id}",
    schema.reviews: "review {id}",
    schema.erasures: "the erasure at seq {seq}",
}
CHANGED = "its record is not the one that was written"


def with_checksum(table: Table, row: Mapping[str, Any]) -> dict[str, Any]:
    return {**row, "checksum": _checksum(table, row)}


def put(tx: Connection, table: Table, changed: rows.Values) -> None:
    rows.put(tx, table, [with_checksum(table, row) for row in changed])


def load(
    tx: Connection,
    table: Table,
    kind: type[T],
    *conditions: Any,
    customers: Collection[str] | None = None,
) -> list[T]:
    """The bodies of the rows that meet the conditions, in the order of their keys."""
    found = rows_of(tx, table, *conditions, customers=customers)
    return [codec.decode(row.body, kind) for row in found]


def rows_of(
    tx: Connection, table: Table, *conditions: Any, customers: Collection[str] | None = None
) -> list[Row[Any]]:
    query = select(table).where(*conditions).order_by(*table.primary_key)
    found = (
        tx.execute(query)
        if customers is None
        else rows.among(tx, query, table.c.customer, customers)
    )
    return [intact(table, row) for row in found]


def body_of(table: Table, row: Row[Any], kind: type[T]) -> T:
    return codec.decode(intact(table, row).body, kind)


def intact(table: Table, row: Row[Any]) -> Row[Any]:
    if _is_changed(table, row):
        raise damage(_name(table, row))
    return row


def damage(name: str) -> DamagedRecord:
    return DamagedRecord(f"{name}: {CHANGED}. Run `meterbook verify`, and restore it from a backup")


def changed_rows(tx: Connection) -> Iterator[str]:
    """The name of each row that fails its checksum."""
    for table in _NAMES:
        found = tx.execute(select(table).execution_options(yield_per=1_000))
        yield from (_name(table, row) for row in found if _is_changed(table, row))


def _is_changed(table: Table, row: Row[Any]) -> bool:
    return bool(row.checksum != _checksum(table, row._asdict()))


def _name(table: Table, row: Row[Any]) -> str:
    return _NAMES[table].format_map(row._asdict())


def _checksum(table: Table, row: Mapping[str, Any]) -> str:
    values = (row[column.name] for column in table.c if column.name != "checksum")
    stored = (to_micros(value) if isinstance(value, datetime) else value for value in values)
    return codec.checksum(str(table.name), *stored)
