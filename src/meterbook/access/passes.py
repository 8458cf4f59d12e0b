"""Passes: short-lived secrets that stand in for a key, for one purpose, and die with it."""

import secrets
from datetime import datetime, timedelta
from typing import Literal

from msgspec import Struct
from sqlalchemy import delete, select

from meterbook.access import keys
from meterbook.access.keys import Key
from meterbook.core.addresses import private_url
from meterbook.core.errors import NotFound, quoted
from meterbook.events.store.chain import Log
from meterbook.storage import rows
from meterbook.storage.schema import api_keys, passes

Purpose = Literal["stream", "link", "session"]

_LIFE: dict[Purpose, timedelta] = {
    "stream": timedelta(minutes=15),
    "link": timedelta(minutes=15),
    "session": timedelta(hours=12),
}


class Pass(Struct, frozen=True):
    secret: str
    expires_at: datetime


def issue(log: Log, key: Key, purpose: Purpose) -> Pass:
    new = Pass(f"mb_{purpose}_{secrets.token_hex(32)}", log.now() + _LIFE[purpose])
    row = {"key_id": key.id, "purpose": purpose, "expires_at": new.expires_at}
    with log.database.write() as tx:
        tx.execute(delete(passes).where(passes.c.expires_at <= log.now()))
        rows.add(tx, passes, [{**row, "hash": keys.hashed(new.secret)}])
    return new


def holder(log: Log, secret: str, purpose: Purpose) -> Key | None:
    current = select(passes.c.key_id).where(
        passes.c.hash == keys.hashed(secret),
        passes.c.purpose == purpose,
        passes.c.expires_at > log.now(),
    )
    with log.database.read() as tx:
        return keys.valid(tx, api_keys.c.id.in_(current))


def end(log: Log, secret: str) -> bool:
    """False if it had already been ended."""
    with log.database.write() as tx:
        return bool(tx.execute(delete(passes).where(passes.c.hash == keys.hashed(secret))).rowcount)


def sign_in_link(log: Log, name: str, base_url: str) -> str:
    """An address that signs in to the console once, as a key."""
    base = private_url(base_url)
    with log.database.read() as tx:
        key = keys.valid(tx, api_keys.c.name == name)
    if not (key and key.may("read")):
        raise NotFound(f"there is no valid key {quoted(name)} that may read")
    return f"{str(base).rstrip('/')}/console/sign-in?link={issue(log, key, 'link').secret}"
