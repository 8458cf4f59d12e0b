"""The line that one price gives in one slice."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import cached_property, partial
from itertools import pairwise
from typing import TypeVar

from msgspec.structs import replace

from meterbook.catalog.tiers import TierUse, summed, tiers_added
from meterbook.core.decimals import ZERO, minus, total, trimmed
from meterbook.rating.allowances import Pool, pool_of
from meterbook.rating.lines import OTHERS, ChildShare, DimensionUse, Line, Transactions
from meterbook.rating.route import Base, Route
from meterbook.rating.routed_usage import RoutedUsage
from meterbook.rating.shares import shared_out
from meterbook.rating.unpooled import OwnCharge, charges_apart
from meterbook.rating.usage import Cell, Dimensions, by_dimensions

K = TypeVar("K")

_WHOLE = Fraction(1)


def priced_slices(routed: RoutedUsage, place: int) -> list["PricedSlice"]:
    """In the order of their lines."""
    prices, found = routed.terms.slices[place].plan.prices, routed.by_base(place)
    for number, price in enumerate(prices):
        if price.meter in routed.terms.meters and (base := Base(price.meter, number)) not in found:
            found[base] = {routed.routers[place].without_usage(base): []}
    routes = [(route, sharing) for sharing in found.values() for route in sharing]
    routes.sort(key=lambda pair: pair[0].order)
    return [PricedSlice(routed, place, route, _alike(route, sharing)) for route, sharing in routes]


def _alike(route: Route, sharing: Mapping[Route, list[Cell]]) -> Mapping[Route, list[Cell]]:
    """Usage that a factor makes free uses up no allowance, and reaches no tier."""
    if len(sharing) == 1 or route.unit_cost is not None:
        return sharing
    return {other: sharing[other] for other in sharing if bool(other.factor) == bool(route.factor)}


class PricedSlice:
    """One route in one slice. It sees the whole period, so tiers and allowances never restart.

    Where routes share a price's tiers or allowance, each pays for its share of the quantity.
    """

    def __init__(
        self, routed: RoutedUsage, place: int, route: Route, sharing: Mapping[Route, Sequence[Cell]]
    ) -> None:
        self._routed, self._terms, self._place, self._route = routed, routed.terms, place, route
        self._slice, self._price, self._model = routed.terms.slices[place], route.price, route.model
        self._meter, self._usage = (
            routed.terms.meters[route.base.meter],
            routed.usage[route.base.meter],
        )
        self._is_level = self._usage.aggregator.is_level
        self._own = self._cells = sharing[route]
        self._share = _WHOLE
        if len(sharing) > 1 and route.unit_cost is None:
            self._cells = [cell for cells in sharing.values() for cell in cells]
            whole = total(map(self._added, sharing.values()))
            self._share = Fraction(1, len(sharing))
            if whole:
                self._share = Fraction(self._added(self._own)) / Fraction(whole)

    def line(self) -> Line | None:
        """A plan may price dozens of models. Those that were not used stay off the invoice."""
        price = self._price
        if self._slice.plan.rates_zero_usage:
            line = self._line(*self._charge())
            return line if line.amount or line.breakdown or not price.where else None
        if price.where and not self._cells:
            return None
        quantity, amount, included, tiers = self._charge()
        is_billed = quantity or (amount and self._terms.currency.round(amount))
        return self._line(quantity, amount, included, tiers) if is_billed else None

    def lost_to_proration(self) -> Decimal:
        """How much less the line would be, had its price's allowance been whole."""
        included = self._price.included
        if self._is_level or not (self._cells and included) or included <= self._pool.size:
            return ZERO
        pools = self._pool, replace(self._pool, size=included)
        return minus(*(self._terms.currency.round(self._charged(pool)[0]) for pool in pools))

    def weights(self, key: Callable[[Dimensions], K]) -> dict[K, Fraction]:
        """By which to divide its line's amount between groups of its usage."""
        weights: dict[K, Fraction] = defaultdict(Fraction)
        for child, cells in self._usage.by_child(self._own).items():
            groups = defaultdict(list)
            for cell in cells:
                groups[key(cell[1])].append(cell)
            used = {group: Fraction(self._added(own)) for group, own in groups.items()}
            in_all = sum(used.values())
            rate = self._by_customer[child].amount / in_all if self._is_unpooled and in_all else 1
            for group, quantity in used.items():
                weights[group] += quantity * rate
        return weights if sum(weights.values()) else dict.fromkeys(weights, Fraction(1))

    def _line(
        self,
        quantity: Decimal,
        amount: Fraction,
        included: Decimal | None,
        tiers: tuple[TierUse, ...],
    ) -> Line:
        route = self._route
        return Line(
            kind="usage",
            description=route.words,
            meter=route.base.meter,
            quantity=quantity,
            amount=(rounded := self._terms.currency.round(amount)),
            shares=self._shares(rounded) if self._terms.children else (),
            credits=route.credit_rate and trimmed(amount / Fraction(route.credit_rate)),
            model=self._price.model,
            unit_price=route.unit_price,
            per=self._model.per,
            included=included,
            tiers=tiers,
            breakdown=self._breakdown() if route.breakdown_by else (),
            plan=self._slice.plan.name,
            group=route.group,
            transactions=self._transactions(),
            ref=route.ref,
        )

    def _charge(self) -> tuple[Decimal, Fraction, Decimal | None, tuple[TierUse, ...]]:
        """The line's quantity, exact amount, allowance and tiers."""
        terms, included, unit_cost = self._terms, self._price.included, self._route.unit_cost
        if unit_cost is not None and len(terms.slices) == 1:  # as most lines of a long invoice are
            quantity = self._usage.quantity(self._cells, self._routed.whole_period_micros)
            units, parts = quantity.as_integer_ratio()  # quicker than a product of fractions
            amount = Fraction(unit_cost.numerator * units, unit_cost.denominator * parts)
            return quantity, amount, None, ()
        before, after = self._bounds(self._cells)
        amount, tiers = self._charged(self._pool)
        if included and self._is_unpooled and "allowances" in terms.unpooled:
            included = trimmed(total(own.included for own in self._by_customer.values()))
        elif not self._is_level:
            included = included and self._pool.size
        quantity = trimmed(self._shared(minus(after, before)))
        return quantity, amount, included, tuple(map(self._as_paid, tiers))

    def _shares(self, amount: Decimal) -> tuple[ChildShare, ...]:
        by_child = self._usage.by_child(self._own)
        quantities = {child: self._added(cells) for child, cells in by_child.items()}
        weights: Mapping[str | None, Fraction | Decimal] = quantities
        if self._is_unpooled:
            weights = {child: self._by_customer[child].amount for child in quantities}
        return shared_out(self._terms.currency, amount, weights, quantities)

    def _transactions(self) -> Transactions | None:
        if not self._meter.volume:
            return None
        volume, routed = self._routed.usage[self._meter.volume], self._routed
        own = [cell for cell in self._own if routed.slice_of(cell) == self._place]
        in_all = volume.quantity([cell for cell in own if cell in volume.tallies], 1)
        return Transactions(self._usage.events(own), in_all)

    def _shared(self, quantity: Decimal) -> Decimal:
        return quantity if self._share == 1 else trimmed(Fraction(quantity) * self._share)

    def _as_paid(self, use: TierUse) -> TierUse:
        prices = map(self._route.multiplied, (use.unit_price, self._shared(use.flat)))
        return TierUse(use.up_to, self._shared(use.quantity), *prices)

    @cached_property
    def _pool(self) -> Pool:
        return pool_of(self._terms, self._slice.plan, self._price)

    @cached_property
    def _running(self) -> list[Decimal]:
        """The quantity before each slice, and after the last."""
        return self._running_of(self._cells)

    def _running_of(self, cells: Sequence[Cell]) -> list[Decimal]:
        return [self._quantity(cells, n) for n in range(len(self._terms.slices) + 1)]

    def _charged(self, pool: Pool) -> tuple[Fraction, Sequence[TierUse]]:
        if self._is_unpooled:
            charges = self._each_customer(pool).values()
            tiers = summed(use for own in charges for use in own.tiers)
            return sum((own.amount for own in charges), Fraction()), tiers
        amount, used = self._cost(self._billable(pool, self._running), self._running)
        return amount * self._share * Fraction(self._route.factor), used

    def _billable(self, pool: Pool, running: list[Decimal]) -> list[Decimal]:
        if self._is_level:
            included, whole = self._price.included, running[-1]
            return [whole if included is None else max(ZERO, minus(whole, included))]
        return pool.beyond(running) if any(pool.drawing) else running

    def _cost(
        self, billable: Sequence[Decimal], running: Sequence[Decimal]
    ) -> tuple[Fraction, Sequence[TierUse]]:
        model, place, weight = self._model, self._place, self._terms.weight_of(self._slice)
        if self._is_level:
            return model.charge(billable[-1]) * weight, model.tiers_used(billable[-1])
        if model.reprices_earlier_usage:
            part = self._part_of(billable if self._slice.plan.pools_included else running)
            return model.charge(billable[-1]) * part, model.tiers_used(billable[-1])
        before, after = billable[place : place + 2]
        amount = model.charge(after) - model.charge(before) + model.charge(ZERO) * weight
        tiers = model.tiers_used(after)
        return amount, tiers_added(model.tiers_used(before), tiers) if place else tiers

    @property
    def _is_unpooled(self) -> bool:
        apart = any(what != "credit" for what in self._terms.unpooled)
        return apart and self._route.unit_cost is None and bool(self._cells)

    @cached_property
    def _by_customer(self) -> dict[str | None, OwnCharge]:
        return self._each_customer(self._pool)

    def _each_customer(self, pool: Pool) -> dict[str | None, OwnCharge]:
        groups, own = self._usage.by_child(self._cells), self._usage.by_child(self._own)
        running = {child: self._running_of(cells) for child, cells in groups.items()}
        place = None if self._is_level else self._place
        billable = partial(self._billable, pool)
        found = charges_apart(self._terms.unpooled, running, billable, self._cost, place)
        for child, charge in found.items():
            share = Fraction(child in own)
            if self._cells is not self._own and (whole := self._added(groups[child])):
                share = Fraction(self._added(own.get(child, ()))) / Fraction(whole)
            found[child] = charge._replace(
                amount=charge.amount * share * Fraction(self._route.factor)
            )
        return found

    def _quantity(self, cells: Sequence[Cell], slices: int | None = None) -> Decimal:
        """The aggregate over the period's first `slices` slices, or over all of them."""
        within = (
            cells
            if slices is None
            else [cell for cell in cells if self._routed.slice_of(cell) < slices]
        )
        return self._usage.quantity(within, self._routed.whole_period_micros)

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
        kept = self._route.breakdown_by
        shown = {
            dimensions: own
            for dimensions, own in by_dimensions(self._own, kept).items()
            if self._is_level or self._place in map(self._routed.slice_of, own)
        }
        names = [self._meter.dimensions[n] for n in kept]
        added = {dimensions: self._added(own) for dimensions, own in shown.items()}
        rest = list[Cell]()
        if (longest := self._meter.longest_breakdown) and len(added) > longest:
            by_size = sorted(added, key=lambda values: added[values].copy_abs(), reverse=True)
            for dimensions in by_size[longest:]:
                rest += shown[dimensions]
                del added[dimensions]
        uses = [
            DimensionUse(dict(zip(names, values, strict=True)), its)
            for values, its in added.items()
        ]
        if rest:
            others = dict.fromkeys(names, OTHERS)
            uses.append(DimensionUse({**others}, self._added(rest)))
        return tuple(uses)

    def _added(self, cells: Sequence[Cell]) -> Decimal:
        before, after = self._bounds(cells)
        return trimmed(minus(after, before))
