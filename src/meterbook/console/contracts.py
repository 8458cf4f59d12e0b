"""The forms about money that is not usage: one-offs, prepaid grants and reissues."""

from asyncio import to_thread

from litestar import Response, post

from meterbook.api.calls import Call
from meterbook.api.paging import Name
from meterbook.console.forms import field, idempotency_key, number_field, submitted
from meterbook.console.pages import go_to, under
from meterbook.console.sessions import HOME
from meterbook.core.errors import Refused
from meterbook.operations.billing import Reissue
from meterbook.operations.contracts import (
    GrantRevocation,
    NewCredit,
    NewGrant,
    NewOneOff,
    Withdrawal,
)

_ONE_OFFS: dict[str, type[NewOneOff | NewCredit]] = {"charge": NewOneOff, "credit": NewCredit}


def _back_to(customer: str) -> Response[str]:
    return go_to(f"{under(HOME, 'customer', id=customer)}#money")


@post("/one-offs")
async def add_one_off(request: Call) -> Response[str]:
    if not (kind := _ONE_OFFS.get(await field(request, "kind"))):
        raise Refused("choose a charge or a credit")
    form = await submitted(request, kind, now=await field(request, "when") == "now")
    one_off = await to_thread(form.run, request.books, await idempotency_key(request))
    return _back_to(one_off.customer)


@post("/one-offs/withdraw")
async def withdraw(request: Call) -> Response[str]:
    form = await submitted(request, Withdrawal)
    one_off = await to_thread(form.run, request.books, await number_field(request, "id"))
    return _back_to(one_off.customer)


@post("/grants")
async def add_grant(request: Call) -> Response[str]:
    form = await submitted(request, NewGrant, free=await field(request, "kind") == "free")
    grant = await to_thread(form.run, request.books, await idempotency_key(request))
    return _back_to(grant.customer)


@post("/grants/revoke")
async def revoke(request: Call) -> Response[str]:
    form = await submitted(request, GrantRevocation)
    grant = await to_thread(form.run, request.books, await number_field(request, "id"))
    return _back_to(grant.customer)


@post("/invoices/{number:str}/reissue")
async def reissue(request: Call, number: Name) -> Response[str]:
    form = await submitted(request, Reissue)
    result = await to_thread(form.run, request.books, number)
    return go_to(under(HOME, "invoices", result.replacement.number))


@post("/invoices/{number:str}/credit")
async def credit_invoice(request: Call, number: Name) -> Response[str]:
    form = await submitted(request, NewCredit, invoice=number)
    one_off = await to_thread(form.run, request.books, await idempotency_key(request))
    return go_to(under(HOME, "invoices", one_off.document))


ROUTES = [add_one_off, withdraw, add_grant, revoke, reissue, credit_invoice]
