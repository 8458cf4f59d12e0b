"""Which price some usage pays, and what multiplies that price."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

from meterbook.accounts.overrides import Override
from meterbook.accounts.terms import Terms
from meterbook.catalog.model import Plan
from meterbook.core import codec
from meterbook.core.instants import EPOCH
from meterbook.rating.route import Base, Choices, Route
from meterbook.rating.usage import Dimensions

_MOST_REMEMBERED = 50_000  # combinations of dimensions, in one router


def price_of(
    plan: Plan,
    overrides: Sequence[Override],
    meter: str,
    named: Mapping[str, str | None],
    at: datetime,
    zone: ZoneInfo,
    is_used: bool = True,
) -> tuple[Base, Choices, int | None] | None:
    """With its factors and its override. A plan's own prices come before its rate cards."""
    place = plan.price_for(meter, named)
    base = Base(meter, place) if place is not None else _on_card(plan, meter, named, at, zone)
    override = next((n for n, own in enumerate(overrides) if own.applies_to(meter, named)), None)
    if place is None and override is not None and overrides[override].discount is None:
        base = base._replace(rate=None, override_place=override)
    elif place is None and base.rate is None:
        return None
    chosen = []
    for number, multiplier in enumerate(plan.multipliers):
        # Without usage, there is no value to choose a factor by.
        if multiplier.applies_to(meter, named) and (is_used or not multiplier.by):
            if (choice := multiplier.choice_for(named)) is None:
                return None
            chosen += [(number, choice)] * (multiplier.times[choice] != 1)
    return base, tuple(chosen), override


def _on_card(
    plan: Plan, meter: str, named: Mapping[str, str | None], at: datetime, zone: ZoneInfo
) -> Base:
    """With no rate if none has a price, and then with the first card that has the meter."""
    cards = [(n, card) for n, card in enumerate(plan.rate_cards) if meter in card.per]
    for place, card in cards:
        if rate := card.table.rate(meter, card.values_in(named), at, zone):
            return Base(meter, None, place, None if rate.price is None else rate)
    return Base(meter, None, cards[0][0] if cards else None)


class Router:
    """For one slice."""

    def __init__(self, terms: Terms, place: int) -> None:
        self._terms, self._place, self._zone = terms, place, ZoneInfo(terms.timezone)
        self._routes: dict[tuple[Base, Choices, int | None], Route] = {}
        self._known: dict[tuple[str, Dimensions, datetime], Route | None] = {}

    def route(self, meter: str, values: Dimensions, at: datetime) -> Route | None:
        """None if the usage has no price."""
        try:
            return self._known[meter, values, at]
        except KeyError:
            if len(self._known) > _MOST_REMEMBERED:
                self._known = {}
            found = self._known[meter, values, at] = self._find(meter, values, at)
            return found

    def without_usage(self, base: Base) -> Route:
        """For one of the plan's own prices, which may cost something even so."""
        values = (None,) * len(self._terms.meters[base.meter].dimensions)
        route = self._find(base.meter, values, EPOCH, is_used=False)
        return route if route and route.base == base else self._route(base, (), None)

    def _find(
        self, meter: str, values: Dimensions, at: datetime, is_used: bool = True
    ) -> Route | None:
        named = self._terms.meters[meter].named(values)
        part = self._terms.slices[self._place]
        found = price_of(part.plan, part.overrides, meter, named, at, self._zone, is_used)
        return found and self._route(*found)

    def _route(self, base: Base, choices: Choices, override: int | None) -> Route:
        if (known := self._routes.get(key := (base, choices, override))) is None:
            known = self._routes.setdefault(key, Route(self._terms, self._place, *key))
        return known


class _SameSlice:
    """Equal where a router would be. A plan is compared by identity, which is quick."""

    def __init__(self, terms: Terms, place: int) -> None:
        self.terms, self.place, part = terms, place, terms.slices[place]
        meters = [(name, id(meter)) for name, meter in terms.meters.items()]
        time = part.span, terms.whole_period, terms.timezone
        self._key = id(part.plan), place, codec.encode(part.overrides), *time, *meters

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _SameSlice) and self._key == other._key


def router_of(terms: Terms, place: int) -> Router:
    """Most customers of a plan have the same slices, and so can share what is worked out."""
    return _router_of(_SameSlice(terms, place))


@lru_cache(maxsize=16)
def _router_of(part: _SameSlice) -> Router:
    return Router(part.terms, part.place)
