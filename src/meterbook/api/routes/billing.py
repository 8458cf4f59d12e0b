"""The routes about what is billed: usage, previews, the close, invoices, reviews and backfills."""

from asyncio import to_thread
from typing import Annotated, Any

from litestar import Response, get, post
from litestar.params import JSONBody, QueryParameter
from msgspec import Struct

from meterbook.api.calls import Call, IdempotencyHeader
from meterbook.api.downloads import PDF, ZIP, download, evidence_of, pdf_of
from meterbook.api.paging import (
    PAGE,
    AfterName,
    AfterNumber,
    Everything,
    Flag,
    From,
    Id,
    Limit,
    Name,
    Number,
    OneCustomer,
    Page,
    To,
    by_number,
    by_place,
    page,
)
from meterbook.api.routes.terms import customers_page
from meterbook.books import Books
from meterbook.events.deduplication.deduplicator import Counts
from meterbook.events.staging import Backfill
from meterbook.invoicing.close.blocks import Blocked
from meterbook.invoicing.close.run import Closing
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.late_usage.backfills import Preview
from meterbook.invoicing.late_usage.reprice import Repriced
from meterbook.invoicing.late_usage.review_groups import ReviewGroup
from meterbook.invoicing.late_usage.reviews import Review
from meterbook.invoicing.spend import PeriodUse
from meterbook.invoicing.unbilled.entries import Unbilled
from meterbook.operations.billing import (
    BackfillApproval,
    BackfillRejection,
    CloseRequest,
    RepriceRequest,
    ReviewApproval,
    ReviewWaiver,
)

Statements = Annotated[bool, QueryParameter(description="Also those of skipped invoices of zero.")]


class Previews(Struct, frozen=True):
    data: list[Invoice]
    blocked: list[Blocked]  # periods that have no preview, and why
    next: str | None


@get("/usage", needs="read", summary="Show usage and spend")
async def usage(
    request: Call,
    customer: OneCustomer = None,
    start: From = None,
    end: To = None,
    interval: Annotated[
        str | None, QueryParameter(description="For a series, as in hour, day or month.")
    ] = None,
    dimension: Annotated[str | None, QueryParameter(description="Break down only by it.")] = None,
    after: AfterName = "",
    limit: Limit = PAGE,
) -> Page[PeriodUse]:
    """For open periods; or, with `from`, quantities over any span."""
    some = await to_thread(customers_page, request, customer, after, limit)
    asked: Any = {"start": start, "end": end, "interval": interval, "dimension": dimension}
    if customer and not interval:
        found = await to_thread(request.books.usage, customer, **asked)
    else:
        found = await request.heavy(Books.usage, customer or some.data, **asked)
    return Page(list(found), some.next)


@get("/previews", needs="read", summary="Preview the coming invoices")
async def previews(
    request: Call, customer: OneCustomer = None, after: AfterName = "", limit: Limit = PAGE
) -> Previews:
    some = await to_thread(customers_page, request, customer, after, limit)
    found = await request.heavy(Books.preview, *some.data) if some.data else Closing()
    return Previews(found.issued, found.blocked, some.next)


@post("/close", status_code=200, needs="approve", summary="Run a close")
async def close(request: Call, data: JSONBody[CloseRequest | None] = None) -> Closing:
    return await request.heavy((data or CloseRequest()).run)


@get("/invoices", sync_to_thread=True, needs="read", summary="List invoices and credit notes")
def list_invoices(
    request: Call,
    customer: OneCustomer = None,
    statements: Statements = False,
    after: AfterName = "",
    limit: Limit = PAGE,
) -> Page[Invoice]:
    found = request.books.invoices.list(
        customer, after=after, limit=limit + 1, statements=statements
    )
    return page(found, limit, lambda invoice: invoice.number)


@get("/invoices/{number:str}", sync_to_thread=True, needs="read", summary="Show a document")
def show_invoice(request: Call, number: Name) -> Invoice:
    return request.books.invoices.show(number)


@get("/invoices/{number:str}/pdf", needs="read", media_type=PDF, summary="Render a document")
async def render_invoice(request: Call, number: Name) -> Response[bytes]:
    return download(await request.heavy(pdf_of, number), f"{number}.pdf", PDF)


@get("/invoices/{number:str}/evidence", needs="read", media_type=ZIP, summary="Bundle its evidence")
async def evidence(request: Call, number: Name, customer: OneCustomer = None) -> Response[bytes]:
    """With a `customer` who is a child, it has only their share and their events."""
    return download(await request.heavy(evidence_of, number, customer), f"{number}.zip", ZIP)


@get("/invoices/{number:str}/reprice", needs="read", summary="Price a period under today's terms")
async def show_reprice(
    request: Call, number: Name, too_old: Flag = False, subscription: Number = None
) -> Repriced:
    return await request.heavy(RepriceRequest(too_old, subscription=subscription).run, number)


@post(
    "/invoices/{number:str}/reprice", status_code=200, needs="approve", summary="Reprice a period"
)
async def reprice(
    request: Call, number: Name, data: JSONBody[RepriceRequest], key: IdempotencyHeader = None
) -> Repriced:
    """Without `confirm` it changes nothing."""
    return await request.heavy(data.run, number, request.idempotency_key(key, data))


@get("/unbilled", needs="read", summary="List what is not billed")
async def unbilled(request: Call, after: AfterNumber = 0, limit: Limit = PAGE) -> Page[Unbilled]:
    return by_place((await request.heavy(Books.unbilled))[after:], after, limit)


@get("/reviews", sync_to_thread=True, needs="read", summary="List reviews")
def list_reviews(
    request: Call, all: Everything = False, after: AfterNumber = 0, limit: Limit = PAGE
) -> Page[Review]:
    return by_number(request.books.reviews.list(all=all), after, limit, lambda review: review.id)


@get("/reviews/groups", needs="read", summary="List the open reviews by their cause")
async def list_review_groups(
    request: Call, after: AfterNumber = 0, limit: Limit = PAGE
) -> Page[ReviewGroup]:
    return by_place((await request.heavy(_review_groups))[after:], after, limit)


def _review_groups(books: Books) -> list[ReviewGroup]:
    return list(books.reviews.groups())


@get("/reviews/{review:int}", sync_to_thread=True, needs="read", summary="Show a review")
def show_review(request: Call, review: Id) -> Review:
    return request.books.reviews.show(review)


@post(
    "/reviews/approve",
    status_code=200,
    sync_to_thread=True,
    needs="approve",
    summary="Approve reviews",
)
def approve_reviews(request: Call, data: JSONBody[ReviewApproval]) -> list[Review]:
    return data.run(request.books)


@post(
    "/reviews/waive", status_code=200, sync_to_thread=True, needs="approve", summary="Waive reviews"
)
def waive_reviews(request: Call, data: JSONBody[ReviewWaiver]) -> list[Review]:
    return data.run(request.books)


@get("/backfills", sync_to_thread=True, needs="read", summary="List backfills")
def list_backfills(request: Call, after: AfterNumber = 0, limit: Limit = PAGE) -> Page[Backfill]:
    return by_place(request.books.backfills.list()[after:], after, limit)


@get("/backfills/{name:str}", needs="read", summary="Show what a backfill is worth")
async def show_backfill(request: Call, name: Name) -> Preview:
    return await request.heavy(worth_of_backfill, name)


@post(
    "/backfills/{name:str}/approve", status_code=200, needs="approve", summary="Approve a backfill"
)
async def approve_backfill(request: Call, name: Name, data: JSONBody[BackfillApproval]) -> Counts:
    return await request.heavy(data.run, name)


@post(
    "/backfills/{name:str}/reject",
    status_code=204,
    sync_to_thread=True,
    needs="approve",
    summary="Reject a backfill",
)
def reject_backfill(request: Call, name: Name, data: JSONBody[BackfillRejection]) -> None:
    data.run(request.books, name)


def worth_of_backfill(books: Books, name: str) -> Preview:
    return books.backfills.show(name)


ROUTES = [
    *(usage, previews, close, list_invoices, show_invoice, render_invoice, evidence, unbilled),
    *(
        show_reprice,
        reprice,
        list_reviews,
        list_review_groups,
        show_review,
        approve_reviews,
        waive_reviews,
    ),
    *(list_backfills, show_backfill, approve_backfill, reject_backfill),
]
