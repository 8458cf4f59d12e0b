"""Metronome's ingestion."""

from litestar import Router, post

from meterbook.api.calls import Call
from meterbook.api.compat.translating import event, take, under
from meterbook.api.problems import answering
from meterbook.api.receiving import DELIVERS
from meterbook.ingest.shapes import Record

_FIELDS = ("transaction_id", "customer_id", "event_type", "timestamp", "properties")


def _translated(theirs: Record, _: int) -> Record:
    return event(*map(theirs.get, _FIELDS))


@post("/v1/ingest", status_code=200, opt=DELIVERS)
async def ingest(request: Call) -> dict[str, str]:
    (await take(request, "metronome", under(None, list), _translated)).checked()
    return {}


errors = answering(lambda problem: {"message": problem.detail})


def router() -> Router:
    return Router("/metronome", route_handlers=[ingest], exception_handlers={Exception: errors})
