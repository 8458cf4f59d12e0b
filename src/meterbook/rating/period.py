"""`rate`: a period's fees, usage, discounts and minimum, before grants and tax."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts.terms import Slice, Terms
from meterbook.core.decimals import ZERO, minus, plain, total, trimmed
from meterbook.core.money import percent_of
from meterbook.rating.allowances import is_prorated
from meterbook.rating.lines import Line, LineRef
from meterbook.rating.usage import Cell, Usage
from meterbook.rating.usage_lines import PricedSlice, dated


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
        [*_fee_lines(terms, place), *filter(None, map(PricedSlice.line, prices))]
        for place, prices in enumerate(priced)
    ]
    prorated: dict[int, Decimal] = {}
    for places in _with_same_prices(terms):
        prorated |= _cap(terms, places, priced, by_slice)
    lines = [*chain(*by_slice), *_discount_lines(terms, by_slice)]
    lines += _minimum_line(terms, _sum(lines))
    unpriced = _needing_one(terms, usage, left_out)
    return Rating(tuple(lines), currency.round(_sum(lines)), unpriced, prorated)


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


def _sum(lines: Iterable[Line]) -> Decimal:
    return total(line.amount for line in lines)


def _fee_lines(terms: Terms, place: int) -> Iterator[Line]:
    part = terms.slices[place]
    plan, share = part.plan, terms.share_of(part)
    if plan.fee:
        yield Line(
            kind="fee",
            description=dated(plan.description or f"Fee for plan {plan.name}", terms, part.span),
            quantity=trimmed(share),
            unit_price=plan.fee,
            amount=terms.currency.round(Fraction(plan.fee) * share),
            plan=plan.name,
            ref=LineRef("fee", place).text,
        )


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


def _with_same_prices(terms: Terms) -> list[list[int]]:
    """The slices whose allowances are prorated, in groups that have one fee and the same prices."""
    groups: list[tuple[object, list[int]]] = []
    for place, part in enumerate(terms.slices):
        if is_prorated(part.plan) and part.span != terms.whole_period:
            same = part.plan.fee, [replace(price, description=None) for price in part.plan.prices]
            if (places := next((its for key, its in groups if key == same), None)) is None:
                groups.append((same, places := []))
            places.append(place)
    return [places for _, places in groups]


def _cap(
    terms: Terms,
    places: Sequence[int],
    priced: Sequence[Sequence[PricedSlice]],
    by_slice: Sequence[list[Line]],
) -> dict[int, Decimal]:
    """Add the lines that keep part of a period on a plan from costing more than the whole would.

    Gives what each slice then pays because its allowances are prorated.
    """
    lost = {
        n: total(priced_slice.lost_to_proration() for priced_slice in priced[n]) for n in places
    }
    if (in_all := total(lost.values())) <= 0:
        return {}
    last, lines = terms.slices[places[-1]], [line for n in places for line in by_slice[n]]
    most = _whole_period_cost(terms, last, lines, in_all)
    if (over := minus(_sum(lines), most)) > 0:
        weights = {place: amount for place, amount in lost.items() if amount > 0}
        for place, part in terms.currency.allocate(over, weights).items():
            words = f"Capped at the {most:,f} that a whole period on this plan would cost"
            words += ", before the discount" * bool(terms.discount_of(last))
            cap = Line(
                kind="discount",
                description=words,
                amount=minus(ZERO, part),
                ref=LineRef("cap", place).text,
            )
            by_slice[place].extend([cap] if part else [])
            lost[place] = minus(lost[place], part)
    return lost


def _whole_period_cost(terms: Terms, last: Slice, lines: Sequence[Line], lost: Decimal) -> Decimal:
    """What the usage would cost with the whole fee and allowances, before any discount."""
    usage = minus(_sum(line for line in lines if line.kind == "usage"), lost)
    cost = Fraction(total([usage, last.plan.fee or ZERO]))
    if last.plan.minimum and (not_discounted := 1 - Fraction(terms.discount_of(last)) / 100):
        cost = max(cost, Fraction(last.plan.minimum) / not_discounted)  # it holds after a discount
    return terms.currency.round(cost)


def _discount_lines(terms: Terms, by_slice: Sequence[Sequence[Line]]) -> Iterator[Line]:
    """One for each rate."""
    places = defaultdict(list)
    for place, part in enumerate(terms.slices):
        places[terms.discount_of(part)].append(place)
    for percent, its in places.items():
        discounted = _sum(line for place in its for line in by_slice[place])
        if off := terms.currency.round(-percent_of(discounted, percent)):
            words = f"Discount of {plain(percent)}%"
            if len(places) > 1:
                words += f" on {discounted:,f}"
            ref = LineRef.of_discount(its[0]).text
            yield Line(kind="discount", description=words, amount=off, ref=ref)
