"""The producers that share a source. Each speaks only for itself, and numbers what it sends."""

from datetime import datetime, timedelta
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace
from sqlalchemy import Connection, select

from meterbook.storage import rows
from meterbook.storage.schema import producers


class Producer(Struct, frozen=True):
    source: str
    id: str
    heard_at: datetime
    reached: datetime | None = None
    running: bool = True  # False once it has signed off, or been retired
    sent: int = 0
    missing: int = 0  # of those that it sent, the events that never arrived

    def position(self, now: datetime, idle_after: timedelta | None) -> datetime | None:
        if self.missing:  # it vouches for nothing until they are made good, or written off
            return None
        if idle_after is None or now - self.heard_at < idle_after:
            return self.reached
        return max(now - idle_after, self.reached or now - idle_after)

    def delivered(self, now: datetime, first: int, count: int) -> "Producer":
        """After its events from number `first` on. It sends in order, so a gap is a loss."""
        return replace(
            self,
            heard_at=now,
            running=True,
            sent=max(self.sent, first + count - 1),
            missing=self.missing + max(0, first - 1 - self.sent),
        )


def find(tx: Connection, source: str, name: str) -> Producer | None:
    return next(iter(listed(tx, producers.c.source == source, producers.c.id == name)), None)


def running(tx: Connection, source: str) -> list[Producer]:
    return listed(tx, producers.c.source == source, producers.c.running)


def awaited(tx: Connection, source: str) -> list[Producer]:
    return listed(tx, producers.c.source == source, producers.c.running | (producers.c.missing > 0))


def listed(tx: Connection, *conditions: Any) -> list[Producer]:
    query = select(producers).where(*conditions).order_by(producers.c.source, producers.c.id)
    return [Producer(**row) for row in map(dict[str, Any], tx.execute(query).mappings())]


def save(tx: Connection, *changed: Producer) -> None:
    rows.put(tx, producers, list(map(asdict, changed)))
