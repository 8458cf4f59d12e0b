"""The line that one price gives in one slice."""

from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from meterbook.accounts.terms import Terms
from meterbook.catalog.tiers import TierUse, tiers_added
from meterbook.core.decimals import ZERO, minus, trimmed
from meterbook.core.periods import Span, describe
from meterbook.rating.allowances import Pool, pool_of
from meterbook.rating.lines import OTHERS, DimensionUse, Line, LineRef
from meterbook.rating.usage import Cell, Usage, by_dimensions


def dated(words: str, terms: Terms, span: Span) -> str:
    if span == terms.whole_period:
        return words
    return f"{words}, {describe(span, ZoneInfo(terms.timezone))}"


class PricedSlice:
    """One price in one slice. It sees the whole period, so tiers and allowances never restart."""

    def __init__(
        self, terms: Terms, usage: Usage, place: int, number: int, cells: Sequence[Cell]
    ) -> None:
        self._terms, self._place, self._number, self._cells = terms, place, number, cells
        self._slice = terms.slices[place]
        self._price = price = self._slice.plan.prices[number]
        self._meter, self._usage = terms.meters[price.meter], usage[price.meter]
        self._model, self._is_level = price.price_model, self._meter.is_level

    def line(self) -> Line | None:
        """A plan may price dozens of models. Those that were not used stay off the invoice."""
        price = self._price
        if self._slice.plan.rates_zero_usage:
            line = self._line()
            return line if line.amount or line.breakdown or not price.where else None
        if price.where and not self._cells:
            return None
        line = self._line()
        return line if line.amount or line.quantity else None

    def lost_to_proration(self) -> Decimal:
        """How much less the line would be, had its price's allowance been whole."""
        included = self._price.included
        if self._is_level or not (self._cells and included) or included <= self._pool.size:
            return ZERO
        amounts = (
            self._counted(pool)[0] for pool in (self._pool, replace(self._pool, size=included))
        )
        return minus(*map(self._terms.currency.round, amounts))

    def _line(self) -> Line:
        terms, price, included = self._terms, self._price, self._price.included
        before, after = self._bounds(self._cells)
        if self._is_level:
            billable = after if included is None else max(ZERO, minus(after, included))
            amount = self._model.charge(billable) * terms.weight_of(self._slice)
            tiers = self._model.tiers_used(billable)
        else:
            amount, tiers = self._counted(self._pool)
            included = included and self._pool.size
        return Line(
            kind="usage",
            description=dated(self._words(), terms, self._slice.span),
            meter=price.meter,
            quantity=trimmed(minus(after, before)),
            amount=terms.currency.round(amount),
            model=price.model,
            unit_price=self._model.unit_price,
            per=self._model.per,
            included=included,
            tiers=tuple(tiers),
            breakdown=self._breakdown(),
            plan=self._slice.plan.name,
            ref=LineRef("usage", self._place, self._number).text,
        )

    @cached_property
    def _pool(self) -> Pool:
        return pool_of(self._terms, self._slice.plan, self._price)

    @cached_property
    def _running(self) -> list[Decimal]:
        """The quantity before each slice, and after the last."""
        return [self._quantity(self._cells, n) for n in range(len(self._terms.slices) + 1)]

    def _counted(self, pool: Pool) -> tuple[Fraction, list[TierUse]]:
        model, place = self._model, self._place
        billable = pool.beyond(self._running) if any(pool.drawing) else self._running
        if model.reprices_earlier_usage:
            part = self._part_of(billable if self._slice.plan.pools_included else self._running)
            return model.charge(billable[-1]) * part, model.tiers_used(billable[-1])
        before, after = billable[place : place + 2]
        amount = model.charge(after) - model.charge(before)
        amount += model.charge(ZERO) * self._terms.weight_of(self._slice)
        tiers = model.tiers_used(after)
        return amount, tiers_added(model.tiers_used(before), tiers) if place else tiers

    def _quantity(self, cells: Sequence[Cell], slices: int | None = None) -> Decimal:
        """The aggregate over the period's first `slices` slices, or over all of them."""
        within = cells if slices is None else [cell for cell in cells if cell[0] < slices]
        return self._usage.quantity(within, self._terms.whole_period.micros)

    def _bounds(self, cells: Sequence[Cell]) -> tuple[Decimal, Decimal]:
        if self._is_level:
            return ZERO, self._quantity(cells)
        if cells is self._cells:
            return self._running[self._place], self._running[self._place + 1]
        return self._quantity(cells, self._place), self._quantity(cells, self._place + 1)

    def _part_of(self, running: Sequence[Decimal]) -> Fraction:
        added = [minus(after, before) for before, after in pairwise(running)]
        if not running[-1] or min(added) < 0:
            return self._terms.weight_of(self._slice)
        return Fraction(added[self._place]) / Fraction(running[-1])

    def _breakdown(self) -> tuple[DimensionUse, ...]:
        if not self._meter.dimensions:
            return ()
        shown = {
            dimensions: own
            for dimensions, own in by_dimensions(self._cells).items()
            if self._is_level or (self._place, dimensions) in own
        }
        added = {dimensions: self._added(own) for dimensions, own in shown.items()}
        rest = list[Cell]()
        if (longest := self._meter.longest_breakdown) and len(added) > longest:
            by_size = sorted(added, key=lambda values: added[values].copy_abs(), reverse=True)
            for dimensions in by_size[longest:]:
                rest += shown[dimensions]
                del added[dimensions]
        uses = [DimensionUse(self._meter.named(values), its) for values, its in added.items()]
        if rest:
            others = dict.fromkeys(self._meter.dimensions, OTHERS)
            uses.append(DimensionUse({**others}, self._added(rest)))
        return tuple(uses)

    def _added(self, cells: Sequence[Cell]) -> Decimal:
        before, after = self._bounds(cells)
        return trimmed(minus(after, before))

    def _words(self) -> str:
        if self._price.description:
            return self._price.description
        what = self._meter.description or self._price.meter
        which = "; ".join(
            f"{key}: {', '.join(labels)}" for key, labels in self._price.where.items()
        )
        return f"{what} ({which})" if which else what
