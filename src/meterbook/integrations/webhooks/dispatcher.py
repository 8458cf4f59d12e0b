"""Sends the outbox's notices, signed as Standard Webhooks, at least once each."""

import random
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Any

import httpx
from sqlalchemy import Row, delete, select, update
from standardwebhooks import Webhook

from meterbook.core.instants import FOREVER, Clock, parse_duration
from meterbook.integrations.webhooks.endpoints import old_secrets
from meterbook.storage.database import Database
from meterbook.storage.schema import endpoints, notices

# The wait after each failure: about three days in all.
WAITS = [parse_duration(text) for text in ("5s", "1m", "5m", "30m", "2h", "5h", "10h", "1d", "1d")]
_TIMEOUT_SECONDS = 15
_LEASE = timedelta(seconds=4 * _TIMEOUT_SECONDS)
_LONGEST_PAUSE = timedelta(days=1)
_KEPT_FOR = timedelta(days=30)


class WebhookDispatcher:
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
        (error, paused_until), now = self._post(notice, http), self._clock()
        outcome = {"state": "delivered", "attempts": notice.attempts + 1, "error": error}
        if paused_until == FOREVER:
            outcome |= {"state": "waiting", "due_at": now}
        elif error and notice.attempts < len(WAITS):
            wait = WAITS[notice.attempts] * random.randint(100, 120) // 100
            outcome |= {"state": "waiting", "due_at": now + wait}
        elif error:
            outcome["state"] = "failed"
        old = (notices.c.state == "delivered") & (notices.c.due_at < now - _KEPT_FOR)
        with self._database.write() as tx:
            same = (notices.c.id == notice.id) & (notices.c.message_id == notice.message_id)
            tx.execute(update(notices).where(same, notices.c.state == "waiting"), outcome)
            tx.execute(delete(notices).where(old))
            if paused_until or not error:
                pause = {"paused_until": paused_until}
                tx.execute(update(endpoints).where(endpoints.c.id == endpoint), pause)
        return True

    def _due(self) -> tuple[Any, ...]:
        now = self._clock()
        paused = select(endpoints.c.id).where(endpoints.c.paused_until > now).correlate(None)
        return (
            notices.c.state == "waiting",
            notices.c.due_at <= now,
            notices.c.endpoint.not_in(paused),
        )

    def _claim(self, endpoint: int) -> Row[*tuple[Any, ...]] | None:
        query = (
            select(notices, *endpoints.c["url", "secret", "old_secrets"])
            .join(endpoints, endpoints.c.id == notices.c.endpoint)
            .where(notices.c.endpoint == endpoint, *self._due())
        )
        with self._database.write() as tx:
            if notice := tx.execute(query.order_by(notices.c.id).limit(1)).first():
                leased = {"due_at": self._clock() + _LEASE}
                tx.execute(update(notices).where(notices.c.id == notice.id), leased)
        return notice

    def _post(self, notice: Any, http: httpx.Client) -> tuple[str | None, datetime | None]:
        """What went wrong, in words that hold nothing of the address; and any pause asked for."""
        now = self._clock()
        secrets = [notice.secret, *old_secrets(notice.old_secrets, now)]
        signatures = (
            Webhook(secret).sign(notice.message_id, now, notice.body) for secret in secrets
        )
        headers = {
            "content-type": "application/json",
            "webhook-id": notice.message_id,
            "webhook-timestamp": f"{int(now.timestamp())}",
            "webhook-signature": " ".join(signatures),
        }
        try:
            with http.stream(
                "POST", notice.url, content=notice.body, headers=headers, timeout=_TIMEOUT_SECONDS
            ) as response:
                if response.is_success:
                    return None, None
                return f"answered {response.status_code}", _pause(response, self._clock())
        except httpx.HTTPError as error:
            return type(error).__name__, None


def _pause(response: httpx.Response, now: datetime) -> datetime | None:
    """Until when the endpoint wants to hear nothing."""
    if response.status_code == httpx.codes.GONE:
        return FOREVER
    asked = response.headers.get("retry-after", "").strip()
    try:
        if asked.isdecimal():
            wait = timedelta(seconds=min(int(asked), _LONGEST_PAUSE // timedelta(seconds=1)))
        else:
            date = parsedate_to_datetime(asked)
            wait = date.replace(tzinfo=date.tzinfo or UTC) - now
    except (ValueError, OverflowError):
        return None
    return now + min(wait, _LONGEST_PAUSE)
