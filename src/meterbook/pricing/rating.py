"""`rate`: what a period costs, before credits and tax."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise
from zoneinfo import ZoneInfo

from msgspec import Struct

from meterbook.catalog.model import Price
from meterbook.catalog.terms import Terms
from meterbook.decimals import ZERO, minus, plain, trimmed
from meterbook.money import percent_of
from meterbook.periods import describe
from meterbook.pricing.lines import DimensionUse, Line, TierUse
from meterbook.pricing.models import charge, tiers_used
from meterbook.pricing.usage import Cell, Usage, by_dimensions


class Rating(Struct, frozen=True):
    lines: tuple[Line, ...]
    amount: Decimal
    # Usage that no price of its own slice's plan takes, by meter. It is in no line.
    unpriced: dict[str, list[Cell]]


def rate(terms: Terms, usage: Usage) -> Rating:
    currency = terms.currency
    unpriced = unpriced_cells(terms, usage)
    lines: list[Line] = []
    for place, one in enumerate(terms.slices):
        if one.plan.fee:
            lines.append(_fee_line(terms, place, one.plan.fee))
        lines += _usage_lines(terms, usage, unpriced, place)

    def so_far() -> Decimal:
        return currency.total(line.amount for line in lines)

    if terms.discount and (off := currency.round(-percent_of(so_far(), terms.discount))):
        words = f"Discount of {plain(terms.discount)}%"
        lines.append(Line(kind="discount", description=words, amount=off, ref="discount"))
    minimums = [
        Fraction(one.plan.minimum) * _share(terms, place)
        for place, one in enumerate(terms.slices)
        if one.plan.minimum is not None
    ]
    if minimums:
        least = currency.round(sum(minimums, Fraction()))
        if (short := minus(least, so_far())) > 0:
            words = f"Top-up to the minimum of {plain(least)}"
            lines.append(Line(kind="minimum", description=words, amount=short, ref="minimum"))
    return Rating(tuple(lines), so_far(), unpriced)


def unpriced_cells(terms: Terms, usage: Usage) -> dict[str, list[Cell]]:
    unpriced = defaultdict(list)
    for name, meter in terms.meters.items():
        for place, dimensions in usage[name].tallies:
            plan = terms.slices[place].plan
            named = meter.named(dimensions)
            if plan.price_for(name, named) is None and name in plan.meters:
                unpriced[name].append((place, dimensions))
    return dict(unpriced)


def _share(terms: Terms, place: int) -> Fraction:
    return Fraction(terms.slices[place].span.micros, terms.whole_period.micros)


def _dated(words: str, terms: Terms, place: int) -> str:
    span = terms.slices[place].span
    if span == terms.whole_period:
        return words
    return f"{words}, {describe(span, ZoneInfo(terms.timezone))}"


def _fee_line(terms: Terms, place: int, fee: Decimal) -> Line:
    plan, share = terms.slices[place].plan, _share(terms, place)
    return Line(
        kind="fee",
        description=_dated(plan.description or f"Fee for plan {plan.name}", terms, place),
        quantity=trimmed(share),
        unit_price=fee,
        amount=terms.currency.round(Fraction(fee) * share),
        plan=plan.name,
        ref=f"fee.{place}",
    )


def _usage_lines(
    terms: Terms, usage: Usage, unpriced: dict[str, list[Cell]], place: int
) -> Iterator[Line]:
    plan = terms.slices[place].plan
    routed: dict[int | None, list[Cell]] = defaultdict(list)
    for name in plan.meters:
        left_out = set(unpriced.get(name, ()))
        for cell in usage[name].tallies:
            if cell not in left_out:
                named = terms.meters[name].named(cell[1])
                routed[plan.price_for(name, named)].append(cell)
    for number, price in enumerate(plan.prices):
        line = _PricedSlice(terms, usage, place, price).line(routed[number], number)
        # A plan may price dozens of models. Those that were not used stay off the invoice.
        if line.amount or line.breakdown or not price.where:
            yield line


class _PricedSlice:
    """One price in one slice. It sees the whole period, so tiers and allowances never restart."""

    def __init__(self, terms: Terms, usage: Usage, place: int, price: Price) -> None:
        self._terms, self._place, self._price = terms, place, price
        self._meter, self._usage = terms.meters[price.meter], usage[price.meter]

    def line(self, cells: Sequence[Cell], number: int) -> Line:
        terms, price = self._terms, self._price
        before, after = self._bounds(cells)
        if self._meter.is_level or price.model == "volume":
            whole = self._quantity(cells)
            amount = charge(price, whole) * self._part_of(whole, cells)
            tiers = tiers_used(price, whole)
        else:
            amount = charge(price, after) - charge(price, before)
            amount += charge(price, ZERO) * self._weight()
            tiers = tiers_used(price, after)
            if self._place:
                tiers = tiers_added(tiers_used(price, before), tiers)
        return Line(
            kind="usage",
            description=_dated(self._words(), terms, self._place),
            meter=price.meter,
            quantity=trimmed(minus(after, before)),
            amount=terms.currency.round(amount),
            model=price.model,
            unit_price=None if price.tiers else price.price,
            per=price.size if price.model == "package" else price.per,
            included=price.included,
            tiers=tuple(tiers),
            breakdown=self._breakdown(cells),
            plan=terms.slices[self._place].plan.name,
            ref=f"usage.{self._place}.{number}",
        )

    def _quantity(self, cells: Sequence[Cell], slices: int | None = None) -> Decimal:
        """The aggregate over the period's first `slices` slices, or over all of them."""
        within = cells if slices is None else [cell for cell in cells if cell[0] < slices]
        return self._usage.quantity(within, self._terms.whole_period.micros)

    def _bounds(self, cells: Sequence[Cell]) -> tuple[Decimal, Decimal]:
        if self._meter.is_level:
            return ZERO, self._quantity(cells)
        return self._quantity(cells, self._place), self._quantity(cells, self._place + 1)

    def _weight(self) -> Fraction:
        return Fraction(self._terms.slices[self._place].span.micros, self._terms.period.micros)

    def _part_of(self, whole: Decimal, cells: Sequence[Cell]) -> Fraction:
        if self._meter.is_level or not whole:
            return self._weight()
        running = [self._quantity(cells, n) for n in range(len(self._terms.slices) + 1)]
        added = [minus(after, before) for before, after in pairwise(running)]
        if min(added) < 0:
            return self._weight()
        return Fraction(added[self._place]) / Fraction(whole)

    def _breakdown(self, cells: Sequence[Cell]) -> tuple[DimensionUse, ...]:
        if not self._meter.dimensions:
            return ()
        uses = []
        for dimensions, own in by_dimensions(cells).items():
            if self._meter.is_level or (self._place, dimensions) in own:
                before, after = self._bounds(own)
                named = self._meter.named(dimensions)
                uses.append(DimensionUse(named, trimmed(minus(after, before))))
        return tuple(uses)

    def _words(self) -> str:
        if self._price.description:
            return self._price.description
        what = self._meter.description or self._price.meter
        which = "; ".join(f"{key}: {', '.join(one)}" for key, one in self._price.where.items())
        return f"{what} ({which})" if which else what


def tiers_added(before: Sequence[TierUse], after: Sequence[TierUse]) -> list[TierUse]:
    """What each tier gained or lost. A flat amount shows where a tier was entered or left."""
    old, new = {use.up_to: use for use in before}, {use.up_to: use for use in after}
    changes = []
    for bound, use in {**old, **new}.items():
        unused = TierUse(bound, ZERO, use.unit_price, ZERO)
        was, now = old.get(bound, unused), new.get(bound, unused)
        quantity, flat = trimmed(minus(now.quantity, was.quantity)), minus(now.flat, was.flat)
        if quantity or flat:
            changes.append(TierUse(bound, quantity, use.unit_price, flat))
    return changes
