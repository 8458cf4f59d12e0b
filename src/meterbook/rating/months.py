"""Splits a period's rating by when its usage happened: by month, and at other instants."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise
from zoneinfo import ZoneInfo

from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts.terms import Slice, Terms
from meterbook.catalog.credit_terms import CreditScope
from meterbook.core.decimals import ZERO, minus, negated, summed, total
from meterbook.core.instants import MICROSECOND
from meterbook.core.money import Currency
from meterbook.core.periods import Span, month_of, split
from meterbook.rating.discounts import after_discount
from meterbook.rating.lines import Line, in_categories, top_up_in, total_of
from meterbook.rating.period import rate
from meterbook.rating.usage import Usage

# Amounts by month, as in "2026-03", on the customer's clock.
Months = dict[str, Decimal]
# What a period had earned by each instant inside it at which a grant starts or expires.
Earned = dict[datetime, Decimal]


class ScopedUsage(Struct, frozen=True, omit_defaults=True):
    """What a period charges, after its discount, for the usage that just these scopes take."""

    scopes: tuple[CreditScope, ...]
    amount: Decimal
    earned: Earned = {}
    credits: Decimal = ZERO  # what it comes to in those, if they are all in credits
    credits_earned: Earned = {}
    is_unpooled: bool = False  # it is children's, and their parent's own credit is not for them
    categories: dict[str, Decimal] = {}  # the parts of it that are in tax categories of their own


class Billed(Struct, frozen=True, omit_defaults=True):
    amount: Decimal = ZERO
    earned: Earned = {}
    fees: dict[str, "Billed"] = {}  # the parts of it that are each plan's fee in advance
    scoped: tuple[ScopedUsage, ...] = ()  # and the parts that limited credit may pay
    top_up: Decimal = ZERO  # and the part that is a top-up to a minimum
    categories: dict[str, Decimal] = {}  # and those that are in tax categories of their own

    @classmethod
    def of(
        cls,
        lines: Sequence[Line],
        earned: Earned,
        fees: dict[str, "Billed"],
        scoped: tuple[ScopedUsage, ...],
    ) -> "Billed":
        return cls(total_of(lines), earned, fees, scoped, top_up_in(lines), in_categories(lines))

    def without_fees(self) -> "Billed":
        fees = self.fees.values()
        earned = {
            boundary: minus(amount, total(billed.earned[boundary] for billed in fees))
            for boundary, amount in self.earned.items()
        }
        amount = minus(self.amount, total(billed.amount for billed in fees))
        categories = summed(self.categories, *(negated(billed.categories) for billed in fees))
        return Billed(amount, earned, {}, self.scoped, self.top_up, categories)


def finer_slices(terms: Terms, boundaries: Collection[datetime]) -> list[tuple[int, Slice]]:
    """The steps split at `boundaries` and at months' ends, each with the place of its step."""
    zone = ZoneInfo(terms.timezone)
    return [
        (step, replace(terms.slices[place], span=Span(start, end)))
        for step, (place, span) in enumerate(terms.steps)
        for month in split(span, "month", zone)
        for start, end in pairwise(
            sorted({month.start, *filter(month.holds, boundaries), month.end})
        )
    ]


def by_month(
    terms: Terms, usage: Usage, amount: Decimal, boundaries: Collection[datetime] = ()
) -> Months:
    """`usage` is in the finer slices."""
    zone = ZoneInfo(terms.timezone)
    last = month_of(terms.period.end - MICROSECOND, zone)
    if month_of(terms.period.start, zone) == last:
        return {last: amount}
    earned: dict[str, Fraction] = defaultdict(Fraction)
    for span, part in _earned(terms, usage, amount, boundaries).items():
        earned[month_of(span.start, zone)] += part
    amounts = {
        month: terms.currency.round(amount) for month, amount in earned.items() if month != last
    }
    return amounts | {last: minus(amount, terms.currency.total(amounts.values()))}


def earned_by(
    terms: Terms, usage: Usage, amount: Decimal, boundaries: Collection[datetime]
) -> Earned:
    """`usage` is in the finer slices."""
    if not (inside := terms.inside(boundaries)):
        return {}
    parts = _earned(terms, usage, amount, inside)
    return {boundary: terms.currency.round(sum_until(boundary, parts)) for boundary in inside}


def sum_until(time: datetime, amounts: Mapping[Span, Fraction]) -> Fraction:
    """Of the spans that have ended by then."""
    return sum((amount for span, amount in amounts.items() if span.end <= time), Fraction())


def _earned(
    terms: Terms, usage: Usage, amount: Decimal, boundaries: Collection[datetime]
) -> dict[Span, Fraction]:
    """Each cut is treated as a change to the same plan. A minimum is spread by time."""
    slices = [part for _, part in finer_slices(terms, boundaries)]
    earned = {part.span: Fraction() for part in slices}
    for line in rate(replace(terms, slices=tuple(slices)), usage).lines:
        if line.slice is not None:
            part = slices[line.slice]
            earned[part.span] += after_discount(terms, part, line.amount)
    rest = Fraction(amount) - sum(earned.values())
    return {part.span: earned[part.span] + rest * terms.weight_of(part) for part in slices}


def added(before: Months, after: Months) -> Months:
    changes = {key: minus(after.get(key, ZERO), before.get(key, ZERO)) for key in after | before}
    return {month: change for month, change in changes.items() if change}


def spread(amount: Decimal, over: Months, currency: Currency) -> Months:
    """In proportion to the months that earned anything."""
    *others, last = [month for month, earned in over.items() if earned > 0] or [*over][-1:]
    whole = sum(Fraction(over[month]) for month in (*others, last))
    parts = {
        other: currency.round(Fraction(amount) * Fraction(over[other]) / whole) for other in others
    }
    return parts | {last: minus(amount, currency.total(parts.values()))}
