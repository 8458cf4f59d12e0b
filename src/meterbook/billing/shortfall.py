"""One entry of the report on unbilled usage."""

from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal

from msgspec import Struct

from meterbook.catalog.terms import Terms
from meterbook.pricing.adjustments import differences, quantities
from meterbook.pricing.lines import Line

Reason = Literal[
    "pending",
    "held",
    "too_old",
    "waived",
    "backfill",
    "conflict",
    "unpriced",
    "unreadable",
    "unmetered",
    "no_subscription",
    "billed_elsewhere",
]


class Unbilled(Struct, frozen=True, kw_only=True):
    customer: str
    period_start: datetime | None = None  # None outside any period
    period: str | None = None
    reason: Reason
    amount: Decimal | None = None  # before tax; None where the terms give no price
    # What the period rates without it, and with it.
    before: Decimal | None = None
    after: Decimal | None = None
    currency: str | None = None
    events: int
    quantities: dict[str, Decimal] = {}
    detail: str | None = None

    @classmethod
    def within(cls, terms: Terms, reason: Reason, events: int, **more: Any) -> "Unbilled":
        return cls(
            customer=terms.customer,
            period_start=terms.period.start,
            period=terms.label,
            reason=reason,
            events=events,
            **more,
        )

    @classmethod
    def between(
        cls, terms: Terms, reason: Reason, events: int, lower: Sequence[Line], upper: Sequence[Line]
    ) -> "Unbilled":
        """What one rating of a period adds to another."""
        changes = differences(lower, upper)
        amount = terms.currency.total(line.amount for line in changes)
        more = {
            "amount": amount,
            "before": terms.currency.total(line.amount for line in lower),
            "after": terms.currency.total(line.amount for line in upper),
            "currency": terms.currency.code,
            "quantities": quantities(terms, changes),
        }
        return cls.within(terms, reason, events, **more)
