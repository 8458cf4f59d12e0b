"""Requests that edit a customer's commitments."""

from typing import TYPE_CHECKING, Annotated, Literal

from meterbook.operations.accounts import AccountEdit
from meterbook.operations.contracts import Children, Currency, Meters, Priority, UsageOnly, Where
from meterbook.operations.request import about

if TYPE_CHECKING:
    from meterbook.accounts.editing.edits import Edited
    from meterbook.books import Books
    from meterbook.invoicing.idempotency import IdempotencyKey


class CommitmentRemoval(AccountEdit, kw_only=True):
    name: Annotated[str | None, about("Which one, if they have several.", "NAME")] = None

    def run(self, books: "Books", key: "IdempotencyKey | None" = None) -> "Edited":
        return books.commitments.remove(**self.arguments(key))


class CommitmentChange(AccountEdit, kw_only=True):
    """What is left out stays as it is, and empty text clears."""

    name: Annotated[
        str | None, about("Its name, which is needed if they have several.", "NAME")
    ] = None
    start: Annotated[str | None, about("It covers what happens from this.", "TIME")] = None
    end: Annotated[str | None, about("It covers what happens before this.", "TIME")] = None
    amount: Annotated[
        list[str] | str | None, about("Before tax. Several make a ramp.", "AMOUNT")
    ] = None
    credits: Annotated[list[str] | str | None, about("In place of an amount.", "NUMBER")] = None
    per: Annotated[str | None, about("The time that each amount is for.", "month|quarter|year")] = (
        None
    )
    price: Annotated[str | None, about("What it costs in all. Default: its amount.", "AMOUNT")] = (
        None
    )
    invoice: Annotated[
        Literal["upfront", "monthly", "quarterly", "yearly", "as_used"] | None,
        about("upfront, monthly, quarterly or yearly; or as_used, with a true-up.", "WHEN"),
    ] = None
    instalments: Annotated[
        dict[str, str] | None, about("An invoice for it, on a day of its own.", "DATE=AMOUNT")
    ] = None
    overage: Annotated[
        str | None, about("The price of usage beyond it, as in 120% of the usual.", "PERCENT")
    ] = None
    rollover: Annotated[str | None, about("So much of it may roll over.", "PERCENT")] = None
    currency: Currency = None
    usage_only: UsageOnly = None
    meters: Meters = None
    where: Where = None
    children: Children = None
    priority: Priority = None

    def run(self, books: "Books", key: "IdempotencyKey | None" = None) -> "Edited":
        return books.commitments.change(**self.arguments(key))


class NewCommitment(CommitmentChange, kw_only=True):
    """It needs a start, an end, and an amount or credits."""

    def run(self, books: "Books", key: "IdempotencyKey | None" = None) -> "Edited":
        return books.commitments.add(**self.arguments(key))
