"""The pages about documents."""

import sys
from asyncio import to_thread
from collections.abc import Awaitable
from typing import Any
from zoneinfo import ZoneInfo

from litestar import Response, get

from meterbook.api.calls import Call
from meterbook.api.downloads import PDF, ZIP, download, evidence_of, pdf_of
from meterbook.api.paging import AfterNumber, Flag, Id, Name, Number, Text
from meterbook.audit.history import About
from meterbook.books import Books
from meterbook.console.payment_states import state_of, states_of
from meterbook.console.refusals import RefusedForm
from meterbook.console.sessions import page
from meterbook.console.tables import ROWS, rows_for
from meterbook.core.errors import Refused
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.documents.invoices import Search
from meterbook.invoicing.documents.rendering.sheet import row_of, sheet_of
from meterbook.payments.payment import reversible

_MOST_CUSTOMERS = 5_000  # that a search also finds by their present names


def document(books: Books, number: str) -> dict[str, Any]:
    invoice, related = books.invoices.show(number), books.invoices.related(number)
    return {
        "invoice": invoice,
        "related": related,
        "sheet": sheet_of(invoice, related.corrects),
        "state": state_of(invoice, related.receivable, bool(related.replaced_by)),
        "payments": books.payments.list(invoice=number),
    }


def line_of(books: Books, number: str, line: int, after: int, rows: int = ROWS) -> dict[str, Any]:
    (story,) = books.explain(number, line, skip=after, limit=rows).lines
    invoice = books.invoices.show(number)
    return {
        "invoice": invoice,
        "zone": ZoneInfo(invoice.timezone),
        "story": story,
        "row": row_of(line, story.line),
        "after": after,
    }


@get("/invoices", sync_to_thread=True)
def listed(
    request: Call,
    q: Text = None,
    customer: Text = None,
    kind: Text = None,
    month: Text = None,
    before: Text = None,
) -> Response[str]:
    adjusting = kind == "adjusting"
    words = (q or "")[:500].strip()
    named = request.books.customers.search(words, limit=_MOST_CUSTOMERS) if words else ()
    also_of = [its.id for its in named]
    wanted = Search(words, customer, None if adjusting else kind, month, adjusting, also_of)
    found = request.books.invoices.search(wanted, before, rows_for(request) + 1)
    asked = {"q": q or "", "customer": customer, "kind": kind, "month": month or ""}
    states = states_of(request.books, found)
    where: dict[str, Any] = {"before": before, "count": request.books.invoices.count(wanted)}
    return page(request, "finance/invoices.html", found=found, states=states, asked=asked, **where)


def issued_from(books: Books, customer: str, first: str | None, count: int | None) -> list[Invoice]:
    """The documents that a form has just issued, of which an address names only the first."""
    if not first or (invoice := books.invoices.show(first)).customer != customer:
        return []
    return [invoice, *books.invoices.list(customer, after=first, limit=(count or 1) - 1)]


def _for_staff(books: Books, number: str) -> dict[str, Any]:
    found = document(books, number)
    invoice, owed = found["invoice"], found["related"].receivable
    tied = number, invoice.cancels, invoice.replaces, invoice.amends, owed.first_number
    return found | {
        "decisions": books.decisions(About(documents={*filter(None, tied)}), limit=sys.maxsize),
        "reversible": reversible(found["payments"]),
        "set_off_with": books.payments.set_off_with(owed),
        "checked": None,
        "issued": [],
        "recorded": None,
        "refused": RefusedForm(),
    }


@get("/invoices/{number:str}")
async def shown(
    request: Call,
    number: Name,
    verify: Flag = False,
    issued: Text = None,
    count: Number = None,
    recorded: Number = None,
    repeat: Flag = False,
) -> Response[str]:
    """`issued` and `recorded` say what a form has just done."""
    books = request.books
    found = await to_thread(_for_staff, books, number)
    if verify:
        found["checked"] = await request.heavy(Books.verify, number, whole_log=False)
    found["issued"] = await to_thread(issued_from, books, found["invoice"].customer, issued, count)
    found["recorded"] = next((its for its in found["payments"] if its.id == recorded), None)
    return page(request, "finance/invoice.html", is_repeat=repeat, **found)


async def or_back_to_invoice(
    request: Call, number: str, form: str, work: Awaitable[Response[str]]
) -> Response[str]:
    """The work's answer; or, if it is refused, the invoice's page with that form as it was sent."""
    try:
        return await work
    except Refused as error:
        refused = await RefusedForm.of(request, form, error)
    found = await to_thread(_for_staff, request.books, number)
    return page(request, "finance/invoice.html", refused.status, **found | {"refused": refused})


@get("/invoices/{number:str}/lines/{line:int}")
async def line(request: Call, number: Name, line: Id, after: AfterNumber = 0) -> Response[str]:
    return page(
        request,
        "finance/line.html",
        **await request.heavy(line_of, number, line, after, rows_for(request)),
    )


@get("/invoices/{number:str}/pdf")
async def pdf(request: Call, number: Name) -> Response[bytes]:
    return download(await request.heavy(pdf_of, number), f"{number}.pdf", PDF)


@get("/invoices/{number:str}/evidence")
async def evidence(request: Call, number: Name) -> Response[bytes]:
    return download(await request.heavy(evidence_of, number), f"{number}.zip", ZIP)


ROUTES = [listed, shown, line, pdf, evidence]
