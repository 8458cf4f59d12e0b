"""Requests about money that is not usage: one-offs and prepaid grants."""

from typing import TYPE_CHECKING, Annotated

from msgspec.structs import asdict

from meterbook.operations.request import Reason, Request, about

if TYPE_CHECKING:
    from meterbook.books import Books
    from meterbook.credits.grants import Grant
    from meterbook.invoicing.documents.one_offs import OneOff
    from meterbook.invoicing.idempotency import IdempotencyKey

CustomerId = Annotated[str, about("Whose.", "ID")]
Amount = Annotated[str, about("Before tax.", "AMOUNT")]
Currency = Annotated[str | None, about("Default: that of their subscription.", "CODE")]
PrintedReason = Annotated[str, about("Why. The customer reads it on the invoice.")]
Description = Annotated[str | None, about("For the customer, in place of the reason.")]
Now = Annotated[bool, about("Issue it on a document of its own.")]
UsageOnly = Annotated[bool | None, about("It pays for usage, and for no fee.")]
Meters = Annotated[list[str] | None, about("It pays only for this meter.", "NAME")]
Where = Annotated[
    dict[str, str] | None, about("It pays only for usage with this value.", "DIMENSION=VALUE")
]
Children = Annotated[list[str] | None, about("It pays only for this child's usage.", "ID")]
Priority = Annotated[int | None, about("From 0 to 100; the lowest pays first. Default: 50.", "N")]


class NewOneOff(Request):
    reason: PrintedReason
    customer: CustomerId
    amount: Amount
    currency: Currency = None
    description: Description = None
    now: Now = False

    def run(self, books: "Books", key: "IdempotencyKey | None" = None) -> "OneOff":
        return books.one_offs.charge(**asdict(self), idempotency_key=key)


class NewCredit(Request):
    """It needs a customer and an amount, or an invoice."""

    added_later = ("invoice", "line")

    reason: PrintedReason
    customer: Annotated[str | None, about("Whose. With an invoice it is not needed.", "ID")] = None
    amount: Annotated[
        str | None, about("Before tax. With an invoice, default: all that is left.", "AMOUNT")
    ] = None
    invoice: Annotated[str | None, about("Issue a credit note against this invoice.", "NUMBER")] = (
        None
    )
    line: Annotated[int | None, about("Only this line of the invoice.", "N")] = None
    currency: Currency = None
    description: Description = None
    now: Now = False

    def run(self, books: "Books", key: "IdempotencyKey | None" = None) -> "OneOff":
        return books.one_offs.credit(**asdict(self), idempotency_key=key)


class Withdrawal(Request):
    reason: Reason

    def run(self, books: "Books", one_off: int) -> "OneOff":
        return books.one_offs.withdraw(one_off, self.reason)


class NewGrant(Request):
    added_later = ("credits", "usage_only", "meters", "where", "priority", "children", "when_paid")

    reason: Reason
    customer: CustomerId
    amount: Annotated[str | None, about("Before tax. With credits, their price.", "AMOUNT")] = None
    currency: Currency = None
    description: Annotated[str | None, about("Its words on the invoice.")] = None
    start: Annotated[
        str | None,
        about("It pays for what happens from this. Default: where the open periods begin.", "TIME"),
    ] = None
    expires: Annotated[str | None, about("It pays for what happens before this.", "TIME")] = None
    free: Annotated[bool, about("Give it, with no invoice.")] = False
    carried_over: Annotated[bool, about("It was paid to another biller: no invoice.")] = False
    alert_below: Annotated[str | None, about("Default: a tenth of it.", "AMOUNT")] = None
    credits: Annotated[str | None, about("Its size in credits, and not in money.", "NUMBER")] = None
    usage_only: UsageOnly = None
    meters: Meters = None
    where: Where = None
    priority: Priority = None
    children: Children = None
    when_paid: Annotated[bool | None, about("It can be used only once its invoice is paid.")] = None

    def run(self, books: "Books", key: "IdempotencyKey | None" = None) -> "Grant":
        return books.prepaid.add(**asdict(self), idempotency_key=key)


class GrantRevocation(Request):
    reason: Reason

    def run(self, books: "Books", grant: int) -> "Grant":
        return books.prepaid.revoke(grant, self.reason)
