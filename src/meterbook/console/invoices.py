"""The pages about documents."""

from asyncio import to_thread
from typing import Annotated, Any
from zoneinfo import ZoneInfo

from litestar import Response, get
from litestar.params import QueryParameter

from meterbook.api.calls import Call
from meterbook.api.downloads import PDF, ZIP, download, evidence_of, pdf_of
from meterbook.api.paging import AfterNumber, Id, Name, Text
from meterbook.audit.history import About
from meterbook.books import Books
from meterbook.console.payment_states import state_of, states_of
from meterbook.console.sessions import page
from meterbook.console.tables import ROWS, rows_for
from meterbook.invoicing.documents.invoices import Search
from meterbook.invoicing.documents.rendering.sheet import row_of, sheet_of

_MOST_CUSTOMERS = 5_000  # that a search also finds by their present names


def document(books: Books, number: str) -> dict[str, Any]:
    invoice, related = books.invoices.show(number), books.invoices.related(number)
    return {
        "invoice": invoice,
        "related": related,
        "sheet": sheet_of(invoice, related.corrects),
        "state": state_of(invoice, related.receivable),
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
    return page(request, "invoices.html", found=found, states=states, asked=asked, **where)


@get("/invoices/{number:str}")
async def shown(
    request: Call, number: Name, verify: Annotated[bool, QueryParameter()] = False
) -> Response[str]:
    checked = await request.heavy(Books.verify, number, whole_log=False) if verify else None
    found = await to_thread(document, request.books, number)
    tied = (getattr(found["invoice"], tie) for tie in ("number", "cancels", "replaces", "amends"))
    about = About(documents=[*filter(None, tied)])
    decisions = await to_thread(request.books.decisions, about, limit=ROWS)
    return page(request, "invoice.html", checked=checked, decisions=decisions, **found)


@get("/invoices/{number:str}/lines/{line:int}")
async def line(request: Call, number: Name, line: Id, after: AfterNumber = 0) -> Response[str]:
    return page(
        request, "line.html", **await request.heavy(line_of, number, line, after, rows_for(request))
    )


@get("/invoices/{number:str}/pdf")
async def pdf(request: Call, number: Name) -> Response[bytes]:
    return download(await request.heavy(pdf_of, number), f"{number}.pdf", PDF)


@get("/invoices/{number:str}/evidence")
async def evidence(request: Call, number: Name) -> Response[bytes]:
    return download(await request.heavy(evidence_of, number), f"{number}.zip", ZIP)


ROUTES = [listed, shown, line, pdf, evidence]
