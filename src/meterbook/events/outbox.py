"""Notices for webhooks. Each is written in the transaction of the fact that it announces."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Literal
from uuid import uuid4

from sqlalchemy import Connection, func, select

from meterbook.core import codec
from meterbook.core.instants import EPOCH
from meterbook.events.store.chain import Log
from meterbook.storage import rows
from meterbook.storage.schema import announced, endpoints, notices

Topic = Literal[
    "invoice.issued",
    "invoice.ready",
    "invoice.blocked",
    "invoice.paid",
    "invoice.overdue",
    "payment.failed",
    "review.opened",
    "alert.fired",
    "alert.resolved",
    "spend.reached",
    "spend.held",
    "limit.near",
    "limit.reached",
]


def announce(tx: Connection, topic: Topic, facts: Iterable[object], now: datetime) -> None:
    if not (facts := list(facts)):
        return
    listening = tx.execute(select(endpoints.c.id, endpoints.c.topics).where(endpoints.c.active))
    waiting = {"topic": topic, "at": now, "state": "waiting", "attempts": 0, "due_at": EPOCH}
    rows.add_numbered(
        tx,
        notices,
        [
            {
                **waiting,
                "endpoint": endpoint,
                "message_id": f"msg_{uuid4().hex}",  # never reused, even by restored books
                "body": codec.encode({"type": topic, "timestamp": now, "data": fact}),
            }
            for endpoint, topics in listening.all()
            if not topics or topic in topics.split()
            for fact in facts
        ],
    )


def unannounced(tx: Connection, topic: Topic, subjects: Iterable[str]) -> set[str]:
    new = set(subjects)
    told = select(announced.c.subject).where(announced.c.topic == topic)
    return new - {row.subject for row in rows.among(tx, told, announced.c.subject, new)}


def announce_once(tx: Connection, topic: Topic, facts: Mapping[str, object], now: datetime) -> int:
    """For a state that is noticed again and again. Each fact is listed under its subject."""
    new = unannounced(tx, topic, facts)
    rows.add(tx, announced, [{"topic": topic, "subject": subject} for subject in new])
    announce(tx, topic, (fact for subject, fact in facts.items() if subject in new), now)
    return len(new)


def announce_new(log: Log, topic: Topic, facts: Mapping[str, object]) -> int:
    """As `announce_once`. It takes the write lock only if there is something to tell."""
    with log.database.read() as tx:
        if not unannounced(tx, topic, facts):
            return 0
    with log.database.write() as tx:
        return announce_once(tx, topic, facts, log.now())


def undelivered(tx: Connection) -> dict[tuple[int, str], int]:
    """How many notices are waiting, and how many have failed, by endpoint and state."""
    owed = select(notices.c.endpoint, notices.c.state, func.count())
    owed = owed.where(notices.c.state.in_(["waiting", "failed"])).group_by("endpoint", "state")
    return {(endpoint, state): count for endpoint, state, count in tx.execute(owed)}
