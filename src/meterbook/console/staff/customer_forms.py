"""The forms that add a customer, and change their details and their limits."""

from collections.abc import Callable, Mapping
from typing import Any

from litestar import Response, get, post
from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts.account import Customer
from meterbook.api.calls import Call
from meterbook.api.paging import Text
from meterbook.books import Books
from meterbook.catalog.model import Catalog
from meterbook.console.forms import once, texts
from meterbook.console.pages import under
from meterbook.console.refusals import causes
from meterbook.console.sessions import HOME, page
from meterbook.console.staff import customer_fields
from meterbook.console.staff.customer_fields import Groups, Sent, each, values_of
from meterbook.console.staff.customers import details_of
from meterbook.core import names
from meterbook.core.errors import Refused, RetroactiveEdit
from meterbook.core.instants import rfc3339
from meterbook.operations.accounts import CustomerChange, NewCustomer

Form = Mapping[str, str]
_OTHER_LABELS = {
    "at": "The parent takes over on",
    "reason": "Reason",
    "external_ids": "External id",
}


class _Kind(Struct, frozen=True):
    template: str
    fields: Callable[[Customer, Catalog], Groups]
    section: str  # of the customer's page


_DETAILS = _Kind("customers/customer_details.html", customer_fields.detail_fields, "details")
_LIMITS = _Kind("customers/customer_limits.html", customer_fields.limit_fields, "limits")


def _sent(books: Books, kind: _Kind, name: str | None, form: Form) -> tuple[Customer, Groups, Sent]:
    """`name` is None for a new customer."""
    if name is not None:
        books.check_known(name)
    customer = Customer("") if name is None else details_of(books, name)
    groups = kind.fields(customer, books.catalog())
    return customer, groups, Sent(each(groups), form, values_of(customer, each(groups)))


def _form(books: Books, kind: _Kind, name: str | None, form: Form) -> dict[str, Any]:
    customer, groups, sent = _sent(books, kind, name, form)
    return {
        "customer": customer,
        "groups": groups,
        "present": sent.present,
        "typed": {**sent.present, **sent.touched},
        "form": form,
        "plans": [(plan, plan) for plan in sorted(books.catalog().plans)],
        "in_use": books.checks.in_use(customer.id) if kind == _LIMITS else None,
        "causes": (),
        "repriced": None,
    }


def _arguments(books: Books, sent: Sent) -> dict[str, Any]:
    form, details = sent.form, sent.details()
    retroactive = bool(form.get("retroactive"))
    if at := form.get("at"):
        details |= {"parent": {**sent.present, **sent.touched}.get("parent"), "at": at}
    elif retroactive and "parent" in details and "id" not in form:
        details["at"] = rfc3339(books.present())  # or the parent would pay from the beginning
    return details | {"retroactive": retroactive, "reason": form.get("reason") or None}


def _save(books: Books, kind: _Kind, name: str | None, form: Form) -> str:
    arguments = _arguments(books, _sent(books, kind, name, form)[2])
    if name is not None:
        CustomerChange(**arguments).run(books, name)
        return f"{under(HOME, 'customer', id=name)}#{kind.section}"
    name = names.required(form.get("id", ""), "id")
    NewCustomer(id=name, **arguments).run(books)
    if plan := form.get("plan"):
        return under(HOME, "customer", "subscription", "add", customer=name, plan=plan, when="now")
    return under(HOME, "customer", id=name)


def _refused(
    books: Books, kind: _Kind, name: str | None, form: Form, error: Refused
) -> dict[str, Any]:
    values, sent = _form(books, kind, name, form), _sent(books, kind, name, form)[2]
    if not isinstance(error, RetroactiveEdit):
        labels = _OTHER_LABELS | {field.place: field.label for field in sent.fields}
        return values | {"causes": causes(error, labels)}
    confirmed = replace(sent, form={**form, "retroactive": "true"})
    arguments = _arguments(books, confirmed)
    if name is None:
        edited = NewCustomer(id=form["id"], dry_run=True, **arguments).run(books)
    else:
        edited = CustomerChange(dry_run=True, **arguments).run(books, name)
    return values | {"repriced": edited.retroactive}


async def _shown(request: Call, kind: _Kind, name: str | None) -> Response[str]:
    return page(request, kind.template, **await request.heavy(_form, kind, name, {}))


async def _saved(request: Call, kind: _Kind, name: str | None) -> Response[str]:
    form = await texts(request)
    try:
        return await once(request, _save, kind, name, form)
    except Refused as error:
        values = await request.heavy(_refused, kind, name, form, error)
        return page(request, kind.template, 422, **values)


@get("/customers/add", needs="subscribe")
async def new_customer(request: Call) -> Response[str]:
    return await _shown(request, _DETAILS, None)


@post("/customers/add", needs="subscribe")
async def add_customer(request: Call) -> Response[str]:
    return await _saved(request, _DETAILS, None)


@get("/customer/details", needs="subscribe")
async def details(request: Call, id: Text = None) -> Response[str]:
    return await _shown(request, _DETAILS, id or "")


@post("/customer/details", needs="subscribe")
async def change_details(request: Call, id: Text = None) -> Response[str]:
    return await _saved(request, _DETAILS, id or "")


@get("/customer/limits", needs="subscribe")
async def limits(request: Call, id: Text = None) -> Response[str]:
    return await _shown(request, _LIMITS, id or "")


@post("/customer/limits", needs="subscribe")
async def change_limits(request: Call, id: Text = None) -> Response[str]:
    return await _saved(request, _LIMITS, id or "")


ROUTES = [new_customer, add_customer, details, change_details, limits, change_limits]
