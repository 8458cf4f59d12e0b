"""The routes about the ledger: its journal, and the locks on months."""

from litestar import get, post
from litestar.params import JSONBody

from meterbook.api.calls import Call
from meterbook.api.paging import PAGE, AfterNumber, From, Limit, Page, To, by_place
from meterbook.books import Books
from meterbook.ledger.operations import CodedPosting
from meterbook.ledger.tax_report import TaxRow
from meterbook.operations.ledger import LockRequest, MonthLock


@get("/ledger/journal", needs="read", summary="List journal entries")
async def journal(
    request: Call, start: From = None, end: To = None, after: AfterNumber = 0, limit: Limit = PAGE
) -> Page[CodedPosting]:
    """In the order that they were booked."""
    return by_place(
        await request.heavy(_booked, start, end, slice(after, after + limit + 1)), after, limit
    )


def _booked(books: Books, start: str | None, end: str | None, wanted: slice) -> list[CodedPosting]:
    return list(books.ledger.journal(start, end)[wanted])


@get("/ledger/tax", needs="read", summary="Report tax by rate and month")
async def tax_report(
    request: Call, start: From = None, end: To = None, after: AfterNumber = 0, limit: Limit = PAGE
) -> Page[TaxRow]:
    return by_place((await request.heavy(_taxed, start, end))[after:], after, limit)


def _taxed(books: Books, start: str | None, end: str | None) -> list[TaxRow]:
    return list(books.ledger.tax_report(start, end))


@get("/ledger/locks", sync_to_thread=True, needs="read", summary="List the locks on months")
def list_locks(request: Call, after: AfterNumber = 0, limit: Limit = PAGE) -> Page[MonthLock]:
    months = request.books.locked_months()[after:]
    return by_place([MonthLock(month) for month in months], after, limit)


@post("/ledger/locks", status_code=200, summary="Lock a month")
async def lock_month(request: Call, data: JSONBody[LockRequest]) -> MonthLock:
    """It fixes the revenue of that month and all before it, and cannot be undone."""
    return await request.heavy(data.run)


ROUTES = [journal, tax_report, list_locks, lock_month]
