"""Requests that edit terms: the catalog, customers and subscriptions."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

from msgspec.structs import replace

from meterbook.operations.request import DryRun, OptionalReason, Request, about

if TYPE_CHECKING:
    from meterbook.accounts.editing.edits import Edited, Manner, Previewed
    from meterbook.books import Books
    from meterbook.invoicing.idempotency import IdempotencyKey

CustomerId = Annotated[str, about("The customer's id.", "CUSTOMER")]
At = Annotated[str | None, about("A time, or period-end. Default: now.", "TIME")]
Discount = Annotated[str | None, about("As in 10%.", "PERCENT")]
CreditRate = Annotated[
    str | None, about("The price of one credit, in place of the plan's.", "AMOUNT")
]


class Edit(Request, kw_only=True):
    retroactive: Annotated[
        bool, about("Allow it to change the charge for time that has passed.")
    ] = False
    dry_run: DryRun = False
    reason: OptionalReason = None

    def manner(self, key: "IdempotencyKey | None" = None) -> "Manner":
        from meterbook.accounts.editing.edits import Manner

        return Manner(self.retroactive, self.dry_run, self.reason, key)


class NewCatalog(Edit, kw_only=True):
    toml: Annotated[str, about("The catalog.")]
    overwrite: Annotated[bool, about("Allow it to take back what commands have changed.")] = False

    def manner(self, key: "IdempotencyKey | None" = None) -> "Manner":
        return replace(super().manner(key), overwrite=self.overwrite)

    def run(self, books: "Books", key: "IdempotencyKey | None" = None) -> "Edited":
        return books.apply_text(self.toml, self.manner(key))


class CustomerDetails(Edit, kw_only=True):
    added_later = (
        "skip_zero_invoices",
        "parent",
        "at",
        "pooled",
        "combine_invoices",
        "spend_limit",
        "prepaid_only",
        "quotas",
        "features",
        "invoice_threshold",
        "top_up",
        "country",
        "locale",
        "email",
    )

    name: Annotated[str | None, about("The name on invoices.")] = None
    address: Annotated[str | None, about("The address on invoices.")] = None
    tax_id: Annotated[str | None, about("The customer's tax id.")] = None
    po_number: Annotated[str | None, about("Their purchase order.")] = None
    note: Annotated[str | None, about("A note on invoices.")] = None
    hold: Annotated[bool | None, about("Issue nothing to them until released.")] = None
    timezone: Annotated[str | None, about("The zone of their periods.", "ZONE")] = None
    tax: Annotated[
        str | None, about("As in 8.5%; or tax rates, as in gst+pst or reverse_charge.", "RATE")
    ] = None
    spend_thresholds: Annotated[
        list[str] | None,
        about('Announce when a period\'s spend reaches it; "" for none.', "AMOUNT"),
    ] = None
    external_ids: Annotated[
        dict[str, str] | list[str] | None, about("Their id in another system.", "SYSTEM=ID")
    ] = None
    metadata: Annotated[dict[str, str] | None, about("Anything else to keep.", "KEY=VALUE")] = None
    skip_zero_invoices: Annotated[bool | None, about("Send no invoice that comes to nothing.")] = (
        None
    )
    parent: Annotated[str | None, about('Who pays for their usage; "" for no one.', "ID")] = None
    at: Annotated[str | None, about("When that parent takes over.", "TIME")] = None
    pooled: Annotated[
        list[str] | None,
        about('What their children share; "" for nothing.', "tiers|allowances|credit"),
    ] = None
    combine_invoices: Annotated[
        bool | None, about("Send one invoice for subscriptions that close together.")
    ] = None
    spend_limit: Annotated[
        str | None, about("Checks refuse them once a period's spend reaches it.", "AMOUNT")
    ] = None
    prepaid_only: Annotated[bool | None, about("Checks refuse them when they have no credit.")] = (
        None
    )
    quotas: Annotated[
        dict[str, str] | str | None,
        about('The most of a meter in a period; "" for none.', "METER=QUANTITY"),
    ] = None
    features: Annotated[
        list[str] | None, about('One that they have beside their plan\'s; "" for none.', "NAME")
    ] = None
    invoice_threshold: Annotated[
        str | None, about("Invoice them in mid-period whenever so much is unbilled.", "AMOUNT")
    ] = None
    top_up: Annotated[
        dict[str, str] | str | None,
        about(
            'Sell credit when it is low: below, amount, cap and when_paid; "" for none.',
            "KEY=VALUE",
        ),
    ] = None
    country: Annotated[str | None, about("Of their address, as in DE.", "CODE")] = None
    locale: Annotated[str | None, about("That of their invoices, as in de or fr_CA.", "LOCALE")] = (
        None
    )
    email: Annotated[str | None, about("Where a payment processor sends invoices.", "ADDRESS")] = (
        None
    )

    def details(self) -> dict[str, Any]:
        details = {name: getattr(self, name) for name in CustomerDetails.__annotations__}
        lists = {name: details[name] for name in ("spend_thresholds", "pooled", "features")}
        return details | {name: its and list(filter(None, its)) for name, its in lists.items()}


class NewCustomer(CustomerDetails, kw_only=True):
    id: CustomerId

    def run(self, books: "Books", key: "IdempotencyKey | None" = None) -> "Edited":
        return books.customers.add(self.id, self.manner(key), **self.details())


class CustomerChange(CustomerDetails):
    """What is left out stays as it is, and empty text clears."""

    def run(self, books: "Books", customer: str, key: "IdempotencyKey | None" = None) -> "Edited":
        return books.customers.change(customer, self.manner(key), **self.details())


class AccountEdit(Edit, kw_only=True):
    customer: CustomerId

    def arguments(self, key: "IdempotencyKey | None") -> dict[str, Any]:
        """The fields are named as the parameters of the method of `Books` are."""
        own = (name for name in self.__struct_fields__ if name not in Edit.__struct_fields__)
        return {name: getattr(self, name) for name in own} | {"manner": self.manner(key)}


class SubscriptionEdit(AccountEdit, kw_only=True):
    def method(self, books: "Books") -> Callable[..., "Edited"]:
        raise NotImplementedError

    def run(self, books: "Books", key: "IdempotencyKey | None" = None) -> "Edited":
        return self.method(books)(**self.arguments(key))

    def preview(self, books: "Books") -> "Previewed":
        """A dry run with its money. It says if it changes the past, and does not refuse that."""
        allowed = self.retroactive or not self.reaches_back_if_retroactive
        manner = replace(self.manner(), dry_run=True, shows_money=True, retroactive=allowed)
        return cast("Previewed", self.method(books)(**self.arguments(None) | {"manner": manner}))

    def run_as_previewed(self, books: "Books", preview: str) -> "Edited":
        manner = replace(self.manner(), as_previewed=preview)
        return self.method(books)(**self.arguments(None) | {"manner": manner})

    @property
    def reaches_back_if_retroactive(self) -> bool:
        return False


class NewSubscription(SubscriptionEdit, kw_only=True):
    added_later = ("credit_rate",)

    plan: Annotated[str, about("The plan.", "NAME")]
    start: Annotated[
        str | None,
        about(
            "A time, or period-end for that of their present subscription. Default: now.", "TIME"
        ),
    ] = None
    end: Annotated[str | None, about("A time, or period-end.", "TIME")] = None
    align: Annotated[
        Literal["calendar", "start"] | None, about("Where periods begin.", "calendar|start")
    ] = None
    discount: Discount = None
    bill_from: Annotated[str | None, about("Periods before it were billed elsewhere.", "TIME")] = (
        None
    )
    credit_rate: CreditRate = None

    def method(self, books: "Books") -> Callable[..., "Edited"]:
        return books.subscriptions.add


class OneSubscription(SubscriptionEdit, kw_only=True):
    subscription: Annotated[int | None, about("Which one, if there are several.", "ID")] = None


class SubscriptionChange(OneSubscription, kw_only=True):
    added_later = ("later", "credit_rate")

    at: At = None
    plan: Annotated[str | None, about("The plan to move to.", "NAME")] = None
    discount: Discount = None
    later: Annotated[
        Literal["keep", "drop"] | None,
        about("What becomes of changes that are set for after this one.", "keep|drop"),
    ] = None
    credit_rate: CreditRate = None

    def method(self, books: "Books") -> Callable[..., "Edited"]:
        return books.subscriptions.change

    @property
    def reaches_back_if_retroactive(self) -> bool:
        return self.at is None


class NewOverride(OneSubscription, kw_only=True):
    meters: Annotated[list[str] | None, about("Default: all, for a discount.", "NAME")] = None
    where: Annotated[
        dict[str, str] | None, about("Only usage with this value.", "DIMENSION=VALUE")
    ] = None
    price: Annotated[str | None, about("In place of the plan's price.", "AMOUNT")] = None
    per: Annotated[str | None, about("The units that the price is for.", "NUMBER")] = None
    discount: Discount = None
    remove: Annotated[bool, about("End the override for this usage.")] = False
    at: At = None
    until: Annotated[str | None, about("When it ends.", "TIME")] = None

    def method(self, books: "Books") -> Callable[..., "Edited"]:
        return books.subscriptions.override

    @property
    def reaches_back_if_retroactive(self) -> bool:
        return self.at is None


class Ending(OneSubscription, kw_only=True):
    at: At = None

    def method(self, books: "Books") -> Callable[..., "Edited"]:
        return books.subscriptions.end


class Resumption(OneSubscription):
    def method(self, books: "Books") -> Callable[..., "Edited"]:
        return books.subscriptions.resume
