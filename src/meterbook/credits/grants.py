"""Grants in the database."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime
from decimal import Decimal
from fractions import Fraction
from typing import Any

from msgspec.structs import replace
from sqlalchemy import ColumnElement, Connection, select

from meterbook.accounts.account import NO_SUBSCRIPTION, Account
from meterbook.accounts.commitments.steps import Step, steps_of
from meterbook.accounts.terms import Terms
from meterbook.catalog.credit_terms import CreditScope
from meterbook.catalog.model import Catalog
from meterbook.core import codec
from meterbook.core.decimals import ZERO, minus, total
from meterbook.core.errors import NotFound
from meterbook.core.instants import FOREVER
from meterbook.core.money import Currency
from meterbook.core.tax import Tax
from meterbook.credits.wallet import BilledSoFar, Charge, CreditGrant
from meterbook.invoicing.documents import advances
from meterbook.invoicing.documents.inputs import Item
from meterbook.ledger.journal import JournalEntry, Posting
from meterbook.rating.advance import billed_ahead
from meterbook.rating.months import Billed
from meterbook.rating.recurring_credit import credits_of
from meterbook.storage import checked, rows
from meterbook.storage.schema import decisions, grants

GRANTING, REVOKING = "prepaid.add", "prepaid.revoke"
LOW_PERCENT = Decimal(10)  # of a grant; below that it runs low, unless it has a mark of its own
OF_COMMITMENTS = grants.c.commitment.is_not(None)

# A customer, and a currency's code.
Holder = tuple[str, str]


class Grant(CreditGrant, frozen=True, kw_only=True, omit_defaults=False):
    customer: str
    currency: str
    tax: Tax  # that it was sold with
    included_tax: tuple[Decimal, ...] = ()  # at each rate, where its price is `cost` and these
    alert_below: Decimal
    added_at: datetime
    reason: str
    carried_over: bool = False
    is_automatic: bool = False  # it was sold because the balance was low
    when_paid: bool = False  # it can be used only while nothing is open of its invoice
    invoice: str | None = None  # None for one that is free or carried over
    # On a commitment's first step: what its instalments have come to, and the date of the last.
    invoiced: Decimal = ZERO
    invoiced_through: datetime | None = None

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
            amount=self.amount if self.cost is None else self.cost,
            period_start=self.added_at,
            period_end=self.added_at,
        )
        return [JournalEntry.transfer(taken, "deferred")] if self.carried_over else []

    def refund(self, amount: Decimal, words: str = "") -> Item:
        words = words or "Refund of unused prepaid credit"
        return Item("prepaid", self.id, words, amount.copy_negate(), self.tax)

    def refund_since(self, before: "Grant") -> Item | None:
        """For what has been revoked since then, or is revoked no longer."""
        currency = Currency.of(self.currency)
        amount = minus(self.revoked_worth(currency), before.revoked_worth(currency))
        taxes = tuple(map(minus, before._revoked_tax(currency), self._revoked_tax(currency)))
        return replace(self.refund(amount), tax_amounts=taxes) if amount or any(taxes) else None

    def _revoked_tax(self, currency: Currency) -> Iterable[Decimal]:
        used = total([self.drawn, self.refunded])
        ends = (self._tax_in(part, currency) for part in (total([used, self.revoked]), used))
        return map(minus, *ends)

    def _tax_in(self, part: Decimal, currency: Currency) -> Iterable[Decimal]:
        """What the first part of it was sold for, less its `worth`."""
        if not any(self.included_tax):
            return self.included_tax
        price = Fraction(total(self.included_tax, self.cost or ZERO)) / Fraction(self.amount)
        tax = minus(currency.round(price * Fraction(part)), self.worth(part, currency))
        return currency.allocate(tax, dict(enumerate(self.included_tax))).values()

    @property
    def is_by_hand(self) -> bool:
        """Whether a person added it. Any other follows from the customer's terms."""
        return self.subscription_id is None and self.step is None

    @property
    def can_expire(self) -> bool:
        return not (self.is_postpaid or self.awaits_payment)

    @property
    def unit(self) -> str:
        return "credits" if self.in_credits else self.currency

    @property
    def holder(self) -> Holder:
        return self.customer, self.currency

    @property
    def for_a_document(self) -> CreditGrant:
        """Without what a document must not carry to the customer."""
        return CreditGrant(**{name: getattr(self, name) for name in CreditGrant.__struct_fields__})


def load(tx: Connection, *conditions: Any, customers: Collection[str] | None = None) -> list[Grant]:
    return checked.load(tx, grants, Grant, *conditions, customers=customers)


def find(tx: Connection, grant: int) -> Grant:
    if not (rows.is_id(grant) and (found := load(tx, grants.c.id == grant))):
        raise NotFound(f"there is no grant {grant}; `meterbook prepaid list` shows them")
    return found[0]


def of_commitments(tx: Connection, accounts: Mapping[str, Account]) -> dict[str, list[Grant]]:
    """By customer, for all who have a commitment or have had one."""
    found = {name: list[Grant]() for name, its in accounts.items() if its.customer.commitments}
    for grant in load(tx, OF_COMMITMENTS, customers=accounts):
        found.setdefault(grant.customer, []).append(grant)
    return found


def since(time: datetime) -> ColumnElement[bool]:
    """Leaves out the plans' credit that had ended by then, of which each period adds one."""
    return grants.c.recurring_until.is_(None) | (grants.c.recurring_until > time)


class Limits:
    """Where some customers' grants begin, end and are limited. Periods are divided by these."""

    def __init__(self, tx: Connection, catalog: Catalog, accounts: Mapping[str, Account]) -> None:
        self._held = defaultdict[Holder, list[Grant]](list)
        self._steps = defaultdict[Holder, list[Step]](list)
        self._scopes = defaultdict[Holder, dict[CreditScope, datetime]](dict)
        spans = (own.open_span for account in accounts.values() for own in account.subscriptions)
        first = min((span.start for span in spans if span.micros > 0), default=FOREVER)
        for grant in load(tx, since(first), ~OF_COMMITMENTS, customers=accounts):
            self._held[grant.holder].append(grant)
        for name, account in accounts.items():
            for step in steps_of(catalog, account):
                self._steps[name, step.currency.code].append(step)

    def boundaries(self, terms: Terms) -> set[datetime]:
        held, steps = self._held.get(holder := holder_of(terms), ()), self._steps.get(holder, ())
        edges = {at for step in steps for at in (step.span.start, step.span.end)}
        return edges.union(*(grant.boundaries for grant in held))

    def with_scopes(self, terms: Terms) -> Terms:
        """Give it a subscription's open periods in order: each leaves credit for those after it."""
        held, coming = self._held.get(holder := holder_of(terms), ()), self._scopes[holder]
        scopes = [grant.scope for grant in held if grant.scope and grant.covers(terms.period)]
        for step in self._steps.get(holder, ()):
            scopes += step.commitment.scopes if step.span.overlaps(terms.period) else ()
        scopes += (scope for scope, until in coming.items() if until > terms.period.start)
        for kind in credits_of(terms):
            coming[kind.scope] = max(kind.expires, coming.get(kind.scope, kind.expires))
        own = set(terms.scopes)
        others = tuple(dict.fromkeys(scope for scope in scopes if scope not in own))
        return replace(terms, grant_scopes=others) if others else terms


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
            "lapses_at": grant.expires if grant.balance and grant.can_expire else None,
            "recurring_until": None if grant.subscription_id is None else grant.expires,
            "commitment": grant.step and grant.step.name,
            "body": codec.encode(grant),
        }
        for grant in changed
    ]
    checked.put(tx, grants, stored)
