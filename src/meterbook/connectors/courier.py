"""Sends the outbox's notices, signed as Standard Webhooks, at least once each."""

import random
from datetime import timedelta
from typing import Any

import httpx
from sqlalchemy import Row, delete, select, update
from standardwebhooks import Webhook

from meterbook.instants import Clock, parse_duration
from meterbook.storage.database import Database
from meterbook.storage.schema import endpoints, notices

# The wait after each failure: about three days in all.
WAITS = [parse_duration(one) for one in ("5s", "1m", "5m", "30m", "2h", "5h", "10h", "1d", "1d")]
_TIMEOUT_SECONDS = 15
_LEASE = timedelta(seconds=4 * _TIMEOUT_SECONDS)
_KEPT_FOR = timedelta(days=30)


class Courier:
    """`clock` is the machine's: a receiver refuses a signature that is not of the present."""

    def __init__(self, database: Database, clock: Clock) -> None:
        self._database, self._clock = database, clock

    def endpoints_owed(self) -> list[int]:
        with self._database.read() as tx:
            return list(tx.scalars(select(notices.c.endpoint).where(*self._due()).distinct()))

    def deliver_next(self, endpoint: int, http: httpx.Client) -> bool:
        """Try the endpoint's oldest due notice. False if there was none."""
        if (notice := self._claim(endpoint)) is None:
            return False
        error, now = self._post(notice, http), self._clock()
        outcome = {"state": "delivered", "attempts": notice.attempts + 1, "error": error}
        if error and notice.attempts < len(WAITS):
            wait = WAITS[notice.attempts] * random.randint(100, 120) // 100
            outcome |= {"state": "waiting", "due_at": now + wait}
        elif error:
            outcome["state"] = "failed"
        old = (notices.c.state == "delivered") & (notices.c.due_at < now - _KEPT_FOR)
        with self._database.write() as tx:
            same = (notices.c.id == notice.id) & (notices.c.message_id == notice.message_id)
            tx.execute(update(notices).where(same, notices.c.state == "waiting"), outcome)
            tx.execute(delete(notices).where(old))
        return True

    def _due(self) -> tuple[Any, ...]:
        return notices.c.state == "waiting", notices.c.due_at <= self._clock()

    def _claim(self, endpoint: int) -> Row[*tuple[Any, ...]] | None:
        query = (
            select(notices, endpoints.c.url, endpoints.c.secret)
            .join(endpoints, endpoints.c.id == notices.c.endpoint)
            .where(notices.c.endpoint == endpoint, *self._due())
        )
        with self._database.write() as tx:
            if notice := tx.execute(query.order_by(notices.c.id).limit(1)).first():
                leased = {"due_at": self._clock() + _LEASE}
                tx.execute(update(notices).where(notices.c.id == notice.id), leased)
        return notice

    def _post(self, notice: Any, http: httpx.Client) -> str | None:
        """What went wrong, in words that hold nothing of the address."""
        now = self._clock()
        headers = {
            "content-type": "application/json",
            "webhook-id": notice.message_id,
            "webhook-timestamp": f"{int(now.timestamp())}",
            "webhook-signature": Webhook(notice.secret).sign(notice.message_id, now, notice.body),
        }
        try:
            with http.stream(
                "POST", notice.url, content=notice.body, headers=headers, timeout=_TIMEOUT_SECONDS
            ) as response:
                return None if response.is_success else f"answered {response.status_code}"
        except httpx.HTTPError as error:
            return type(error).__name__
