"""The routes about terms: customers, subscriptions and the catalog."""

from typing import Annotated, Any, Literal

from litestar import get, patch, post, put
from litestar.params import HeaderParameter, JSONBody
from msgspec import Struct
from msgspec.structs import asdict

from meterbook.accounts.account import Customer
from meterbook.accounts.changes import Later
from meterbook.accounts.editing.customers import Details
from meterbook.accounts.editing.edits import Edited, Manner
from meterbook.accounts.editing.subscriptions import Listed
from meterbook.api.calls import Call
from meterbook.api.paging import PAGE, AfterName, Limit, Name, OneCustomer, Page, page
from meterbook.core import codec, names
from meterbook.events.known import check_known
from meterbook.invoicing.idempotency import IdempotencyKey

IdempotencyHeader = Annotated[
    str | None,
    HeaderParameter(name="Idempotency-Key", description="With it, a retry changes nothing."),
]


class Edit(Struct, kw_only=True, forbid_unknown_fields=True):
    retroactive: bool = False
    dry_run: bool = False
    reason: str | None = None


class CustomerDetails(Edit, kw_only=True):
    """What is left out stays as it is, and empty text clears."""

    name: str | None = None
    address: str | None = None
    tax_id: str | None = None
    po_number: str | None = None
    note: str | None = None
    hold: bool | None = None
    timezone: str | None = None
    tax: str | None = None
    spend_thresholds: list[str] | None = None
    external_ids: dict[str, str] | list[str] | None = None
    metadata: dict[str, str] | None = None

    def details(self) -> Any:
        return {key: getattr(self, key) for key in Details.__annotations__}


class NewCustomer(CustomerDetails, kw_only=True):
    id: str


class NewSubscription(Edit, kw_only=True):
    customer: str
    plan: str
    start: str | None = None
    end: str | None = None
    align: Literal["calendar", "start"] | None = None
    discount: str | None = None
    bill_from: str | None = None


class OneSubscription(Edit, kw_only=True):
    customer: str
    subscription: int | None = None  # needed only where the customer has several


class Ending(OneSubscription, kw_only=True):
    at: str | None = None  # a time, or "period-end"


class SubscriptionChange(Ending, kw_only=True):
    plan: str | None = None
    discount: str | None = None
    later: Later | None = None  # required where later changes are scheduled


class CatalogText(Struct, frozen=True):
    toml: str


class NewCatalog(Edit, kw_only=True):
    toml: str
    overwrite: bool = False


class EditedCustomer(Edited, frozen=True, kw_only=True):
    """What changed, and the customer as they now are."""

    customer: Customer | None
    subscriptions: list[Listed]


def idempotency_key_of(request: Call, body: Struct, key: str | None) -> IdempotencyKey | None:
    asked = codec.checksum(request.method, request.scope["path"], body)
    return None if key is None else IdempotencyKey(names.required(key, "idempotency key"), asked)


def manner_of(request: Call, edit: Edit, key: str | None) -> Manner:
    overwrite = isinstance(edit, NewCatalog) and edit.overwrite
    return Manner(
        edit.retroactive,
        edit.dry_run,
        edit.reason,
        idempotency_key_of(request, edit, key),
        overwrite,
    )


def _edited(request: Call, customer: str, result: Edited) -> EditedCustomer:
    books, name = request.books, names.required(customer, "customer")
    return EditedCustomer(
        **asdict(result),
        customer=books.customers.find(name),
        subscriptions=list(books.subscriptions.list(name)),
    )


def customers_page(request: Call, customer: str | None, after: str, limit: int) -> Page[str]:
    """For lists that are worked out customer by customer: `limit` counts customers."""
    if customer is not None:
        check_known(request.books.log, customer)
        return Page([customer], None)
    return page(request.books.customers.ids(after=after, limit=limit + 1), limit, str)


@get("/customers", sync_to_thread=True, needs="read", summary="List customers")
def list_customers(request: Call, after: AfterName = "", limit: Limit = PAGE) -> Page[Customer]:
    found = request.books.customers.list(after=after, limit=limit + 1)
    return page(found, limit, lambda customer: customer.id)


@get("/customers/{customer:str}", sync_to_thread=True, needs="read", summary="Show a customer")
def show_customer(request: Call, customer: Name) -> Customer:
    return request.books.customers.show(customer)


@post("/customers", status_code=200, sync_to_thread=True, summary="Add a customer")
def add_customer(
    request: Call, data: JSONBody[NewCustomer], key: IdempotencyHeader = None
) -> EditedCustomer:
    manner = manner_of(request, data, key)
    return _edited(request, data.id, request.books.customers.add(data.id, manner, **data.details()))


@patch("/customers/{customer:str}", sync_to_thread=True, summary="Change a customer")
def change_customer(
    request: Call, customer: Name, data: JSONBody[CustomerDetails], key: IdempotencyHeader = None
) -> EditedCustomer:
    manner = manner_of(request, data, key)
    result = request.books.customers.change(customer, manner, **data.details())
    return _edited(request, customer, result)


@get("/subscriptions", sync_to_thread=True, needs="read", summary="List subscriptions")
def list_subscriptions(
    request: Call, customer: OneCustomer = None, after: AfterName = "", limit: Limit = PAGE
) -> Page[Listed]:
    some = customers_page(request, customer, after, limit)
    return Page(list(request.books.subscriptions.list(some.data)), some.next)


@post("/subscriptions", status_code=200, sync_to_thread=True, summary="Subscribe a customer")
def add_subscription(
    request: Call, data: JSONBody[NewSubscription], key: IdempotencyHeader = None
) -> EditedCustomer:
    """It starts now unless `start` is given. A customer that is not known is added."""
    result = request.books.subscriptions.add(
        data.customer,
        data.plan,
        manner_of(request, data, key),
        start=data.start,
        end=data.end,
        align=data.align,
        discount=data.discount,
        bill_from=data.bill_from,
    )
    return _edited(request, data.customer, result)


@post("/subscriptions/change", status_code=200, sync_to_thread=True, summary="Change a plan")
def change_subscription(
    request: Call, data: JSONBody[SubscriptionChange], key: IdempotencyHeader = None
) -> EditedCustomer:
    result = request.books.subscriptions.change(
        data.customer,
        data.plan,
        manner_of(request, data, key),
        at=data.at,
        discount=data.discount,
        later=data.later,
        subscription=data.subscription,
    )
    return _edited(request, data.customer, result)


@post("/subscriptions/end", status_code=200, sync_to_thread=True, summary="End a subscription")
def end_subscription(
    request: Call, data: JSONBody[Ending], key: IdempotencyHeader = None
) -> EditedCustomer:
    result = request.books.subscriptions.end(
        data.customer, manner_of(request, data, key), at=data.at, subscription=data.subscription
    )
    return _edited(request, data.customer, result)


@post("/subscriptions/resume", status_code=200, sync_to_thread=True, summary="Take back an end")
def resume_subscription(
    request: Call, data: JSONBody[OneSubscription], key: IdempotencyHeader = None
) -> EditedCustomer:
    manner = manner_of(request, data, key)
    result = request.books.subscriptions.resume(
        data.customer, manner, subscription=data.subscription
    )
    return _edited(request, data.customer, result)


@get("/catalog", sync_to_thread=True, needs="read", summary="Export the catalog")
def export_catalog(request: Call) -> CatalogText:
    return CatalogText(request.books.export_catalog())


@put("/catalog", sync_to_thread=True, summary="Apply a catalog")
def apply_catalog(
    request: Call, data: JSONBody[NewCatalog], key: IdempotencyHeader = None
) -> Edited:
    return request.books.apply_text(data.toml, manner_of(request, data, key))


ROUTES = [
    *(list_customers, show_customer, add_customer, change_customer),
    *(list_subscriptions, add_subscription, change_subscription, end_subscription),
    *(resume_subscription, export_catalog, apply_catalog),
]
