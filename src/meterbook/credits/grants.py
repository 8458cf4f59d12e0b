"""Grants in the database."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from datetime import datetime
from decimal import Decimal
from typing import Any

from sqlalchemy import Connection, select

from meterbook.accounts.account import NO_SUBSCRIPTION, Account
from meterbook.accounts.terms import Terms
from meterbook.core import codec
from meterbook.credits.wallet import BilledSoFar, Charge, CreditGrant
from meterbook.invoicing.documents import advances
from meterbook.invoicing.documents.inputs import Item
from meterbook.ledger.journal import JournalEntry, Posting
from meterbook.rating.advance import billed_ahead
from meterbook.rating.months import Billed
from meterbook.storage import checked
from meterbook.storage.schema import decisions, grants

GRANTING = "prepaid.add"

# A customer, and a currency's code.
Holder = tuple[str, str]
# The instants at which each holder's grants start or expire.
Boundaries = dict[Holder, set[datetime]]


class Grant(CreditGrant, frozen=True, kw_only=True, omit_defaults=False):
    customer: str
    currency: str
    tax: Decimal | None  # the rate that it was sold at
    alert_below: Decimal
    added_at: datetime
    reason: str
    carried_over: bool = False
    invoice: str | None = None  # None for one that is free or carried over

    def opening_entries(self) -> list[JournalEntry]:
        """For money that another biller took. The seller's own ledger has the other side."""
        taken = Posting(
            document=f"grant {self.id}, carried over",
            booked_at=self.added_at,
            customer=self.customer,
            subscription_id=NO_SUBSCRIPTION,
            account="carried_over",
            origin="carried_over",
            currency=self.currency,
            amount=self.amount,
            period_start=self.added_at,
            period_end=self.added_at,
        )
        return [JournalEntry.transfer(taken, "deferred")] if self.carried_over else []

    def refund(self, amount: Decimal, words: str = "") -> Item:
        words = words or "Refund of unused prepaid credit"
        return Item("prepaid", self.id, words, amount.copy_negate(), self.tax)

    @property
    def holder(self) -> Holder:
        return self.customer, self.currency

    @property
    def for_a_document(self) -> CreditGrant:
        """Without what a document must not carry to the customer."""
        return CreditGrant(**{name: getattr(self, name) for name in CreditGrant.__struct_fields__})


def load(tx: Connection, *conditions: Any, customers: Collection[str] | None = None) -> list[Grant]:
    return checked.load(tx, grants, Grant, *conditions, customers=customers)


def boundaries(tx: Connection, customers: Collection[str] | None) -> Boundaries:
    found: Boundaries = defaultdict(set)
    for grant in load(tx, customers=customers):
        found[grant.holder].update(grant.boundaries)
    return found


def holder_of(terms: Terms) -> Holder:
    return terms.customer, terms.currency.code


def billed_so_far(tx: Connection, account: Account) -> BilledSoFar:
    name = account.customer.id
    fees = (
        charge
        for key, ahead in advances.load(tx, [name])[name].items()
        for charge in Charge.parts(key, ahead, Billed(), billed_ahead(ahead, ()))
    )
    return BilledSoFar(
        {own.key: own.progress.closed_through for own in account.subscriptions if own.progress},
        {BilledSoFar.name(charge): charge.after for charge in fees if charge.after},
    )


def as_granted(tx: Connection) -> list[Grant]:
    """From the history."""
    query = select(decisions.c.detail).where(decisions.c.kind == GRANTING)
    return [codec.decode(scalar, dict[str, Grant])["grant"] for scalar in tx.scalars(query)]


def save(tx: Connection, changed: Iterable[Grant]) -> None:
    stored = [
        {
            "id": grant.id,
            "customer": grant.customer,
            "lapses_at": grant.expires if grant.balance else None,
            "body": codec.encode(grant),
        }
        for grant in changed
    ]
    checked.put(tx, grants, stored)
