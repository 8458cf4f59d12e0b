"""The free units that a counted meter's usage draws on in one period."""

from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise

from msgspec import Struct

from meterbook.accounts.terms import Slice, Terms
from meterbook.catalog.model import Plan, Price
from meterbook.core.decimals import ZERO, minus, total, trimmed
from meterbook.core.periods import Span


class Pool(Struct, frozen=True):
    size: Decimal
    drawing: Sequence[bool]  # for each slice, whether its usage draws on the pool

    def beyond(self, running: Sequence[Decimal]) -> list[Decimal]:
        """From the quantity before each slice and after the last, to the part that is paid for."""
        inside, outside, billable = ZERO, ZERO, [ZERO]
        for draws, (before, after) in zip(self.drawing, pairwise(running), strict=True):
            if draws:
                inside = total([minus(after, before)], inside)
            else:
                outside = total([minus(after, before)], outside)
            billable.append(total([max(ZERO, minus(inside, self.size))], outside))
        return billable


def pool_of(terms: Terms, plan: Plan, price: Price) -> Pool:
    """What all the period's slices bring for the usage that this price takes."""
    if not plan.pools_included:
        return Pool(price.included or ZERO, [price.included is not None] * len(terms.slices))
    if price.included == 0:  # it draws on no other plan's allowance, but it never gives a credit
        return Pool(ZERO, [_included(part, price) == 0 for part in terms.slices])
    brought = [_brought(terms, part, price) for part in terms.slices]
    return Pool(trimmed(sum(brought, Fraction())), list(map(bool, brought)))


def is_prorated(plan: Plan) -> bool:
    return bool(plan.prorate_included and plan.fee)


def _included(part: Slice, price: Price) -> Decimal | None:
    return next(
        (other.included for other in part.plan.prices if other.is_for_same_usage(price)), None
    )


def _brought(terms: Terms, part: Slice, price: Price) -> Fraction:
    if not (included := _included(part, price)):
        return Fraction()
    to_come = Span(terms.period.end, terms.whole_period.end).micros if terms.goes_on else 0
    length = part.span.micros + (to_come if part is terms.slices[-1] else 0)
    if is_prorated(part.plan) and terms.meters[price.meter].aggregator.prorates_allowance:
        return Fraction(included) * Fraction(length, terms.whole_period.micros)
    return Fraction(included) * Fraction(length, terms.period.micros + to_come)
