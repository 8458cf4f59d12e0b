"""Prepaid grants in the database, and what documents draw on them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace
from sqlalchemy import Connection, select

from meterbook.accounts.account import NO_SUBSCRIPTION
from meterbook.accounts.terms import Terms
from meterbook.core import codec
from meterbook.core.decimals import minus
from meterbook.credits import drawdown
from meterbook.credits.drawdown import Allocation, Charge, CreditGrant, Wallet
from meterbook.invoicing.documents.inputs import InvoiceInputs, Item
from meterbook.ledger.journal import JournalEntry, Posting
from meterbook.storage import checked
from meterbook.storage.schema import decisions, grants, shares

GRANTING = "prepaid.add"

# A customer, and a currency's code.
Holder = tuple[str, str]
# The instants at which each holder's grants start or expire.
Boundaries = dict[Holder, set[datetime]]


class Grant(CreditGrant, frozen=True, kw_only=True):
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


class Wallets(Struct):
    """Some customers' grants, as one document after another leaves them."""

    grants: dict[Holder, dict[int, Grant]]
    _changed: dict[Holder, dict[tuple[datetime, int, str], Allocation]]

    @classmethod
    def of(cls, held: Iterable[Grant]) -> "Wallets":
        by_holder: dict[Holder, dict[int, Grant]] = defaultdict(dict)
        for grant in held:
            by_holder[grant.holder][grant.id] = grant
        return cls(dict(by_holder), defaultdict(dict))

    def paying(self, tx: Connection, inputs: InvoiceInputs) -> InvoiceInputs:
        holder = inputs.heading.customer, inputs.heading.currency.code
        if holder not in self.grants:
            return inputs
        before = dict(self.grants[holder])
        wallet = self.pay(tx, holder, inputs.parts())
        refunds = (
            grant.refund(returned, "Refund of what went back to prepaid credit that had ended")
            for key, grant in self.grants[holder].items()
            if not grant.free and (returned := minus(grant.revoked, before[key].revoked))
        )
        return replace(inputs, wallet=wallet, items=(*inputs.items, *refunds))

    def pay(self, tx: Connection, holder: Holder, charges: Sequence[Charge]) -> Wallet | None:
        """Gives the wallet as it was before, if any grant has a part in the charges."""
        held = self.grants[holder]
        covered = any(grant.covers(charge.period) for grant in held.values() for charge in charges)
        if not (covered or any(charge.before for charge in charges)):
            return None
        known = _load_allocations(tx, holder, charges) | self._changed[holder]
        # A period that has been cut short may have left the time of a grant that paid ahead for it.
        if not (covered or any(charge.key in known for charge in charges)):
            return None
        before_grants = tuple(grant.for_a_document for grant in held.values())
        before = Wallet(
            before_grants, tuple(known.values()), returns_to_revoked=True, keeps_tax=True
        )
        after = drawdown.pay(before, charges)
        for grant in after.grants:
            held[grant.id] = replace(held[grant.id], **asdict(grant))
        self._changed[holder] |= {
            allocation.charge.key: allocation
            for allocation in after.allocations
            if allocation != known.get(allocation.charge.key)
        }
        return drawdown.at_stake(before, after, charges)

    def save(self, tx: Connection) -> None:
        save(tx, (grant for holder in self._changed for grant in self.grants[holder].values()))
        stored = [
            {
                "customer": customer,
                "currency": currency,
                "starts_at": start,
                "subscription_id": subscription_id,
                "plan": plan,
                "body": codec.encode(allocation),
            }
            for (customer, currency), changed in self._changed.items()
            for (start, subscription_id, plan), allocation in changed.items()
        ]
        checked.put(tx, shares, stored)


def _load_allocations(
    tx: Connection, holder: Holder, charges: Sequence[Charge]
) -> dict[tuple[datetime, int, str], Allocation]:
    which = [shares.c.customer == holder[0], shares.c.currency == holder[1]]
    # If anything may go back to a grant, any period may draw it.
    if all(charge.after >= charge.before and not charge.earned_before for charge in charges):
        which.append(shares.c.starts_at >= min(charge.period.start for charge in charges))
    return {
        allocation.charge.key: allocation
        for allocation in checked.load(tx, shares, Allocation, *which)
    }
