"""The forms about money that is not usage: one-offs, prepaid grants and reissues."""

from asyncio import to_thread

from litestar import Response, post

from meterbook.api.calls import Call
from meterbook.api.paging import Name
from meterbook.console.pages import go_to, under
from meterbook.console.sessions import HOME, field, number_field
from meterbook.core import codec, names
from meterbook.core.errors import Refused
from meterbook.invoicing.idempotency import IdempotencyKey


async def _money(request: Call) -> tuple[list[str], str, IdempotencyKey]:
    """A form that is sent twice, as by a double click, counts once."""
    said = [await field(request, name) for name in ("customer", "amount", "reason")]
    asked = codec.checksum(sorted((await request.form()).multi_items(), key=lambda pair: pair[0]))
    form = names.required(await field(request, "form"), "form id")
    return said, await field(request, "currency"), IdempotencyKey(f"{form} {asked}", asked)


def _back_to(customer: str) -> Response[str]:
    return go_to(f"{under(HOME, 'customer', id=customer)}#money")


@post("/one-offs")
async def add_one_off(request: Call) -> Response[str]:
    if (kind := await field(request, "kind")) not in ("charge", "credit"):
        raise Refused("choose a charge or a credit")
    (said, currency, idempotency_key), now = (
        await _money(request),
        await field(request, "when") == "now",
    )
    add = getattr(request.books.one_offs, kind)
    return _back_to(
        (
            await to_thread(add, *said, currency=currency, now=now, idempotency_key=idempotency_key)
        ).customer
    )


@post("/one-offs/withdraw")
async def withdraw(request: Call) -> Response[str]:
    said = await number_field(request, "id"), await field(request, "reason")
    return _back_to((await to_thread(request.books.one_offs.withdraw, *said)).customer)


@post("/grants")
async def add_grant(request: Call) -> Response[str]:
    (customer, amount, reason), currency, idempotency_key = await _money(request)
    grant = await to_thread(
        request.books.prepaid.add,
        customer,
        amount,
        reason,
        currency=currency,
        start=await field(request, "start"),
        expires=await field(request, "expires"),
        free=await field(request, "kind") == "free",
        idempotency_key=idempotency_key,
    )
    return _back_to(grant.customer)


@post("/grants/revoke")
async def revoke(request: Call) -> Response[str]:
    said = await number_field(request, "id"), await field(request, "reason")
    return _back_to((await to_thread(request.books.prepaid.revoke, *said)).customer)


@post("/invoices/{number:str}/reissue")
async def reissue(request: Call, number: Name) -> Response[str]:
    result = await to_thread(request.books.reissue, number, await field(request, "reason"))
    return go_to(under(HOME, "invoices", result.replacement.number))


@post("/invoices/{number:str}/credit")
async def credit_invoice(request: Call, number: Name) -> Response[str]:
    (_, amount, reason), _, idempotency_key = await _money(request)
    credit = request.books.one_offs.credit
    one_off = await to_thread(
        credit, None, amount or None, reason, invoice=number, idempotency_key=idempotency_key
    )
    return go_to(under(HOME, "invoices", one_off.document))


ROUTES = [add_one_off, withdraw, add_grant, revoke, reissue, credit_invoice]
