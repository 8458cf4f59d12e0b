"""`rate`: a period's fees, usage, discounts and minimum, before grants and tax."""

from collections import defaultdict
from decimal import Decimal
from fractions import Fraction
from itertools import chain

from msgspec import Struct

from meterbook.accounts.terms import Terms
from meterbook.core.decimals import minus, plain
from meterbook.rating.discounts import discount_lines
from meterbook.rating.lines import Line, LineRef, total_of
from meterbook.rating.proration import cap_proration, fee_lines
from meterbook.rating.usage import Cell, Usage
from meterbook.rating.usage_lines import PricedSlice


class Rating(Struct, frozen=True):
    lines: tuple[Line, ...]
    amount: Decimal
    # Usage that no price of its own slice's plan takes, by meter. It is in no line.
    unpriced: dict[str, list[Cell]]
    # By slice, before its discount: the usage that only a prorated allowance makes billable.
    prorated: dict[int, Decimal] = {}


def rate(terms: Terms, usage: Usage) -> Rating:
    currency, left_out = terms.currency, _cells_without_a_price(terms, usage)
    priced = [_priced(terms, usage, left_out, place) for place in range(len(terms.slices))]
    by_slice = [
        [*fee_lines(terms, place), *filter(None, map(PricedSlice.line, prices))]
        for place, prices in enumerate(priced)
    ]
    prorated = cap_proration(terms, priced, by_slice)
    lines = [*chain(*by_slice), *discount_lines(terms, by_slice)]
    lines += _minimum_line(terms, total_of(lines))
    unpriced = _needing_one(terms, usage, left_out)
    return Rating(tuple(lines), currency.round(total_of(lines)), unpriced, prorated)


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


def unpriced_cells(terms: Terms, usage: Usage) -> dict[str, list[Cell]]:
    return _needing_one(terms, usage, _cells_without_a_price(terms, usage))


def _cells_without_a_price(terms: Terms, usage: Usage) -> dict[str, list[Cell]]:
    found = defaultdict(list)
    for name, meter in terms.meters.items():
        for place, dimensions in usage[name].tallies:
            plan = terms.slices[place].plan
            if plan.price_for(name, meter.named(dimensions)) is None and name in plan.meters:
                found[name].append((place, dimensions))
    return dict(found)


def _needing_one(
    terms: Terms, usage: Usage, without_a_price: dict[str, list[Cell]]
) -> dict[str, list[Cell]]:
    def needs_one(name: str, cell: Cell) -> bool:
        quantity = usage[name].quantity([cell], terms.whole_period.micros)
        return bool(quantity) or terms.slices[cell[0]].plan.rates_zero_usage

    return {
        name: needing
        for name, cells in without_a_price.items()
        if (needing := [cell for cell in cells if needs_one(name, cell)])
    }


def _priced(
    terms: Terms, usage: Usage, left_out: dict[str, list[Cell]], place: int
) -> list[PricedSlice]:
    """Each of the slice's prices, with the whole period's usage that it would take."""
    plan = terms.slices[place].plan
    routed: dict[int | None, list[Cell]] = defaultdict(list)
    for name in plan.meters:
        unpriced = set(left_out.get(name, ()))
        for cell in usage[name].tallies:
            if cell not in unpriced:
                routed[plan.price_for(name, terms.meters[name].named(cell[1]))].append(cell)
    return [PricedSlice(terms, usage, place, n, routed[n]) for n in range(len(plan.prices))]
