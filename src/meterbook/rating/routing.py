"""Which price some usage pays, and what multiplies that price."""

from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from functools import reduce
from typing import NamedTuple
from zoneinfo import ZoneInfo

from xxhash import xxh3_64_intdigest

from meterbook.accounts.overrides import Override
from meterbook.accounts.terms import Terms
from meterbook.catalog.model import Price
from meterbook.catalog.multipliers import Multiplier
from meterbook.catalog.rate_cards.card import RateCard
from meterbook.catalog.rate_cards.table import Rate
from meterbook.catalog.values import Filter
from meterbook.core import codec
from meterbook.core.decimals import EXACT
from meterbook.core.instants import EPOCH
from meterbook.rating.lines import LineRef
from meterbook.rating.usage import Dimensions


class Base(NamedTuple):
    """A price before multipliers. All the usage that it takes shares its tiers and allowance."""

    meter: str
    price_place: int | None = None  # in the plan's `prices`
    card_place: int | None = None  # in its `rate_cards`
    rate: Rate | None = None  # the card's
    override_place: int | None = None  # where an override has a price that is not the plan's own


class Route(NamedTuple):
    """Usage with one route has one line in a slice."""

    base: Base
    # Each multiplier's place, the plan's and then the card's, with its choice of factor.
    multipliers: tuple[tuple[int, str], ...] = ()
    override_place: int | None = None


class Router:
    """For one slice. A plan's own prices come first, and then each of its rate cards."""

    def __init__(self, terms: Terms, place: int) -> None:
        self._meters, self._place, self._zone = terms.meters, place, ZoneInfo(terms.timezone)
        self._plan, self._overrides = terms.slices[place].plan, terms.slices[place].overrides
        self._is_plain = not (self._plan.rate_cards or self._plan.multipliers or self._overrides)

    def route(self, meter: str, values: Dimensions, at: datetime) -> Route | None:
        """None if the usage has no price."""
        named = self._meters[meter].named(values)
        place = self._plan.price_for(meter, named)
        if self._is_plain:
            return None if place is None else Route(Base(meter, place))
        base = Base(meter, place) if place is not None else self._on_card(meter, named, at)
        applying = (n for n, own in enumerate(self._overrides) if own.applies_to(meter, named))
        override = next(applying, None)
        if place is None and override is not None and self._overrides[override].discount is None:
            base = base._replace(rate=None, override_place=override)
        elif place is None and base.rate is None:
            return None
        chosen = []
        for number, multiplier in enumerate(self._multipliers(base)):
            if multiplier.applies_to(meter, named):
                if (choice := multiplier.choice_for(named)) is None:
                    return None
                chosen += [(number, choice)] * (multiplier.times[choice] != 1)
        return Route(base, tuple(chosen), override)

    def without_usage(self, base: Base) -> Route:
        """For one of the plan's own prices, which may cost something even so."""
        if self._is_plain or base.price_place is None:
            return Route(base)
        values = (None,) * len(self._meters[base.meter].dimensions)
        route = self.route(base.meter, values, EPOCH)
        return route if route and route.base == base else Route(base)

    def _on_card(self, meter: str, named: Mapping[str, str | None], at: datetime) -> Base:
        """With no rate if none has a price, and then with the first card that has the meter."""
        cards = [(n, card) for n, card in enumerate(self._plan.rate_cards) if meter in card.per]
        for place, card in cards:
            if rate := card.table.rate(meter, card.values_in(named), at, self._zone):
                return Base(meter, None, place, None if rate.price is None else rate)
        return Base(meter, None, cards[0][0] if cards else None)

    def card(self, base: Base) -> RateCard | None:
        return None if base.card_place is None else self._plan.rate_cards[base.card_place]

    def _multipliers(self, base: Base) -> tuple[Multiplier, ...]:
        card = self.card(base)
        return (*self._plan.multipliers, *(card.multipliers if card else ()))

    def multipliers(self, route: Route) -> list[tuple[Multiplier, str]]:
        every = self._multipliers(route.base)
        return [(every[place], choice) for place, choice in route.multipliers]

    def override(self, route: Route) -> Override | None:
        return None if route.override_place is None else self._overrides[route.override_place]

    def price(self, route: Route) -> Price:
        """As any override leaves it."""
        base, override = route.base, self.override(route)
        card = self.card(base)
        if base.price_place is not None:
            price = self._plan.prices[base.price_place]
        elif card and (rate := base.rate):
            named = zip(card.dimensions, rate.pattern, strict=True)
            where: Filter = {name: (value,) for name, value in named if value}
            price = Price(base.meter, "unit", where, rate.price or Decimal(), card.per[base.meter])
        else:  # only the override has a price for it, in the units of the meter's other prices
            others = (other for other in self._plan.prices if other.meter == base.meter)
            per = card.per[base.meter] if card else next(others).price_model.per
            price = Price(base.meter, where=override.where if override else {}, per=per)
        return override.in_place_of(price) if override else price

    def factor(self, route: Route) -> Decimal:
        factors = (multiplier.times[choice] for multiplier, choice in self.multipliers(route))
        override = self.override(route)
        return reduce(EXACT.multiply, factors, override.factor if override else Decimal(1))

    def ref(self, route: Route) -> LineRef:
        """The same in every rating of the period, whatever other usage there is."""
        base, number = route.base, None
        if route != Route(Base(base.meter, base.price_place)):
            rate = base.rate and (base.rate.pattern, base.rate.start)
            chosen = [
                (its.where, its.by, its.times[key], key) for its, key in self.multipliers(route)
            ]
            named = base.meter, base.card_place, rate, chosen, self.override(route)
            number = xxh3_64_intdigest(codec.encode_sorted(named)) >> 12
        kind = "rate" if base.price_place is None else "usage"
        return LineRef(kind, self._place, base.price_place, number)
