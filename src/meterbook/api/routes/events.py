"""The routes about stored events, and their sources."""

from collections.abc import Sequence
from typing import Any

from litestar import get, post
from litestar.params import JSONBody
from msgspec.structs import replace

from meterbook.api.calls import Call, IdempotencyHeader
from meterbook.api.paging import (
    PAGE,
    AfterNumber,
    Everything,
    From,
    Id,
    Limit,
    Name,
    OneCustomer,
    Page,
    Text,
    To,
    by_place,
    page,
)
from meterbook.books import Books
from meterbook.events.corrections import StoredEvent, Voiding
from meterbook.events.imports import Import
from meterbook.events.producers import Producer
from meterbook.events.set_aside import KeptConflict, KeptReject
from meterbook.events.watermark import Positions
from meterbook.ingest.deliveries.bodies import json_of, text_of
from meterbook.ingest.importing import Ingested
from meterbook.operations.events import Correction, ImportVoid, Retirement, Void


@get("/events", needs="read", summary="List stored events")
async def list_events(
    request: Call,
    customer: OneCustomer = None,
    type: Text = None,
    id: Text = None,
    start: From = None,
    end: To = None,
    after: AfterNumber = 0,
    limit: Limit = PAGE,
) -> Page[StoredEvent]:
    """In the order that they arrived, voided and replaced ones too."""
    which = {"customer": customer, "type": type, "id": id, "start": start, "end": end}
    found = await request.heavy(_listed, **which, after=after, limit=limit + 1)
    return page(found, limit, lambda event: event.seq)


def _listed(books: Books, /, **which: Any) -> Sequence[StoredEvent]:
    return books.events.list(**which)


@get("/events/rejected", sync_to_thread=True, needs="read", summary="List rejected events")
def list_rejected(
    request: Call, all: Everything = False, after: AfterNumber = 0, limit: Limit = PAGE
) -> Page[KeptReject]:
    found = request.books.events.rejected(all=all, skip=after, limit=limit + 1)
    return by_place(found, after, limit)


@get("/events/conflicts", sync_to_thread=True, needs="read", summary="List conflicts")
def list_conflicts(
    request: Call, all: Everything = False, after: AfterNumber = 0, limit: Limit = PAGE
) -> Page[KeptConflict]:
    found = request.books.events.conflicts(all=all, skip=after, limit=limit + 1)
    return by_place(found, after, limit)


@post("/events/corrections", status_code=200, summary="Correct events")
async def correct_events(
    request: Call, data: JSONBody[Correction], key: IdempotencyHeader = None
) -> Ingested:
    """An event that is not yet stored is added."""
    # Litestar has read fractions as floats, so the events are read again, with every digit.
    body = await request.body()
    exact = replace(data, events=json_of(text_of(body))["events"])
    return await request.heavy(exact.run, request.idempotency_key(key, body))


@post("/events/void", status_code=204, sync_to_thread=True, summary="Void an event")
def void_event(request: Call, data: JSONBody[Void]) -> None:
    data.run(request.books)


@get("/imports", sync_to_thread=True, needs="read", summary="List imports")
def list_imports(request: Call, after: AfterNumber = 0, limit: Limit = PAGE) -> Page[Import]:
    found = request.books.events.imports(after=after, limit=limit + 1)
    return page(found, limit, lambda record: record.id)


@post("/imports/{number:int}/void", status_code=200, sync_to_thread=True, summary="Void an import")
def void_import(request: Call, number: Id, data: JSONBody[ImportVoid]) -> Voiding:
    return data.run(request.books, number)


@get("/sources", sync_to_thread=True, needs="read", summary="Show sources and the watermark")
def list_sources(request: Call) -> Positions:
    return request.books.sources.list()


@get("/producers", sync_to_thread=True, needs="read", summary="List running producers")
def list_producers(
    request: Call, source: Text = None, after: AfterNumber = 0, limit: Limit = PAGE
) -> Page[Producer]:
    return by_place(request.books.sources.producers(source)[after:], after, limit)


@post(
    "/sources/{name:str}/retire",
    status_code=200,
    sync_to_thread=True,
    summary="Retire a source or a producer",
)
def retire_source(request: Call, name: Name, data: JSONBody[Retirement]) -> Positions:
    return data.run(request.books, name)


ROUTES = [
    *(list_events, list_rejected, list_conflicts, correct_events, void_event),
    *(list_imports, void_import, list_sources, list_producers, retire_source),
]
