"""Bulk reads and writes of `event_keys`, by each driver's fastest route."""

import pyarrow as pa
from sqlalchemy import Connection, select

from meterbook.storage import rows, schema


def find(tx: Connection, keys: pa.Array) -> list[tuple[bytes, int, int]]:
    """The key, seq and fingerprint of each key that is already claimed."""
    table = schema.event_keys
    return [tuple(row) for row in rows.among(tx, select(table), table.c.key, keys.to_pylist())]


def claim(tx: Connection, claims: pa.Table) -> None:
    """Insert rows of key, seq and fingerprint. A key that is taken fails the transaction."""
    rows.add(tx, schema.event_keys, claims.to_pylist())
