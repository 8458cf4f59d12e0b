"""API keys. Only a key's hash is stored."""

import secrets
from collections.abc import Sequence
from datetime import datetime
from hashlib import sha256
from typing import Any, Literal, get_args

from msgspec import Struct
from msgspec.structs import asdict, replace
from sqlalchemy import Connection, select, update

from meterbook.core import names
from meterbook.core.errors import NotFound, Refused, did_you_mean, quoted
from meterbook.events import sources
from meterbook.events.store.chain import Log
from meterbook.storage import rows
from meterbook.storage.prepared import Prepared
from meterbook.storage.schema import api_keys

KeyScope = Literal["ingest", "gateway", "read", "subscribe", "approve", "admin"]
# What a route needs: a scope, or only the right to read customers and subscriptions.
Right = KeyScope | Literal["read_accounts"]

_INCLUDES: dict[KeyScope, tuple[Right, ...]] = {
    "ingest": ("ingest",),
    "gateway": ("ingest", "gateway"),
    "read": ("read", "read_accounts"),
    "subscribe": ("subscribe", "read_accounts"),
    "approve": ("read", "read_accounts", "approve"),
    "admin": (*get_args(KeyScope), "read_accounts"),
}


class Key(Struct, frozen=True):
    id: int
    name: str
    scope: KeyScope
    source: str | None
    created_at: datetime
    revoked_at: datetime | None = None

    def may(self, right: Right) -> bool:
        return right in _INCLUDES[self.scope]


class NewKey(Struct, frozen=True):
    key: str  # the secret, which is shown only this once
    name: str
    scope: KeyScope
    source: str | None


def hashed(secret: str) -> str:
    # A secret is 256 random bits, so a slow hash would add nothing.
    return sha256(secret.encode(errors="replace")).hexdigest()


def listed(tx: Connection, *conditions: Any) -> list[Key]:
    columns = [api_keys.c[name] for name in Key.__struct_fields__]
    return [Key(*row) for row in tx.execute(select(*columns).where(*conditions).order_by("id"))]


def valid(tx: Connection, *conditions: Any) -> Key | None:
    return next(iter(listed(tx, api_keys.c.revoked_at.is_(None), *conditions)), None)


def revoked(tx: Connection) -> set[int]:
    return {key for (key,) in _REVOKED.rows(tx)}


_REVOKED = Prepared(select(api_keys.c.id).where(api_keys.c.revoked_at.is_not(None)))


class Keys:
    def __init__(self, log: Log) -> None:
        self._log = log

    def list(self) -> Sequence[Key]:
        with self._log.database.read() as tx:
            return listed(tx)

    def identify(self, secret: str) -> Key | None:
        with self._log.database.read() as tx:
            return valid(tx, api_keys.c.hash == hashed(secret))

    def create(self, name: str, scope: KeyScope, source: str | None = None) -> NewKey:
        """An ingest or a gateway key with no source given is a source of its own name."""
        name = names.required(name, "key name")
        if scope not in _INCLUDES:
            raise Refused(f"{quoted(scope)} is not a scope; they are {', '.join(_INCLUDES)}")
        if source is not None:
            source = names.required(source, "source name")
            if "ingest" not in _INCLUDES[scope]:
                raise Refused(f"a key with the scope {scope} sends no events, so has no source")
        elif scope in ("ingest", "gateway"):
            source = name
        secret = f"mb_{scope}_{secrets.token_hex(32)}"
        with self._log.database.write() as tx:
            if listed(tx, api_keys.c.name == name):
                raise Refused(f"the name {quoted(name)} is taken; the history knows a key by it")
            if source:
                sources.refuse_near_miss(tx, source)
            key = Key(rows.next_id(tx, api_keys), name, scope, source, self._log.now())
            awaited = bool(source) and scope != "gateway"  # which may be only for checks
            rows.add(tx, api_keys, [{**asdict(key), "hash": hashed(secret), "awaited": awaited}])
            summary = f"created the {scope} key {name}"
            self._log.decide(tx, "key.create", summary, key=name, scope=scope, source=source)
        return NewKey(secret, name, scope, source)

    def revoke(self, name: str, reason: str | None = None) -> Key:
        why = reason and names.reason(reason)
        with self._log.database.write() as tx:
            known = {key.name: key for key in listed(tx)}
            if name not in known:
                raise NotFound(f"there is no key {quoted(name)}{did_you_mean(name, known)}")
            if not (key := known[name]).revoked_at:
                key = replace(key, revoked_at=self._log.now())
                revoked = {"revoked_at": key.revoked_at}
                tx.execute(update(api_keys).where(api_keys.c.id == key.id), revoked)
                self._log.decide(tx, "key.revoke", f"revoked the key {name}", why, key=name)
        return key
