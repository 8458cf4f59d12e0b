"""The pages for support: finding a customer, and all about one."""

from asyncio import to_thread
from typing import Any

from litestar import Response, get, post
from msgspec.structs import replace

from meterbook.accounts.account import Customer
from meterbook.api.calls import Call
from meterbook.api.paging import AfterName, Text
from meterbook.audit.history import About
from meterbook.books import Books
from meterbook.console.forms import field, number_field, submitted
from meterbook.console.origins import origin_of
from meterbook.console.pages import go_to, under
from meterbook.console.payment_states import states_of
from meterbook.console.sessions import HOME, page
from meterbook.console.tables import ROWS, rows_for
from meterbook.invoicing.documents.invoices import Search
from meterbook.invoicing.documents.rendering.sheet import sheet_of
from meterbook.operations.access import LinkRequest

_INVOICES_SHOWN, _DECISIONS_SHOWN = 12, 5


def details_of(books: Books, name: str) -> Customer:
    return books.customers.find(name) or Customer(name)


@get("/customers", sync_to_thread=True)
def listed(request: Call, q: Text = None, after: AfterName = "") -> Response[str]:
    found = request.books.customers.search(q or "", after=after, limit=rows_for(request) + 1)
    return page(request, "customers.html", found=found, q=q or "", after=after)


def _everything(books: Books, name: str, rows: int = ROWS) -> dict[str, Any]:
    books.check_known(name)
    coming = books.preview(name)
    found = books.invoices.search(Search(customer=name), None, rows)
    return {
        "customer": details_of(books, name),
        "subscriptions": books.subscriptions.list(name),
        "usage": books.usage(name),
        "previews": [sheet_of(invoice, {}) for invoice in coming.issued[:_INVOICES_SHOWN]],
        "coming": replace(coming, issued=coming.issued[:_INVOICES_SHOWN]),
        "unbilled": books.unbilled(name),
        "documents": books.invoices.count(Search(customer=name)),
        "found": found,
        "states": states_of(books, found),
        "arrivals": books.recent_arrivals(name),
        "grants": books.balances(name),
        "one_offs": books.one_offs.list(name, all=True),
        "decisions": books.decisions(
            About(customer=name), limit=rows if rows > ROWS else _DECISIONS_SHOWN
        ),
        "links": books.portal.list(name),
    }


@get("/customer")
async def shown(request: Call, id: Text = None) -> Response[str]:
    return page(
        request, "customer.html", **await request.heavy(_everything, id or "", rows_for(request))
    )


@post("/portal-links")
async def make_link(request: Call) -> Response[str]:
    form = await submitted(request, LinkRequest)
    link = await to_thread(form.run, request.books)
    return page(request, "portal_link.html", link=link, origin=origin_of(request))


@post("/portal-links/revoke")
async def revoke_link(request: Call) -> Response[str]:
    await to_thread(request.books.portal.revoke, await number_field(request, "link"))
    return go_to(under(HOME, "customer", id=await field(request, "customer")))


ROUTES = [listed, shown, make_link, revoke_link]
