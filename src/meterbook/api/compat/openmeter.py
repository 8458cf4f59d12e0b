"""OpenMeter's ingestion, which is CloudEvents whose time may be absent."""

from functools import partial

from litestar import Router, post

from meterbook.api import cloud_events
from meterbook.api.calls import Call
from meterbook.api.compat.translating import take
from meterbook.api.receiving import DELIVERS
from meterbook.ingest.shapes import Record


def _translated(theirs: Record, _: int) -> Record:
    return {"specversion": "1.0", **theirs}


@post("/api/v1/events", status_code=204, opt=DELIVERS)
async def ingest(request: Call) -> None:
    read = partial(cloud_events.records_of, request.headers)
    (await take(request, "openmeter", read, _translated, time_field="time")).checked()


def router() -> Router:
    return Router("/openmeter", route_handlers=[ingest])
