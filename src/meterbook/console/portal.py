"""The portal. Its link says who the customer is; nothing else in a request can."""

from asyncio import to_thread
from collections.abc import Callable
from typing import Any, TypeVar

from litestar import Request, Response, Router, get
from litestar.handlers import BaseRouteHandler

from meterbook.api.calls import Call
from meterbook.api.downloads import PDF, ZIP, download, evidence_of, pdf_of
from meterbook.api.paging import AfterNumber, Id, Name, Text
from meterbook.api.problems import problem_of
from meterbook.books import Books
from meterbook.console.customers import details_of
from meterbook.console.invoices import document, line_of
from meterbook.console.pages import answer, finish_download, render
from meterbook.console.payment_states import states_of, where_to_pay
from meterbook.console.tables import ROWS, rows_for
from meterbook.core.errors import NotFound
from meterbook.invoicing.documents.invoices import Search
from meterbook.invoicing.documents.rendering.sheet import row_of, sheet_of

T = TypeVar("T")

# Never the cause itself, which could name what is someone else's.
_APOLOGIES = {
    404: "There is no such page, or this link has expired. Ask whoever sent it for a new one.",
    429: "This is busy just now. Please try again in a moment.",
}
_APOLOGY = "This cannot be shown just now. If it goes on, please tell whoever sent you the link."


async def _require_link(request: Any, _: BaseRouteHandler) -> None:
    """Also of every document that the address names."""
    await to_thread(_check, request)


def _check(request: Any) -> None:
    books, asked = request.service.books, request.path_params
    if (link := books.portal.identify(asked["secret"])) is None:
        raise NotFound
    for number in filter(None, [asked.get("number"), request.query_params.get("before")]):
        # Of a parent's document, a child sees their share. Its lines' pages have everyone's events.
        if books.invoices.show(number, link.customer).paid_by and "line" in asked:
            raise NotFound
    request.state.frame = {
        "home": f"/portal/{asked['secret']}",
        "customer": details_of(books, link.customer),
        "seller": books.catalog().seller.name,
        "link": link,
    }


async def _worked_out(request: Call, work: Callable[..., T], *arguments: object) -> T:
    return await request.service.portal_helpers.call("portal", work, *arguments)


def _account(books: Books, customer: str, before: str | None) -> dict[str, Any]:
    subscribed = books.subscriptions.list(customer)
    found = books.invoices.search(Search(customer=customer), before, ROWS + 1)
    return {
        "usage": [
            (period, [row_of(0, line) for line in period.lines]) for period in books.usage(customer)
        ],
        "found": found,
        "states": states_of(books, found),  # never of shares: those are their parent's to pay
        "shares": books.invoices.shares(customer, ROWS),
        "grants": [balance for balance in books.balances(customer) if balance.state != "ended"],
        "policy": books.policy(customer=customer) if subscribed else [],
    }


@get("/")
async def account(request: Call, before: Text = None) -> Response[str]:
    frame = request.state.frame
    found = await _worked_out(request, _account, frame["customer"].id, before)
    return answer(request, "portal/account.html", **frame, **found)


@get("/invoices/{number:str}", sync_to_thread=True)
def invoice(request: Call, number: Name) -> Response[str]:
    books, frame = request.service.books, request.state.frame
    if (share := books.invoices.show(number, frame["customer"].id)).paid_by:
        return answer(
            request, "portal/share.html", **frame, invoice=share, sheet=sheet_of(share, {})
        )
    found = document(books, number)
    pay_at = where_to_pay(found["related"], found.pop("payments"))
    return answer(request, "portal/invoice.html", **frame, **found, pay_at=pay_at)


@get("/invoices/{number:str}/lines/{line:int}")
async def line(request: Call, number: Name, line: Id, after: AfterNumber = 0) -> Response[str]:
    found = await _worked_out(request, line_of, number, line, after, rows_for(request))
    return answer(request, "portal/line.html", **request.state.frame, **found)


@get("/invoices/{number:str}/pdf")
async def pdf(request: Call, number: Name) -> Response[bytes]:
    customer = request.state.frame["customer"].id
    return download(await _worked_out(request, pdf_of, number, customer), f"{number}.pdf", PDF)


@get("/invoices/{number:str}/evidence")
async def evidence(request: Call, number: Name) -> Response[bytes]:
    customer = request.state.frame["customer"].id
    return download(await _worked_out(request, evidence_of, number, customer), f"{number}.zip", ZIP)


def _apologize(_: Request[Any, Any, Any], error: Exception) -> Response[str]:
    status = problem_of(error).status
    return render("portal/sorry.html", status, words=_APOLOGIES.get(status, _APOLOGY))


def router() -> Router:
    return Router(
        "/portal/{secret:str}",
        route_handlers=[account, invoice, line, pdf, evidence],
        guards=[_require_link],
        after_request=finish_download,
        exception_handlers={Exception: _apologize},
    )
