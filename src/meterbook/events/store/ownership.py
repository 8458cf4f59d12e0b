"""Tells books from their copies, which share the files of events outside the database.

Only the books that wrote such a file may change or delete it. Otherwise a trial erasure in a
restored copy would take events from the real books.
"""

from sqlalchemy import Connection

from meterbook.core import codec
from meterbook.events.store import chain

RESTORE = "books.restore"
_WHERE = {
    "sqlite": "SELECT file FROM pragma_database_list WHERE name = 'main'",
    "postgresql": "SELECT datname || oid FROM pg_database WHERE datname = current_database()",
}


def mark_of(tx: Connection) -> str:
    """It changes when the books are restored or moved."""
    place = tx.exec_driver_sql(_WHERE[tx.dialect.name]).scalar()
    return codec.checksum(place, chain.last_decision(tx, RESTORE))[:8]
