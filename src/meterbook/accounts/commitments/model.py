"""A commitment, as the catalog gives it."""

from collections.abc import Iterable
from datetime import datetime
from decimal import Decimal
from typing import Literal

from msgspec import Struct

from meterbook.catalog.credit_terms import USUAL_PRIORITY, CreditScope
from meterbook.core.periods import Span

Per = Literal["month", "quarter", "year"]
Invoicing = Literal["upfront", "monthly", "quarterly", "yearly", "as_used"]


class Instalment(Struct, frozen=True, order=True):
    at: datetime
    amount: Decimal


class Commitment(Struct, frozen=True, kw_only=True):
    name: str
    start: datetime
    end: datetime
    amounts: tuple[Decimal, ...]  # one for every step, or a ramp; in credits, if its scope is
    per: Per | None = None  # the length of a step; None makes the whole term one
    price: Decimal | None = None  # of all its steps together, where that is not their amount
    invoice: Invoicing = "upfront"
    instalments: tuple[Instalment, ...] = ()  # in place of `invoice`
    overage: Decimal | None = None  # what usage beyond it costs, in percent of the usual price
    rollover: Decimal | None = None  # the most that rolls over, in percent of a step's amount
    scope: CreditScope | None = None
    priority: int = USUAL_PRIORITY
    currency: str | None = None  # None is that of the customer's subscriptions

    @property
    def span(self) -> Span:
        return Span(self.start, self.end)

    @property
    def is_postpaid(self) -> bool:
        return self.invoice == "as_used"

    @property
    def in_credits(self) -> bool:
        return bool(self.scope and self.scope.in_credits)

    @property
    def scopes(self) -> tuple[CreditScope, ...]:
        """By which a period's usage must be divided. Overage is never charged on a fee."""
        if self.scope is None:
            return () if self.overage is None else (CreditScope(),)
        return (self.scope,)


def in_order(commitments: Iterable[Commitment]) -> tuple[Commitment, ...]:
    return tuple(sorted(commitments, key=lambda commitment: (commitment.start, commitment.name)))
