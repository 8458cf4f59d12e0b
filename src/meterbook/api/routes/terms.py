"""The routes about terms: customers, subscriptions and the catalog."""

from litestar import get, patch, post, put
from litestar.exceptions import PermissionDeniedException
from litestar.params import JSONBody
from msgspec import Struct
from msgspec.structs import asdict

from meterbook.accounts.account import Customer
from meterbook.accounts.editing.edits import Edited
from meterbook.accounts.editing.subscriptions import Listed
from meterbook.api.calls import Call, IdempotencyHeader
from meterbook.api.paging import PAGE, AfterName, Limit, Name, OneCustomer, Page, page
from meterbook.books import Books
from meterbook.core import names
from meterbook.operations.accounts import (
    CustomerChange,
    Edit,
    Ending,
    NewCatalog,
    NewCustomer,
    NewOverride,
    NewSubscription,
    Resumption,
    SubscriptionChange,
)
from meterbook.operations.commitments import CommitmentChange, CommitmentRemoval, NewCommitment


class CatalogText(Struct, frozen=True):
    toml: str


class EditedCustomer(Edited, frozen=True, kw_only=True):
    """What changed, and the customer as they now are."""

    customer: Customer | None
    subscriptions: list[Listed]


_SubscriptionEdit = NewSubscription | SubscriptionChange | Ending | NewOverride | Resumption
_CommitmentEdit = NewCommitment | CommitmentChange | CommitmentRemoval


def run_edit(
    request: Call, data: _SubscriptionEdit | _CommitmentEdit, key: str | None
) -> EditedCustomer:
    result = data.run(_books_for(request, data), request.idempotency_key(key, data))
    return _edited(request, data.customer, result)


def _books_for(request: Call, edit: Edit) -> Books:
    if edit.retroactive and not request.user.may("admin"):
        raise PermissionDeniedException("only a key with the scope admin may change the past")
    for field in ("discount", "credit_rate", "bill_from", "hold"):  # each can give usage away
        if getattr(edit, field, None) is not None and not request.user.may("admin"):
            raise PermissionDeniedException(f"only a key with the scope admin may set {field}")
    return request.books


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
        request.books.check_known(customer)
        return Page([customer], None)
    return page(request.books.customers.ids(after=after, limit=limit + 1), limit, str)


@get("/customers", sync_to_thread=True, needs="read_accounts", summary="List customers")
def list_customers(request: Call, after: AfterName = "", limit: Limit = PAGE) -> Page[Customer]:
    found = request.books.customers.list(after=after, limit=limit + 1)
    return page(found, limit, lambda customer: customer.id)


@get(
    "/customers/{customer:str}",
    sync_to_thread=True,
    needs="read_accounts",
    summary="Show a customer",
)
def show_customer(request: Call, customer: Name) -> Customer:
    return request.books.customers.show(customer)


@post(
    "/customers", status_code=200, sync_to_thread=True, needs="subscribe", summary="Add a customer"
)
def add_customer(
    request: Call, data: JSONBody[NewCustomer], key: IdempotencyHeader = None
) -> EditedCustomer:
    return _edited(
        request, data.id, data.run(_books_for(request, data), request.idempotency_key(key, data))
    )


@patch(
    "/customers/{customer:str}", sync_to_thread=True, needs="subscribe", summary="Change a customer"
)
def change_customer(
    request: Call, customer: Name, data: JSONBody[CustomerChange], key: IdempotencyHeader = None
) -> EditedCustomer:
    result = data.run(_books_for(request, data), customer, request.idempotency_key(key, data))
    return _edited(request, customer, result)


@get("/subscriptions", sync_to_thread=True, needs="read_accounts", summary="List subscriptions")
def list_subscriptions(
    request: Call, customer: OneCustomer = None, after: AfterName = "", limit: Limit = PAGE
) -> Page[Listed]:
    some = customers_page(request, customer, after, limit)
    return Page(list(request.books.subscriptions.list(some.data)), some.next)


@post(
    "/subscriptions",
    status_code=200,
    sync_to_thread=True,
    needs="subscribe",
    summary="Subscribe a customer",
)
def add_subscription(
    request: Call, data: JSONBody[NewSubscription], key: IdempotencyHeader = None
) -> EditedCustomer:
    """It starts now unless `start` is given. A customer that is not known is added."""
    return run_edit(request, data, key)


@post(
    "/subscriptions/change",
    status_code=200,
    sync_to_thread=True,
    needs="subscribe",
    summary="Change a plan",
)
def change_subscription(
    request: Call, data: JSONBody[SubscriptionChange], key: IdempotencyHeader = None
) -> EditedCustomer:
    return run_edit(request, data, key)


@post(
    "/subscriptions/end",
    status_code=200,
    sync_to_thread=True,
    needs="subscribe",
    summary="End a subscription",
)
def end_subscription(
    request: Call, data: JSONBody[Ending], key: IdempotencyHeader = None
) -> EditedCustomer:
    return run_edit(request, data, key)


@post("/subscriptions/override", status_code=200, sync_to_thread=True, summary="Override a price")
def override_price(
    request: Call, data: JSONBody[NewOverride], key: IdempotencyHeader = None
) -> EditedCustomer:
    return run_edit(request, data, key)


@post(
    "/subscriptions/resume",
    status_code=200,
    sync_to_thread=True,
    needs="subscribe",
    summary="Take back an end",
)
def resume_subscription(
    request: Call, data: JSONBody[Resumption], key: IdempotencyHeader = None
) -> EditedCustomer:
    return run_edit(request, data, key)


@get("/catalog", sync_to_thread=True, needs="read", summary="Export the catalog")
def export_catalog(request: Call) -> CatalogText:
    return CatalogText(request.books.export_catalog())


@put("/catalog", sync_to_thread=True, summary="Apply a catalog")
def apply_catalog(
    request: Call, data: JSONBody[NewCatalog], key: IdempotencyHeader = None
) -> Edited:
    return data.run(request.books, request.idempotency_key(key, data))


ROUTES = [
    *(list_customers, show_customer, add_customer, change_customer),
    *(list_subscriptions, add_subscription, change_subscription, end_subscription),
    *(override_price, resume_subscription, export_catalog, apply_catalog),
]
