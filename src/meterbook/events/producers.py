"""The producers that share a source. Each speaks only for itself, and numbers what it sends."""

from datetime import datetime, timedelta
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace
from sqlalchemy import Connection, bindparam, func, select, true

from meterbook.core.instants import FOREVER
from meterbook.storage import rows
from meterbook.storage.prepared import Prepared
from meterbook.storage.schema import producers


class Producer(Struct, frozen=True):
    source: str
    id: str
    heard_at: datetime
    reached: datetime | None = None
    running: bool = True  # False once it has signed off, or been retired
    sent: int = 0
    missing: int = 0  # of those that it sent, the events that never arrived

    def delivered(self, now: datetime, first: int, count: int) -> "Producer":
        """After its events from number `first` on. It sends in order, so a gap is a loss."""
        return replace(
            self,
            heard_at=now,
            running=True,
            sent=max(self.sent, first + count - 1),
            missing=self.missing + max(0, first - 1 - self.sent),
        )


_BY_ID = Prepared(
    select(*producers.c[Producer.__struct_fields__]).where(
        producers.c.source == bindparam("source"), producers.c.id == bindparam("id")
    )
)


def find(tx: Connection, source: str, name: str) -> Producer | None:
    return next((Producer(*row) for row in _BY_ID.rows(tx, source=source, id=name)), None)


def running(tx: Connection, source: str) -> list[Producer]:
    return listed(tx, producers.c.source == source, producers.c.running)


def awaited(tx: Connection, source: str) -> list[Producer]:
    return listed(tx, producers.c.source == source, producers.c.running | (producers.c.missing > 0))


def slowest(
    tx: Connection, source: str, now: datetime, idle_after: timedelta | None
) -> datetime | None:
    """The time that all the source's producers have reached; None if one vouches for nothing.

    Each query is a short walk of an index, however many producers have vanished.
    """
    table = producers.c

    def exists(*conditions: Any) -> bool:
        return tx.scalar(select(table.id).where(*conditions).limit(1)) is not None

    # One with missing events vouches for nothing until they are made good, or written off.
    if exists(table.source == source, table.missing > 0):
        return None
    running = table.source == source, table.running == true()
    unvouched = exists(*running, table.reached.is_(None))
    least = tx.scalar(select(func.min(table.reached)).where(*running)) or FOREVER
    if idle_after is None:
        return None if unvouched else least
    idle_since = now - idle_after
    if not unvouched and least >= idle_since:
        return least
    # Silence takes an idle producer as far as `idle_since`, so only the others can be behind that.
    query = select(func.count() - func.count(table.reached), func.min(table.reached))
    nulls, least = tx.execute(query.where(*running, table.heard_at > idle_since)).one()
    return None if nulls else min(idle_since, least or FOREVER)


def listed(tx: Connection, *conditions: Any) -> list[Producer]:
    query = select(producers).where(*conditions).order_by(producers.c.source, producers.c.id)
    return [Producer(**row) for row in map(dict[str, Any], tx.execute(query).mappings())]


def save(tx: Connection, *changed: Producer) -> None:
    rows.put(tx, producers, list(map(asdict, changed)))
