"""The pages about the whole books: the overview, lateness, reconciliation and revenue."""

from asyncio import to_thread
from typing import Any

from litestar import Response, get, post
from msgspec.structs import replace

from meterbook.api.calls import Call
from meterbook.api.paging import AfterNumber, Number
from meterbook.books import Books
from meterbook.console.forms import field, once
from meterbook.console.pages import go_to, under
from meterbook.console.sessions import HOME, page
from meterbook.console.tables import ROWS
from meterbook.core.errors import NotFound
from meterbook.monitoring import figures
from meterbook.monitoring.lateness.strategies import STRATEGIES

_PAGE_OF = {
    "lateness": "lateness",
    "policies": "lateness",
    "revenue": "revenue",
    "unbilled": "events",
}


def _overview(books: Books) -> dict[str, Any]:
    unbilled = books.figure(figures.UNBILLED)
    return {
        "reviews": books.reviews.list(),
        "alerts": books.recorded_alerts(),
        "backfills": [
            backfill for backfill in books.backfills.list() if backfill.state == "staged"
        ],
        "set_aside": books.set_aside_counts(),
        "unfinished": books.unfinished_imports(),
        "positions": books.sources.list(),
        "outlook": books.figure(figures.OUTLOOK),
        "spend": books.figure(figures.SPEND),
        "uncovered": sum(
            entry.events
            for entry in (unbilled.value if unbilled else ())
            if entry.reason in ("no_subscription", "unmetered")
        ),
    }


@get("/")
async def overview(request: Call, issued: Number = None) -> Response[str]:
    return page(request, "overview.html", issued=issued, **await request.heavy(_overview))


def _close(books: Books) -> str:
    issued = len(books.close().issued)
    for report in (figures.OUTLOOK, figures.SPEND):
        books.hasten(report.name)
    return f"{HOME}?issued={issued}"


@post("/close")
async def close(request: Call) -> Response[str]:
    return await once(request, _close)


@post("/figures", needs="read")
async def work_out_again(request: Call) -> Response[str]:
    if (name := await field(request, "name")) not in figures.NAMES:
        raise NotFound("there is no such report")
    await to_thread(request.books.hasten, name)
    return go_to(under(HOME, *[_PAGE_OF[name]] if name in _PAGE_OF else []))


def _lateness(books: Books) -> dict[str, Any]:
    report, latest = books.figure(figures.LATENESS), []
    if report:
        latest = sorted(report.value.by_customer, key=lambda spread: spread.p99_seconds or 0)[::-1][
            :15
        ]
        report = replace(report, value=replace(report.value, by_customer=latest))
    return {"report": report, "policies": books.figure(figures.POLICIES)}


@get("/lateness")
async def lateness(request: Call) -> Response[str]:
    return page(request, "lateness.html", strategies=STRATEGIES, **await request.heavy(_lateness))


def _revenue(books: Books) -> object:
    return books.figure(figures.REVENUE)


@get("/revenue")
async def revenue(request: Call) -> Response[str]:
    return page(request, "revenue.html", report=await request.heavy(_revenue))


@get("/reconciliations", sync_to_thread=True)
def reconciliations(request: Call, run: Number = None, after: AfterNumber = 0) -> Response[str]:
    runs = list(reversed(request.books.reconciliations()))
    shown = next(
        (reconciliation for reconciliation in runs if run in (None, reconciliation.id)), None
    )
    if run and not shown:
        raise NotFound(f"there is no reconciliation {run}")
    return page(request, "reconciliations.html", runs=runs[:ROWS], run=shown, after=after)


@post("/reconciliations")
async def reconcile(request: Call) -> Response[str]:
    return await once(request, _reconciled)


def _reconciled(books: Books) -> str:
    return under(HOME, "reconciliations", run=books.reconcile().id)


ROUTES = [overview, close, work_out_again, lateness, revenue, reconciliations, reconcile]
