"""What an erasure needs of the database: to change guarded rows, and to leave no old copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection, Table, text

from meterbook.storage.database import Database

_READERS_AWAITED = 30_000  # milliseconds


@contextmanager
def unguarded(tx: Connection, table: Table) -> Iterator[None]:
    """Lets this transaction update an append-only table. No other ever sees it so."""
    if tx.dialect.name == "sqlite":
        trigger = f"{table.name}_no_update"
        made_by = tx.scalar(text("SELECT sql FROM sqlite_master WHERE name = :n"), {"n": trigger})
        lift, put_back = f"DROP TRIGGER IF EXISTS {trigger}", made_by or "SELECT 1"
    else:
        lift, put_back = (
            f"ALTER TABLE {table.name} {verb} TRIGGER USER" for verb in ("DISABLE", "ENABLE")
        )
    tx.exec_driver_sql(lift)
    yield
    tx.exec_driver_sql(put_back)


def wipe_free_space(database: Database) -> bool:
    """Rebuild a SQLite file, and empty its write-ahead log. False if a reader holds on to that."""
    with database.connect() as tx:
        connection: Any = tx.connection.driver_connection
        connection.execute("VACUUM")
        (patience,) = connection.execute("PRAGMA busy_timeout").fetchone()
        connection.execute(f"PRAGMA busy_timeout = {_READERS_AWAITED}")
        try:
            is_busy, *_ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        finally:
            connection.execute(f"PRAGMA busy_timeout = {patience}")
    return not is_busy
