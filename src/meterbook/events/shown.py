"""What people were shown before a decision, so that the decision applies to just that."""

from collections.abc import Mapping
from typing import TypeVar

from sqlalchemy import Connection, delete, func, select

from meterbook.core import codec
from meterbook.events.store.chain import Log
from meterbook.storage import rows
from meterbook.storage.schema import shown

T = TypeVar("T")


def remember(log: Log, subject: str, figures: object) -> None:
    body, about = codec.encode(figures), shown.c.subject == subject
    with log.database.read() as tx:
        newest = tx.execute(select(shown).where(about).order_by(shown.c.turn.desc())).first()
    if newest and (newest.actor, newest.body) == (log.actor, body):
        return
    with log.database.write() as tx:
        turn = (tx.scalar(select(func.max(shown.c.turn)).where(about)) or 0) + 1
        rows.put(tx, shown, [{"subject": subject, "actor": log.actor, "turn": turn, "body": body}])


def remember_all(log: Log, figures: Mapping[str, object]) -> None:
    """By subject."""
    with log.database.write() as tx:
        turn = (tx.scalar(select(func.max(shown.c.turn))) or 0) + 1
        row = {"actor": log.actor, "turn": turn}
        rows.put(
            tx,
            shown,
            [row | {"subject": key, "body": codec.encode(its)} for key, its in figures.items()],
        )


def last(tx: Connection, subject: str, actor: str, kind: type[T]) -> T | None:
    """What this person last saw; or, if they have not looked, what anybody last saw."""
    query = select(shown.c.body).where(shown.c.subject == subject)
    body = tx.scalar(query.order_by((shown.c.actor == actor).desc(), shown.c.turn.desc()).limit(1))
    return codec.decode(body, kind) if body else None


def forget(tx: Connection, *subjects: str) -> None:
    for part in rows.in_parts(subjects):
        tx.execute(delete(shown).where(shown.c.subject.in_(part)))
