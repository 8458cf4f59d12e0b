"""A period's usage, sorted by the price that takes it."""

from collections import defaultdict

from meterbook.accounts.terms import Terms
from meterbook.rating.route import Base, Route
from meterbook.rating.routing import router_of
from meterbook.rating.usage import Cell, Usage


class RoutedUsage:
    def __init__(self, terms: Terms, usage: Usage) -> None:
        self.terms, self.usage, self.steps = terms, usage, terms.steps
        self.whole_period_micros = terms.whole_period.micros
        self.routers = [router_of(terms, place) for place in range(len(terms.slices))]
        # By slice, and then by route: its own usage.
        self._own = [defaultdict[Route, list[Cell]](list) for _ in terms.slices]
        self.without_a_price = defaultdict[str, list[Cell]](list)
        for name in terms.meters:
            priced = [name in part.plan.meters for part in terms.slices]
            for cell in usage[name].tallies:
                place, span = self.steps[cell[0]]
                if not priced[place]:
                    continue
                if route := self.routers[place].route(name, cell[1], span.start):
                    self._own[place][route].append(cell)
                else:
                    self.without_a_price[name].append(cell)

    def unpriced(self) -> dict[str, list[Cell]]:
        """By meter: the usage that needs a price, and that its own slice's plan has none for."""

        def needs_one(name: str, cell: Cell) -> bool:
            quantity = self.usage[name].quantity([cell], self.whole_period_micros)
            return bool(quantity) or self.terms.slices[self.slice_of(cell)].plan.rates_zero_usage

        return {
            name: needing
            for name, cells in self.without_a_price.items()
            if (needing := [cell for cell in cells if needs_one(name, cell)])
        }

    def slice_of(self, cell: Cell) -> int:
        return self.steps[cell[0]][0]

    def by_base(self, place: int) -> dict[Base, dict[Route, list[Cell]]]:
        """The whole period's usage that each price of a slice would take, since tiers count it."""
        part, found = self.terms.slices[place], defaultdict[Base, dict[Route, list[Cell]]](dict)
        for route, cells in self._own[place].items():
            found[route.base][route] = [*cells]
        for name in self._counted_over_the_period(place) if len(self.routers) > 1 else ():
            left_out = set(self.without_a_price.get(name, ()))
            for cell in self.usage[name].tallies:
                is_of_another = self.slice_of(cell) != place and cell not in left_out
                if is_of_another and (
                    here := self.routers[place].route(name, cell[1], part.span.start)
                ):
                    found[here.base].setdefault(here, []).append(cell)
        return found

    def _counted_over_the_period(self, place: int) -> list[str]:
        """A rate card's price for a sum has no need of other slices' usage."""
        part = self.terms.slices[place]
        tiered = {price.meter for price in part.plan.prices}
        tiered.update(
            name for override in part.overrides if override.tiers for name in override.meters
        )
        return [
            name
            for name in part.plan.meters
            if name in self.terms.meters
            and (name in tiered or not self.terms.meters[name].aggregator.is_additive)
        ]
