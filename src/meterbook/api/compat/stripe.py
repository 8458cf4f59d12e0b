"""Stripe's meter events, v1 and v2."""

from asyncio import to_thread
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any
from urllib.parse import parse_qsl
from uuid import uuid4

from litestar import Router, post

from meterbook.api.calls import Call
from meterbook.api.compat.translating import Taken, event, take, time_of, under
from meterbook.api.problems import ProblemDetails, answering
from meterbook.api.receiving import DELIVERS
from meterbook.core.errors import InvalidFile, Refused
from meterbook.events.event import MOST_FIELDS
from meterbook.ingest.deliveries import bodies
from meterbook.ingest.faults import BadRow
from meterbook.ingest.shapes import Record, as_object

Read = Callable[[bytes], Sequence[Record | BadRow]]


def _form(body: bytes) -> list[Record]:
    """The one object of a form, in which a[b] is nested."""
    try:
        pairs = parse_qsl(bodies.text_of(body), True, errors="strict", max_num_fields=MOST_FIELDS)
    except ValueError as error:
        raise InvalidFile(f"the body is not a form: {error}") from None
    fields: Record = {name: value for name, value in pairs if "[" not in name}
    nested: dict[str, Record] = {}
    for name, value in pairs:
        if "[" in name:
            outer, _, inner = name.removesuffix("]").partition("[")
            nested.setdefault(outer, {})[inner] = value
    return [fields | nested]


async def _take(request: Call, read: Read) -> Taken:
    shared_by_retries = request.headers.get("idempotency-key")

    def translated(theirs: Record, place: int) -> Record:
        made_up = f"{shared_by_retries}:{place}" if shared_by_retries else str(uuid4())
        identifier, name = theirs.get("identifier") or made_up, theirs.get("event_name")
        return event(identifier, None, name, theirs["timestamp"], theirs.get("payload"))

    return (await take(request, "stripe", read, translated, time_field="timestamp")).checked()


def _echo(request: Call, taken: Taken, kind: str, time: Callable[[datetime], object]) -> Record:
    (theirs,), (ours,) = taken.theirs, taken.ours
    return {
        **_object(request, kind),
        "created": time(request.service.books.present()),
        "event_name": ours["type"],
        "identifier": ours["id"],
        "payload": theirs["payload"],
        "timestamp": time(time_of(theirs["timestamp"])),
    }


def _object(request: Call, kind: str) -> Record:
    return {"object": kind, "livemode": not request.service.books.sandbox}


@post("/v1/billing/meter_events", status_code=200, opt=DELIVERS)
async def create_v1(request: Call) -> dict[str, Any]:
    taken = await _take(request, _form)
    return _echo(request, taken, "billing.meter_event", lambda at: int(at.timestamp()))


@post("/v2/billing/meter_events", status_code=200, opt=DELIVERS)
async def create_v2(request: Call) -> dict[str, Any]:
    taken = await _take(request, under(None, dict))
    return _echo(request, taken, "v2.billing.meter_event", lambda at: at)


@post("/v2/billing/meter_event_stream", status_code=200, opt={**DELIVERS, "takes_pass": "stream"})
async def stream(request: Call) -> dict[str, Any]:
    await _take(request, under("events", list))
    return {}


@post("/v2/billing/meter_event_session", status_code=200, sync_to_thread=True, needs="ingest")
def session(request: Call) -> dict[str, Any]:
    given = request.books.issue_pass(request.user, "stream")
    return {
        **_object(request, "v2.billing.meter_event_session"),
        "id": uuid4().hex,
        "authentication_token": given.secret,
        "created": request.books.present(),
        "expires_at": given.expires_at,
    }


async def _cancelled(request: Call, read: Read, kind: str) -> Record:
    (said,) = read(await request.body())
    if isinstance(said, BadRow) or said.get("type") != "cancel":
        raise Refused("the type of an adjustment must be cancel")
    name, identifier = said.get("event_name"), as_object(said.get("cancel")).get("identifier")
    source = request.user.source
    await to_thread(request.books.cancel_event, source, str(name or ""), str(identifier or ""))
    done = {"event_name": name, "type": "cancel", "cancel": {"identifier": identifier}}
    return {**_object(request, kind), **done, "status": "complete"}


@post("/v1/billing/meter_event_adjustments", status_code=200, needs="ingest")
async def adjust_v1(request: Call) -> dict[str, Any]:
    return await _cancelled(request, _form, "billing.meter_event_adjustment")


@post("/v2/billing/meter_event_adjustments", status_code=200, needs="ingest")
async def adjust_v2(request: Call) -> dict[str, Any]:
    done = await _cancelled(request, under(None, dict), "v2.billing.meter_event_adjustment")
    return {**done, "id": uuid4().hex, "created": request.books.present()}


def error_of(problem: ProblemDetails) -> Record:
    kind = "api_error" if problem.status >= 500 else "invalid_request_error"
    code = problem.title.lower().replace(" ", "_")
    return {"error": {"type": kind, "code": code, "message": problem.detail}}


errors = answering(error_of, Stripe_Should_Retry="true")


def router(path: str = "/stripe") -> Router:
    return Router(
        path,
        route_handlers=[create_v1, create_v2, stream, session, adjust_v1, adjust_v2],
        exception_handlers={Exception: errors},
    )
