"""`rate`: a period's fees, usage, discounts and minimum, before grants and tax."""

from decimal import Decimal
from fractions import Fraction
from itertools import chain

from msgspec import Struct

from meterbook.accounts.terms import Terms
from meterbook.core.decimals import minus, plain
from meterbook.rating.discounts import discount_lines
from meterbook.rating.lines import Line, LineRef, total_of
from meterbook.rating.proration import cap_proration, fee_lines
from meterbook.rating.routed_usage import RoutedUsage
from meterbook.rating.tax_categories import categorized
from meterbook.rating.usage import Cell, Usage
from meterbook.rating.usage_lines import PricedSlice, priced_slices


class Rating(Struct, frozen=True):
    lines: tuple[Line, ...]
    amount: Decimal
    # Usage that no price of its own slice's plan takes, by meter. It is in no line.
    unpriced: dict[str, list[Cell]]
    # By slice, before its discount: the usage that only a prorated allowance makes billable.
    prorated: dict[int, Decimal] = {}


def rate(terms: Terms, usage: Usage) -> Rating:
    currency, routed = terms.currency, RoutedUsage(terms, usage)
    priced = [priced_slices(routed, place) for place in range(len(terms.slices))]
    by_slice = [
        [*fee_lines(terms, place), *filter(None, map(PricedSlice.line, prices))]
        for place, prices in enumerate(priced)
    ]
    prorated = cap_proration(terms, priced, by_slice)
    lines = [*chain(*by_slice), *discount_lines(terms, by_slice)]
    lines += _minimum_line(terms, total_of(lines))
    lines = categorized(terms, lines)
    return Rating(tuple(lines), currency.round(total_of(lines)), routed.unpriced(), prorated)


def _minimum_line(terms: Terms, charged: Decimal) -> list[Line]:
    """The true-up, if the period comes to less than its plans' prorated minimums."""
    minimums = [
        Fraction(part.plan.minimum) * terms.share_of(part)
        for part in terms.slices
        if part.plan.minimum is not None
    ]
    least = terms.currency.round(sum(minimums, Fraction()))
    if not minimums or (shortfall := minus(least, charged)) <= 0:
        return []
    words = f"Top-up to the minimum of {plain(least)}"
    return [Line(kind="minimum", description=words, amount=shortfall, ref=LineRef("minimum").text)]
