"""Splits a period's rating among the calendar months that its usage happened in."""

from collections import defaultdict
from decimal import Decimal
from fractions import Fraction
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from meterbook.catalog.terms import Slice, Terms
from meterbook.decimals import ZERO, minus
from meterbook.money import Currency, percent_of
from meterbook.periods import month_of, split
from meterbook.pricing.rating import rate
from meterbook.pricing.usage import Usage

# Amounts by month, as in "2026-03", on the customer's clock.
Months = dict[str, Decimal]


def monthly_slices(terms: Terms) -> list[tuple[int, Slice]]:
    """The slices cut again where a month ends, each with the place of the one it is part of."""
    zone = ZoneInfo(terms.timezone)
    return [
        (place, replace(one, span=part))
        for place, one in enumerate(terms.slices)
        for part in split(one.span, "month", zone)
    ]


def by_month(terms: Terms, monthly_usage: Usage, amount: Decimal) -> Months:
    """A month's end is treated as a change to the same plan. A minimum is spread by time."""
    zone, slices = ZoneInfo(terms.timezone), [one for _, one in monthly_slices(terms)]
    months = [month_of(one.span.start, zone) for one in slices]
    if months[0] == months[-1]:
        return {months[0]: amount}
    earned: dict[str, Fraction] = defaultdict(Fraction)
    for line in rate(replace(terms, slices=tuple(slices)), monthly_usage).lines:
        if line.slice is not None:
            discount = percent_of(line.amount, terms.discount_of(slices[line.slice]))
            earned[months[line.slice]] += Fraction(line.amount) - discount
    rest = Fraction(amount) - sum(earned.values())
    for month, one in zip(months, slices, strict=True):
        earned[month] += rest * Fraction(one.span.micros, terms.period.micros)
    amounts = {
        month: terms.currency.round(earned[month]) for month in months if month != months[-1]
    }
    return amounts | {months[-1]: minus(amount, terms.currency.total(amounts.values()))}


def added(before: Months, after: Months) -> Months:
    changes = {one: minus(after.get(one, ZERO), before.get(one, ZERO)) for one in after | before}
    return {month: change for month, change in changes.items() if change}


def spread(amount: Decimal, over: Months, currency: Currency) -> Months:
    """In proportion to the months that earned anything."""
    *others, last = [month for month, earned in over.items() if earned > 0] or over
    whole = sum(Fraction(over[month]) for month in (*others, last))
    parts = {it: currency.round(Fraction(amount) * Fraction(over[it]) / whole) for it in others}
    return parts | {last: minus(amount, currency.total(parts.values()))}
