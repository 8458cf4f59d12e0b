"""What a customer has agreed to."""

import math
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from fractions import Fraction
from functools import cached_property
from zoneinfo import ZoneInfo

from naive.arithmetic import rounded

ALWAYS, NEVER = datetime(2000, 1, 1, tzinfo=UTC), datetime(2100, 1, 1, tzinfo=UTC)
PERCENTILE = 60
PLACES = {"USD": 2, "JPY": 0, "KWD": 3}
OVERRIDE_PER = 5  # the units that an override's price is for, and the size of every package


@dataclass(frozen=True)
class Meter:
    name: str
    type: str
    aggregation: str
    signed: bool  # it allows negative values
    only_ok: bool  # its filter leaves out events that failed
    dimensions: tuple = ()
    derives_size: bool = False
    formula: str | None = None  # the name of one of `price_list_terms.FORMULAS`

    @property
    def is_carried(self):
        return self.aggregation in ("time_weighted", "running_level")

    @property
    def is_additive(self):
        return self.is_carried or self.aggregation in ("sum", "count")

    def value(self, event):
        units = event.units
        if self.formula == "ceil":
            seventh = units / 7 if self.aggregation == "sum" else rounded(units / 7, 12)
            return Fraction(math.ceil(units / 3)) if units > 2 else seventh
        if self.formula == "round":
            return rounded(units / 4, 1 if units < 2 else 0)
        return units

    def values_of(self, event):
        """Each dimension with its value."""
        derived = "large" if event.units > 5 else "small"
        values = {"size": derived if self.derives_size else event.size, "region": event.region}
        return tuple((name, values[name]) for name in self.dimensions)

    def takes(self, event):
        return event.type == self.type and (event.ok or not self.only_ok)

    def reads(self, event):
        has_value = self.aggregation not in ("count", "unique_count")
        return self.takes(event) and (self.signed or not has_value or self.value(event) >= 0)


@dataclass(frozen=True)
class Price:
    meter: Meter
    model: str
    scale: int
    included: int = 0
    size: str | None = None  # its `where`
    per: int | None = None  # if it is not the usual one for its model
    is_listed: bool = False  # it is not one of the plan's own
    has_own_tiers: bool = False  # an override's, which are always those of the graduated price


@dataclass(frozen=True)
class Row:
    meter: Meter
    where: tuple  # of a dimension and its value, or a prefix and a star
    price: int
    since: datetime = ALWAYS


@dataclass(frozen=True)
class Multiplier:
    times: Fraction | tuple  # with `by`, each value and its factor
    where: tuple = ()
    by: str | None = None
    meter: Meter | None = None


@dataclass(frozen=True)
class Card:
    name: str
    rows: tuple
    per: int
    multipliers: tuple = ()

    @property
    def meters(self):
        return [row.meter for row in self.rows]


@dataclass(frozen=True)
class Override:
    meter: Meter | None
    where: tuple
    since: datetime
    until: datetime
    price: int = 0
    tiers: int = 0  # the scale of the graduated price
    discount: int = 0


@dataclass(frozen=True)
class Plan:
    name: str
    prices: tuple
    fee: int = 0
    minimum: int = 0
    prorates: bool = True
    in_advance: bool = False
    months: int = 1
    cards: tuple = ()
    multipliers: tuple = ()
    seats: tuple = ()  # the meters that are billed in advance
    currency: str = "USD"

    def multipliers_for(self, meter):
        """Its own, and those of each card that has the meter."""
        cards = (card for card in self.cards if meter in card.meters)
        return self.multipliers + tuple(rule for card in cards for rule in card.multipliers)

    @cached_property
    def meters(self):
        carded = (meter for card in self.cards for meter in card.meters)
        return list(dict.fromkeys([*(price.meter for price in self.prices), *carded]))

    def ahead(self):
        """With nothing but what it bills in advance."""
        return replace(
            self,
            fee=self.fee * self.in_advance,
            minimum=0,
            prices=tuple(price for price in self.prices if price.meter in self.seats),
            cards=(),
            multipliers=self.multipliers if self.seats else (),
        )

    def price_for(self, meter, size):
        return next(
            (price for price in self.prices if price.meter == meter and price.size in (None, size)),
            None,
        )


@dataclass
class Subscription:
    start: datetime
    plans: dict  # by the time from which each holds
    discounts: dict  # likewise
    end: datetime | None = None
    is_default: bool = False
    overrides: tuple = ()

    def at(self, time):
        """The plan and the discount."""
        return [
            steps[max(since for since in steps if since <= time)]
            for steps in (self.plans, self.discounts)
        ]

    def overrides_at(self, time):
        return tuple(
            override for override in self.overrides if override.since <= time < override.until
        )


@dataclass(frozen=True)
class Grant:
    amount: int
    start: datetime | None
    expires: datetime
    free: bool


@dataclass
class Contract:
    customer: str
    zone: str
    tax: int
    max_age: int
    review_above: int
    adjustments: str
    meters: list
    grant: Grant | None
    subscriptions: list = field(default_factory=list)
    currency: str = "USD"
    charge_bound: int | None = None  # if it is not the automatic one

    def period_of(self, instant, months=1):
        """The calendar's month, quarter or year."""
        zone = ZoneInfo(self.zone)
        local = instant.astimezone(zone)
        first = (local.year * 12 + local.month - 1) // months * months
        return [
            datetime(one // 12, one % 12 + 1, 1, tzinfo=zone).astimezone(UTC)
            for one in (first, first + months)
        ]
