"""The page about events: where one was billed, and those that were not."""

from typing import Any

from litestar import Response, get, post
from msgspec.structs import replace

from meterbook.api.calls import Call
from meterbook.api.paging import AfterNumber, Text
from meterbook.books import Books
from meterbook.console.forms import once, submitted
from meterbook.console.pages import under
from meterbook.console.sessions import HOME, page
from meterbook.console.tables import ROWS
from meterbook.monitoring import figures
from meterbook.operations.events import Dismissal

_LISTS = ("unbilled", "rejected", "conflicts")


def _lists(books: Books, only: str | None, after: int) -> dict[str, Any]:
    """A few of each list, or a page of one."""
    size = ROWS if only else 10
    if unbilled := books.figure(figures.UNBILLED):
        unbilled = replace(unbilled, value=unbilled.value[after : after + size + 1])
    return {
        "size": size,
        "unbilled": unbilled,
        "rejected": books.events.rejected(skip=after, limit=size + 1),
        "conflicts": books.events.conflicts(skip=after, limit=size + 1),
    }


@get("/events")
async def events(
    request: Call, id: Text = None, only: Text = None, after: AfterNumber = 0
) -> Response[str]:
    if id and id.strip():
        return page(request, "event.html", id=id, traces=await request.heavy(Books.trace, id))
    only = only if only in _LISTS else None
    found = await request.heavy(_lists, only, after)
    return page(request, "events.html", only=only, after=after, **found)


@post("/events/dismiss")
async def dismiss(request: Call) -> Response[str]:
    return await once(request, _dismissed, await submitted(request, Dismissal))


def _dismissed(books: Books, form: Dismissal) -> str:
    form.run(books)
    return under(HOME, "events")


ROUTES = [events, dismiss]
