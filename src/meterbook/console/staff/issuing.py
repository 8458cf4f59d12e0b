"""The pages on which a person reviews what a close would issue, and issues it."""

from collections import defaultdict
from typing import Any

from litestar import Response, get, post

from meterbook.api.calls import Call
from meterbook.api.paging import AfterNumber, Number, Text
from meterbook.books import Books
from meterbook.console.forms import once, submitted
from meterbook.console.pages import under
from meterbook.console.refusals import RefusedForm
from meterbook.console.sessions import HOME, page
from meterbook.console.staff.invoices import issued_from
from meterbook.console.tables import rows_for
from meterbook.core.errors import Refused
from meterbook.core.money import Currency
from meterbook.invoicing.close.previews import checksum_of
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.documents.rendering.sheet import sheet_of
from meterbook.operations.finance import ReviewedClose


def _everyones(books: Books, after: int, rows: int) -> dict[str, Any]:
    closing, by_currency = books.due(None), defaultdict[str, list[Invoice]](list)
    sent = [its for its in closing.issued if its.kind != "statement"]
    for document in sent:
        by_currency[document.currency].append(document)
    totals = [
        {
            name: Currency.of(code).total(getattr(its, name) for its in same)
            for name in ("subtotal", "tax", "total")
        }
        | {"currency": code, "documents": len(same)}
        for code, same in sorted(by_currency.items())
    ]
    count, closing.issued = len(closing.issued), closing.issued[after : after + rows]
    return {"due": closing, "count": count, "totals": totals}


def _review(books: Books, name: str) -> dict[str, Any]:
    closing = books.due(name)
    opened = {
        (its.period_start, its.kind): its for its in books.reviews.list() if its.customer == name
    }
    return {
        "customer_id": name,
        "customer": books.customers.find(name),
        "due": closing,
        "sheets": [sheet_of(document, {}) for document in closing.issued],
        "reviewed": checksum_of(closing.issued),
        "held": [opened.get((its.period_start, its.kind), its) for its in closing.held],
    }


@get("/issue")
async def shown(
    request: Call,
    customer: Text = None,
    after: AfterNumber = 0,
    issued: Text = None,
    count: Number = None,
    skipped: Number = None,
    closed: Text = None,
) -> Response[str]:
    if not customer:
        found = await request.heavy(_everyones, after, rows_for(request))
        return page(request, "finance/due.html", after=after, **found)
    done = {"issued": await request.heavy(issued_from, customer, issued, count), "skipped": skipped}
    found = await request.heavy(_review, customer)
    return page(request, "finance/issue.html", done=closed and done, refused=RefusedForm(), **found)


@post("/issue", needs="approve")
async def issue(request: Call) -> Response[str]:
    form = await submitted(request, ReviewedClose)
    try:
        return await once(request, _issued, form)
    except Refused as error:
        refused = await RefusedForm.of(request, "issue", error)
    found = await request.heavy(_review, form.customer)
    return page(request, "finance/issue.html", refused.status, done=None, refused=refused, **found)


def _issued(books: Books, form: ReviewedClose) -> str:
    closing = form.run(books)
    first = next((its.number for its in closing.issued), None)
    done = {"issued": first, "count": len(closing.issued), "skipped": closing.statements}
    return under(HOME, "issue", customer=form.customer, closed="yes", **done)


ROUTES = [shown, issue]
