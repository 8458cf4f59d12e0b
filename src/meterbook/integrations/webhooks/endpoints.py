"""The endpoints that are told what happens in the books, and the notices that each is owed."""

import base64
import secrets
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Literal, get_args

from msgspec import Struct
from sqlalchemy import Connection, delete, select, update

from meterbook.core import codec
from meterbook.core.addresses import private_url
from meterbook.core.errors import NotFound, Refused, did_you_mean, quoted
from meterbook.core.instants import EPOCH, FOREVER, Clock, system_clock
from meterbook.events import outbox
from meterbook.events.outbox import Topic
from meterbook.events.store.chain import Log
from meterbook.storage import rows
from meterbook.storage.schema import endpoints, notices

State = Literal["waiting", "delivered", "failed"]

_OVERLAP = timedelta(hours=24)


class Endpoint(Struct, frozen=True):
    id: int
    url: str
    topics: Sequence[str]  # none means all
    waiting: int
    failed: int
    disabled: bool  # it answered 410; its notices wait for `retry`
    paused_until: datetime | None = None  # the end of the last pause that it asked for


class NewEndpoint(Struct, frozen=True):
    id: int
    url: str
    secret: str


class Notice(Struct, frozen=True):
    message_id: str
    endpoint: int
    topic: Topic
    at: datetime
    state: State
    attempts: int
    error: str | None


def listed(tx: Connection) -> list[Endpoint]:
    counts = outbox.undelivered(tx)
    return [
        Endpoint(
            id=row.id,
            url=row.url,
            topics=row.topics.split(),
            waiting=counts.get((row.id, "waiting"), 0),
            failed=counts.get((row.id, "failed"), 0),
            disabled=row.paused_until == FOREVER,
            paused_until=None if row.paused_until == FOREVER else row.paused_until,
        )
        for row in tx.execute(select(endpoints).where(endpoints.c.active).order_by("id"))
    ]


def old_secrets(stored: str | None, now: datetime) -> dict[str, datetime]:
    """Those that have been replaced and still sign, each with the time at which it stops."""
    ends = codec.decode(stored or "{}", dict[str, datetime])
    return {secret: end for secret, end in ends.items() if now < end}


class Webhooks:
    def __init__(self, log: Log) -> None:
        self._log = log

    def list(self) -> Sequence[Endpoint]:
        with self._log.database.read() as tx:
            return listed(tx)

    def add(self, url: str, topics: Sequence[str] = ()) -> NewEndpoint:
        """The endpoint is told of what happens from now on."""
        host = private_url(url).host
        for topic in topics:
            if topic not in (known := get_args(Topic)):
                hint = did_you_mean(topic, known) or f"; they are {', '.join(known)}"
                raise Refused(f"{quoted(topic)} is not a topic{hint}")
        secret = _new_secret()
        with self._log.database.write() as tx:
            new = NewEndpoint(rows.next_id(tx, endpoints), url, secret)
            row = {"id": new.id, "url": url, "secret": secret, "topics": " ".join(topics)}
            rows.add(tx, endpoints, [{**row, "active": True}])
            # The host alone: the rest of an address often holds a token.
            self._log.decide(tx, "webhook.add", f"added webhook {new.id}, at {host}")
        return new

    def rotate(
        self, endpoint: int, *, now: bool = False, clock: Clock = system_clock
    ) -> NewEndpoint:
        """Give it a new secret. The old one signs too for a day, unless it must end `now`.

        `clock` is the machine's, by which notices are sent.
        """
        with self._log.database.write() as tx:
            _check_known(tx, endpoint)
            old = tx.execute(select(endpoints).where(endpoints.c.id == endpoint)).one()
            at, secret = clock(), _new_secret()
            kept = {} if now else old_secrets(old.old_secrets, at) | {old.secret: at + _OVERLAP}
            changed = {"secret": secret, "old_secrets": codec.encode(kept)}
            tx.execute(update(endpoints).where(endpoints.c.id == endpoint), changed)
            self._log.decide(tx, "webhook.rotate", f"gave webhook {endpoint} a new secret")
        return NewEndpoint(endpoint, old.url, secret)

    def remove(self, endpoint: int) -> None:
        with self._log.database.write() as tx:
            _check_known(tx, endpoint)
            gone = {"active": False, "url": "", "secret": "", "old_secrets": None}
            tx.execute(update(endpoints).where(endpoints.c.id == endpoint), gone)
            tx.execute(delete(notices).where(notices.c.endpoint == endpoint))
            self._log.decide(tx, "webhook.remove", f"removed webhook {endpoint}")

    def notices(self, endpoint: int, limit: int | None = None) -> Sequence[Notice]:
        """The newest first."""
        query = select(*(notices.c[name] for name in Notice.__struct_fields__))
        query = query.where(notices.c.endpoint == endpoint).order_by(notices.c.id.desc())
        with self._log.database.read() as tx:
            _check_known(tx, endpoint)
            return [Notice(*row) for row in tx.execute(query.limit(limit))]

    def retry(self, endpoint: int) -> int:
        """Make all that has not been delivered due now, and end any pause."""
        owed = (notices.c.endpoint == endpoint) & (notices.c.state != "delivered")
        with self._log.database.write() as tx:
            _check_known(tx, endpoint)
            tx.execute(update(endpoints).where(endpoints.c.id == endpoint), {"paused_until": None})
            afresh = {"state": "waiting", "attempts": 0, "due_at": EPOCH}
            return tx.execute(update(notices).where(owed), afresh).rowcount


def _new_secret() -> str:
    return f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"


def _check_known(tx: Connection, endpoint: int) -> None:
    if endpoint not in tx.scalars(select(endpoints.c.id).where(endpoints.c.active)).all():
        raise NotFound(f"there is no webhook {endpoint}; `meterbook webhooks list` shows them")
