"""Makes an edit once, however often and however late its request is sent again."""

from datetime import datetime

from msgspec import Struct
from sqlalchemy import Connection, select

from meterbook.core.errors import Refused
from meterbook.storage import rows
from meterbook.storage.schema import requests


class Once(Struct, frozen=True):
    key: str  # the sender's idempotency key
    asked: str  # a checksum of what the request said


def earlier_answer(tx: Connection, actor: str, once: Once) -> str | None:
    query = select(requests).where(requests.c.actor == actor, requests.c.key == once.key)
    if (row := tx.execute(query).first()) and row.asked != once.asked:
        raise Refused("this idempotency key was already used for a different request")
    return row.answer if row else None


def remember(tx: Connection, actor: str, once: Once, answer: str, now: datetime) -> None:
    row = {"actor": actor, "key": once.key, "asked": once.asked, "answer": answer, "at": now}
    rows.add(tx, requests, [row])
