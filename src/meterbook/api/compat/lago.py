"""Lago's ingestion. Its events name a subscription, which stands here for the customer."""

from typing import Any

from litestar import Router, post

from meterbook.api.calls import Call
from meterbook.api.compat.translating import event, take, time_of, under
from meterbook.api.problems import ProblemDetails, answering
from meterbook.api.receiving import DELIVERS
from meterbook.core.errors import Refused
from meterbook.ingest.shapes import Record, as_object

_IDS = ("transaction_id", "external_subscription_id", "code")
_AMOUNT = "precise_total_amount_cents"


def _translated(theirs: Record, _: int) -> Record:
    data = as_object(theirs.get("properties"))
    amount = {} if theirs.get(_AMOUNT) is None else {_AMOUNT: theirs[_AMOUNT]}
    transaction, subscription, code = map(theirs.get, _IDS)
    return event(transaction, subscription, code, theirs["timestamp"], data | amount)


async def _echoes(request: Call, key: str, kind: type) -> list[Record]:
    taken = await take(request, "lago", under(key, kind), _translated, time_field="timestamp")
    if taken.rejected:
        raise Refused(taken.complaint)
    now = request.service.books.present()
    return [
        {name: str(event[name]) for name in _IDS}
        | {"timestamp": time_of(event["timestamp"]), "created_at": now, "properties": ours["data"]}
        for event, ours in zip(taken.theirs, taken.ours, strict=True)
    ]


@post("/api/v1/events", status_code=200, opt=DELIVERS)
async def create(request: Call) -> dict[str, Any]:
    return {"event": (await _echoes(request, "event", dict))[0]}


@post("/api/v1/events/batch", status_code=200, opt=DELIVERS)
async def create_batch(request: Call) -> dict[str, Any]:
    return {"events": await _echoes(request, "events", list)}


def _error(problem: ProblemDetails) -> object:
    details = {"base": [problem.detail]}
    return {"status": problem.status, "error": problem.title, "error_details": details}


errors = answering(_error)


def router() -> Router:
    return Router(
        "/lago", route_handlers=[create, create_batch], exception_handlers={Exception: errors}
    )
