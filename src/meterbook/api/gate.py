"""Lets a request in only with a key whose scope allows the route."""

import asyncio
import base64
from contextlib import suppress
from typing import Any

from litestar.connection import ASGIConnection
from litestar.exceptions import PermissionDeniedException, ValidationException
from litestar.handlers import BaseRouteHandler

from meterbook.access import keys
from meterbook.access.keys import Key
from meterbook.api.calls import Service
from meterbook.api.limits import in_time
from meterbook.core.errors import Unauthorized, Unavailable, did_you_mean, quoted

Connection = ASGIConnection[Any, Any, Any, Any]


async def require_key(connection: Connection, handler: BaseRouteHandler) -> None:
    """A route that names no scope `needs` an admin key."""
    service: Service = connection.app.state.service
    secret, needs = secret_of(connection), handler.opt.get("needs", "admin")
    key: Key | None = None
    if handler.opt.get("rechecks_key"):
        key = service.senders.get(keys.hashed(secret))
    if not (key and key.may(needs)):
        async with in_time():
            key = await asyncio.to_thread(service.books.keys.identify, secret)
        if key and key.may("ingest"):
            service.senders[keys.hashed(secret)] = key
    if not key and (purpose := handler.opt.get("takes_pass")):
        key = await asyncio.to_thread(service.books.pass_holder, secret, purpose)
    if not key:
        raise Unauthorized("this key is unknown, or has been revoked")
    connection.scope["user"] = key
    if not key.may(needs):
        scope = needs.removesuffix("_accounts")
        raise PermissionDeniedException(f"this needs the scope {scope}; the key has {key.scope}")


async def require_scraping_key(connection: Connection, handler: BaseRouteHandler) -> None:
    """The metrics must report an outage of the database, which is where keys are checked.

    During one, a key that passed its last check is let in, but does not become the `user`.
    """
    service: Service = connection.app.state.service
    hashed = keys.hashed(secret_of(connection))
    try:
        await require_key(connection, handler)
    except Unavailable:
        if hashed not in service.scrapers:
            raise
    except Unauthorized:
        service.scrapers.discard(hashed)
        raise
    else:
        service.scrapers.add(hashed)


def secret_of(connection: Connection) -> str:
    scheme, _, given = connection.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and given.strip():
        return given.strip()
    if scheme.lower() == "basic":  # the key is the user's name, as with Stripe
        with suppress(ValueError):
            return base64.b64decode(given).decode().partition(":")[0]
    raise Unauthorized("send a key, as in Authorization: Bearer KEY")


async def refuse_unknown_parameters(connection: Connection, handler: BaseRouteHandler) -> None:
    """A filter that is misspelled, blank or given twice must not quietly widen the answer."""
    if not connection.scope["query_string"]:
        return
    known = [
        getattr(field_definition.kwarg_definition, "name", None) or name
        for name, field_definition in handler.parsed_fn_signature.parameters.items()
        if name not in ("request", "data", *connection.path_params)
    ]
    for name in connection.query_params:
        if name not in known:
            hint = did_you_mean(name, known)
            raise ValidationException(f"there is no parameter {quoted(name)}{hint}")
        if len(given := connection.query_params.getall(name)) > 1 or not given[0].strip():
            raise ValidationException(f"the parameter {name} must have one value")
