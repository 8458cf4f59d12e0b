"""A payment, and whatever else settles a document without being one. None ever changes."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal

from msgspec import Struct
from sqlalchemy import Connection, select

from meterbook.accounts.account import NO_SUBSCRIPTION
from meterbook.core import codec
from meterbook.core.decimals import ZERO
from meterbook.ledger.journal import JournalEntry, Posting
from meterbook.storage import checked
from meterbook.storage.schema import decisions, payments

RECORDING = "payment.record"

# A failure takes back the payment that has its reference, if there is one. An application settles
# a document from the credit that is open on another, and moves no cash.
Kind = Literal["payment", "refund", "chargeback", "failure", "reversal", "application"]


class Payment(Struct, frozen=True, kw_only=True):
    id: int
    kind: Kind
    customer: str
    invoice: str  # the number that the document had at the time
    currency: str
    amount: Decimal  # the cash that came in; negative if it went out
    reference: str
    paid_at: datetime  # when the money moved
    recorded_at: datetime
    reason: str | None = None
    processor: str | None = None  # that reported it
    reverses: int | None = None
    applied: Decimal = ZERO  # the credit that moves from `source`
    source: str | None = None  # the first number of that document
    applies_to: str  # and of `invoice`

    @property
    def can_be_reversed(self) -> bool:
        return not (self.reverses or self.kind == "failure")

    def entries(self) -> Iterator[JournalEntry]:
        if not self.amount:
            return
        origin: Any = "reversal" if self.reverses else self.kind
        cash = Posting(
            document=f"payment {self.id}, for {self.invoice}",
            booked_at=self.recorded_at,
            customer=self.customer,
            subscription_id=NO_SUBSCRIPTION,
            account="cash",
            origin=origin,
            currency=self.currency,
            amount=self.amount,
            period_start=self.paid_at,
            period_end=self.paid_at,
        )
        yield JournalEntry.transfer(cash, "receivable")


def reversible(recorded: Sequence[Payment]) -> list[Payment]:
    """Of all those of an invoice, the ones that can still be taken back."""
    taken_back = {its.reverses for its in recorded}
    return [its for its in recorded if its.can_be_reversed and its.id not in taken_back]


def load(
    tx: Connection, *conditions: Any, customers: Collection[str] | None = None
) -> list[Payment]:
    return checked.load(tx, payments, Payment, *conditions, customers=customers)


def save(tx: Connection, payment: Payment) -> None:
    names = ("id", "customer", "applies_to", "reference", "source")
    row = {name: getattr(payment, name) for name in names}
    checked.put(tx, payments, [row | {"body": codec.encode(payment)}])


def as_recorded(tx: Connection) -> list[Payment]:
    """From the history."""
    query = select(decisions.c.detail).where(decisions.c.kind == RECORDING)
    return [codec.decode(detail, dict[str, Payment])["payment"] for detail in tx.scalars(query)]
