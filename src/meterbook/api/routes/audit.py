"""The routes that explain and check the books."""

from litestar import get, post

from meterbook.api.calls import Call
from meterbook.api.paging import (
    PAGE,
    AfterNumber,
    Everything,
    From,
    Limit,
    Name,
    Number,
    OneCustomer,
    Page,
    Text,
    To,
    by_number,
    page,
)
from meterbook.audit.explain import Explanation
from meterbook.audit.reconcile import Reconciliation
from meterbook.audit.replay import Verification
from meterbook.books import Books
from meterbook.events.store.chain import Decision
from meterbook.ledger.revenue import MonthRevenue
from meterbook.monitoring.alerts.firing import Alert
from meterbook.monitoring.lateness.report import Lateness
from meterbook.monitoring.status import Status


@get("/invoices/{number:str}/explanation", needs="read", summary="Explain a document or a line")
async def explain(
    request: Call,
    number: Name,
    line: Number = None,
    by_field: Text = None,
    after: AfterNumber = 0,
    limit: Limit = PAGE,
) -> Explanation:
    """With `line`, its events too: `limit` of them, after the first `after`.

    With `by_field`, each line's amount is divided by that field of its events.
    """
    return await request.heavy(
        Books.explain, number, line, skip=after, limit=limit, by_field=by_field
    )


@get("/invoices/{number:str}/verification", needs="read", summary="Recompute a document")
async def verify(request: Call, number: Name) -> Verification:
    return await request.heavy(Books.verify, number, whole_log=False)


@get("/lateness", needs="read", summary="Report on lateness")
async def lateness(
    request: Call,
    customer: OneCustomer = None,
    start: From = None,
    end: To = None,
    source: Text = None,
) -> Lateness:
    return await request.heavy(Books.lateness, customer, start=start, end=end, source=source)


@get("/reconciliations", sync_to_thread=True, needs="read", summary="List reconciliations")
def list_reconciliations(
    request: Call, after: AfterNumber = 0, limit: Limit = PAGE
) -> Page[Reconciliation]:
    return by_number(
        request.books.reconciliations(), after, limit, lambda reconciliation: reconciliation.id
    )


@post("/reconciliations", status_code=200, needs="approve", summary="Reconcile")
async def reconcile(request: Call) -> Reconciliation:
    return await request.heavy(Books.reconcile)


@get("/revenue", needs="read", summary="Report revenue by month")
async def revenue(request: Call, as_of: Text = None) -> list[MonthRevenue]:
    return list(await request.heavy(Books.revenue, as_of))


@get("/status", needs="read", summary="Say what the close waits for")
async def status(request: Call) -> Status:
    return await request.heavy(Books.status)


@get("/alerts", sync_to_thread=True, needs="read", summary="List alerts")
def list_alerts(
    request: Call, all: Everything = False, after: AfterNumber = 0, limit: Limit = PAGE
) -> Page[Alert]:
    found = request.books.recorded_alerts(all=all)
    return by_number(found, after, limit, lambda alert: alert.id)


@get("/history", sync_to_thread=True, needs="read", summary="List decisions")
def history(request: Call, after: AfterNumber = 0, limit: Limit = PAGE) -> Page[Decision]:
    return page(
        request.books.history(after=after, limit=limit + 1), limit, lambda decision: decision.seq
    )


ROUTES = [
    *(explain, verify, lateness, list_reconciliations, reconcile),
    *(revenue, status, list_alerts, history),
]
