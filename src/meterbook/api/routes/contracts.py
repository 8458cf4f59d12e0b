"""The routes about money that is not usage: one-offs, prepaid grants, reissues and payments."""

from typing import Annotated, Any

from litestar import get, post
from litestar.params import JSONBody
from msgspec import Meta, Struct
from msgspec.structs import asdict

from meterbook.api.calls import Call
from meterbook.api.paging import (
    PAGE,
    AfterNumber,
    Everything,
    Id,
    Limit,
    Name,
    OneCustomer,
    Page,
    by_number,
    by_place,
)
from meterbook.api.routes.billing import Why
from meterbook.api.routes.terms import IdempotencyHeader, idempotency_key_of
from meterbook.books import Books
from meterbook.credits.balances import Balance
from meterbook.credits.grants import Grant
from meterbook.integrations.payments.sending import Synced
from meterbook.invoicing.documents.one_offs import OneOff
from meterbook.invoicing.documents.reissue import Reissued
from meterbook.invoicing.documents.sync_queue import InvoiceSync


class Money(Why, kw_only=True):
    customer: str
    amount: str
    currency: str | None = None
    description: str | None = None


class NewOneOff(Money, kw_only=True):
    now: bool = False


class NewCredit(Why, kw_only=True):
    """It needs a customer and an amount, or an invoice."""

    customer: str | None = None
    amount: str | None = None
    invoice: str | None = None
    line: int | None = None
    currency: str | None = None
    description: str | None = None
    now: bool = False


class NewGrant(Money, kw_only=True):
    start: str | None = None
    expires: str | None = None
    free: bool = False
    carried_over: bool = False
    alert_below: str | None = None


class SyncRequest(Struct, forbid_unknown_fields=True):
    processor: str
    numbers: Annotated[list[str], Meta(max_length=1_000)] = []
    since: str | None = None
    dry_run: bool = False


_DECISION: dict[str, Any] = {"status_code": 200, "sync_to_thread": True, "needs": "approve"}


@post("/charges", summary="Add a one-off charge", **_DECISION)
def charge(request: Call, data: JSONBody[NewOneOff], key: IdempotencyHeader = None) -> OneOff:
    return request.books.one_offs.charge(
        **asdict(data), idempotency_key=idempotency_key_of(request, data, key)
    )


@post("/credits", summary="Add a one-off credit, or credit an invoice", **_DECISION)
def credit(request: Call, data: JSONBody[NewCredit], key: IdempotencyHeader = None) -> OneOff:
    return request.books.one_offs.credit(
        **asdict(data), idempotency_key=idempotency_key_of(request, data, key)
    )


@get("/one-offs", sync_to_thread=True, needs="read", summary="List one-offs")
def list_one_offs(
    request: Call,
    customer: OneCustomer = None,
    all: Everything = False,
    after: AfterNumber = 0,
    limit: Limit = PAGE,
) -> Page[OneOff]:
    found = request.books.one_offs.list(customer, all=all)
    return by_number(found, after, limit, lambda one_off: one_off.id)


@post("/one-offs/{one_off:int}/withdraw", summary="Withdraw a one-off", **_DECISION)
def withdraw_one_off(request: Call, one_off: Id, data: JSONBody[Why]) -> OneOff:
    return request.books.one_offs.withdraw(one_off, data.reason)


@post("/prepaid", summary="Sell or give prepaid money", **_DECISION)
def add_grant(request: Call, data: JSONBody[NewGrant], key: IdempotencyHeader = None) -> Grant:
    return request.books.prepaid.add(
        **asdict(data), idempotency_key=idempotency_key_of(request, data, key)
    )


@get("/prepaid", needs="read", summary="Show prepaid balances")
async def list_grants(
    request: Call, customer: OneCustomer = None, after: AfterNumber = 0, limit: Limit = PAGE
) -> Page[Balance]:
    found = await request.heavy(Books.balances, customer)
    return by_number(found, after, limit, lambda balance: balance.id)


@post("/prepaid/{grant:int}/revoke", summary="Take back what is left of a grant", **_DECISION)
def revoke_grant(request: Call, grant: Id, data: JSONBody[Why]) -> Grant:
    return request.books.prepaid.revoke(grant, data.reason)


@post("/invoices/{number:str}/reissue", summary="Cancel a document and reissue it", **_DECISION)
def reissue(request: Call, number: Name, data: JSONBody[Why]) -> Reissued:
    return request.books.reissue(number, data.reason)


@get("/sync", sync_to_thread=True, needs="read", summary="List documents at the processor")
def list_invoice_syncs(
    request: Call,
    customer: OneCustomer = None,
    all: Everything = False,
    after: AfterNumber = 0,
    limit: Limit = PAGE,
) -> Page[InvoiceSync]:
    return by_place(request.books.sync.list(customer, all=all)[after:], after, limit)


@post("/sync", summary="Send what waits to the processor", **_DECISION)
def sync(request: Call, data: JSONBody[SyncRequest]) -> Synced:
    sending = request.books.sync
    return sending.run(data.processor, *data.numbers, since=data.since, dry_run=data.dry_run)


@post("/invoices/{number:str}/skip", summary="Keep a document from the processor", **_DECISION)
def skip(request: Call, number: Name, data: JSONBody[Why]) -> InvoiceSync:
    return request.books.sync.skip(number, data.reason)


ROUTES = [
    *(charge, credit, list_one_offs, withdraw_one_off, add_grant, list_grants, revoke_grant),
    *(reissue, list_invoice_syncs, sync, skip),
]
