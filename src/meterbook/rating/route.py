"""A price with its multipliers and its override: what one line of usage is charged by."""

from datetime import UTC
from decimal import Decimal
from fractions import Fraction
from functools import reduce
from typing import NamedTuple
from zoneinfo import ZoneInfo

from xxhash import xxh3_64_intdigest

from meterbook.accounts.terms import Terms
from meterbook.catalog.model import Plan, Price
from meterbook.catalog.multipliers import ANY_OTHER
from meterbook.catalog.rate_cards.table import Rate
from meterbook.catalog.values import Filter
from meterbook.core import codec
from meterbook.core.decimals import EXACT, ZERO, plain
from meterbook.core.periods import Span
from meterbook.rating.lines import LineRef
from meterbook.rating.wording import dated, filter_words, meter_words

# Each multiplier's place, among the plan's, with its choice of factor.
Choices = tuple[tuple[int, str], ...]


class Base(NamedTuple):
    """A price before multipliers. All the usage that it takes shares its tiers and allowance."""

    meter: str
    price_place: int | None = None  # in the plan's `prices`
    card_place: int | None = None  # in its `rate_cards`
    rate: Rate | None = None  # the card's
    override_place: int | None = None  # where an override has a price that is not the plan's own


class Route:
    """Usage with one route has one line in a slice."""

    def __init__(
        self, terms: Terms, place: int, base: Base, choices: Choices, override_place: int | None
    ) -> None:
        part, meter = terms.slices[place], terms.meters[base.meter]
        plan, self.base = part.plan, base
        self._card = None if base.card_place is None else plan.rate_cards[base.card_place]
        self._override = None if override_place is None else part.overrides[override_place]
        self._multipliers = [(plan.multipliers[number], choice) for number, choice in choices]

        price = self._base_price(plan)
        self.price = price = self._override.in_place_of(price) if self._override else price
        self.model = price.price_model
        self.credit_rate = plan.credit_rate_of(base.meter)
        factors = [multiplier.times[choice] for multiplier, choice in self._multipliers]
        factors += filter(None, [self.credit_rate])
        self.factor = reduce(
            EXACT.multiply, factors, self._override.factor if self._override else Decimal(1)
        )
        self.unit_price = self.model.unit_price and self.multiplied(self.model.unit_price)
        # What each unit costs, where that does not depend on any other usage.
        self.unit_cost = None
        if price.is_by_the_unit and meter.aggregator.is_additive:
            self.unit_cost = self.model.charge(Decimal(1)) * Fraction(self.factor)

        self.ref, self.group = self._ref(place).text, meter_words(terms, base.meter)
        self.words = self._words(terms, part.span)
        # A rate card's line already says what its price was chosen by.
        factors_by = (name for its in plan.multipliers for name in (*its.where, its.by))
        chosen_by = {*self._card.dimensions, *factors_by} if self._card else ()
        self.breakdown_by = [n for n, name in enumerate(meter.dimensions) if name not in chosen_by]
        # The plan's own prices in their order, and then what its cards price, meter by meter.
        row = (base.rate.pattern, base.rate.span(UTC).start) if base.rate else ()
        self.order = (
            len(plan.prices) if base.price_place is None else base.price_place,
            *(plan.meters.index(base.meter), base.card_place or 0, row),
            *(-1 if override_place is None else override_place, len(choices), choices),
        )

    def multiplied(self, price: Decimal) -> Decimal:
        if self.factor == 1:
            return price
        return Decimal(plain(EXACT.multiply(price, self.factor).normalize(EXACT)))

    def _base_price(self, plan: Plan) -> Price:
        base, card = self.base, self._card
        if base.price_place is not None:
            return plan.prices[base.price_place]
        if card and (rate := base.rate):
            named = zip(card.dimensions, rate.pattern, strict=True)
            where: Filter = {name: (value,) for name, value in named if value}
            return Price(base.meter, "unit", where, rate.price or ZERO, card.per[base.meter])
        return Price(base.meter, where=self._override.where if self._override else {})

    def _ref(self, place: int) -> LineRef:
        """The same in every rating of the period, whatever other usage there is."""
        base, number = self.base, None
        if base.price_place is None or self._multipliers or self._override:
            rate = base.rate and (base.rate.pattern, base.rate.start)
            chosen = [(its.where, its.by, its.times[key], key) for its, key in self._multipliers]
            named = base.meter, base.card_place, rate, chosen, self._override
            number = xxh3_64_intdigest(codec.encode_sorted(named)) >> 12
        kind = "rate" if base.price_place is None else "usage"
        return LineRef(kind, place, base.price_place, number)

    def _words(self, terms: Terms, span: Span) -> str:
        price, rate, override = self.price, self.base.rate, self._override
        which = [] if price.description else filter_words(price.where)
        if rate:
            which = [rate.description] if rate.description else which
            span = span.within(rate.span(ZoneInfo(terms.timezone)))
        if override:
            narrower = {k: v for k, v in override.where.items() if price.where.get(k) != v}
            which += filter_words(narrower)
        for multiplier, choice in self._multipliers:
            by = (
                {multiplier.by: ("other" if choice == ANY_OTHER else choice,)}
                if multiplier.by
                else {}
            )
            named = filter_words(multiplier.where | by)
            which += [multiplier.description] if multiplier.description else named
        if override and override.discount:
            which.append(f"{plain(override.discount)}% off")
        what = price.description or self.group
        return dated(f"{what} ({'; '.join(dict.fromkeys(which))})" if which else what, terms, span)
