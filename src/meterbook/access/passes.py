"""Passes: short-lived secrets that stand in for a key, for one purpose, and die with it."""

import secrets
from datetime import datetime, timedelta
from typing import Literal

from msgspec import Struct
from sqlalchemy import delete, select

from meterbook.access import keys
from meterbook.access.keys import Key
from meterbook.log.chain import Log
from meterbook.storage import rows
from meterbook.storage.schema import api_keys, passes

Purpose = Literal["stream"]

_LIFE: dict[Purpose, timedelta] = {"stream": timedelta(minutes=15)}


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
