"""Orb's ingestion."""

import re
from typing import Any

from litestar import Response, Router, post

from meterbook.api.calls import Call
from meterbook.api.compat.translating import event, take, under
from meterbook.api.paging import Text
from meterbook.api.receiving import DELIVERS
from meterbook.ingest.shapes import Record

_HAS_NO_OFFSET = re.compile(r"\d{4}-\d\d-\d\d[T ][\d:.]+").fullmatch


def _translated(theirs: Record, _: int) -> Record:
    at = theirs.get("timestamp")
    return event(
        theirs.get("idempotency_key"),
        theirs.get("external_customer_id") or theirs.get("customer_id"),
        theirs.get("event_name"),
        f"{at}Z" if isinstance(at, str) and _HAS_NO_OFFSET(at) else at,
        theirs.get("properties"),
    )


@post("/v1/ingest", status_code=200, opt=DELIVERS)
async def ingest(request: Call, backfill_id: Text = None) -> Response[dict[str, Any]]:
    taken = await take(request, "orb", under("events", list), _translated, backfill=backfill_id)
    failed = [
        {
            "idempotency_key": one["id"] if isinstance(one := taken.ours[place], dict) else None,
            "validation_errors": [reason],
        }
        for place, reason in taken.rejected.items()
    ]
    more = {"status": 400, "title": "Bad Request", "detail": taken.complaint} if failed else {}
    return Response({"validation_failed": failed, **more}, status_code=400 if failed else 200)


def router() -> Router:
    return Router("/orb", route_handlers=[ingest])
