"""One entry of the report on unbilled usage."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal

from msgspec import Struct

from meterbook.accounts.terms import Terms
from meterbook.core.decimals import minus
from meterbook.rating.adjustments import differences, quantities
from meterbook.rating.lines import Line
from meterbook.rating.routed_usage import RoutedUsage
from meterbook.rating.usage import MeterUsage, Usage

Reason = Literal[
    "pending",
    "held",
    "too_old",
    "waived",
    "backfill",
    "conflict",
    "unpriced",
    "unreadable",
    "not_in_plan",
    "filtered",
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
    # Whether these are whole events that nothing bills, and that the catalog does not exclude.
    unexpected: bool = False
    type: str | None = None  # of the events, if they are unmetered or filtered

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


def left_out(terms: Terms, usage: Usage, known: Usage | None = None) -> Iterator[Unbilled]:
    """The usage that has no price or cannot be read; with `known`, only what it adds to that.

    An event can feed several meters, so the count is that of the meter with most.
    """
    whole, events, amounts = terms.whole_period.micros, [], {}
    for name, cells in RoutedUsage(terms, usage).unpriced().items():
        before = known[name] if known else MeterUsage(usage[name].aggregator)
        earlier = [cell for cell in cells if cell in before.tallies]
        if added := minus(usage[name].quantity(cells, whole), before.quantity(earlier, whole)):
            amounts[name] = added
        if (more := usage[name].events(cells) - before.events(earlier)) or not known:
            events.append(more)
    if events:
        yield Unbilled.within(terms, "unpriced", max(events), quantities=amounts)
    unreadable = {
        name: count
        for name, meter_usage in usage.items()
        if (count := meter_usage.unreadable - (known[name].unreadable if known else 0))
    }
    if unreadable:
        detail = ", ".join(f"{count:,} for {name}" for name, count in unreadable.items())
        yield Unbilled.within(terms, "unreadable", max(unreadable.values()), detail=detail)
