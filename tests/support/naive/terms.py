"""What a customer has agreed to."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from zoneinfo import ZoneInfo


@dataclass(frozen=True)
class Meter:
    name: str
    type: str
    aggregation: str
    signed: bool  # it allows negative values
    only_ok: bool  # its filter leaves out events that failed
    by_size: bool = False  # it has the dimension

    def takes(self, event):
        return event.type == self.type and (event.ok or not self.only_ok)

    def reads(self, event):
        has_value = self.aggregation not in ("count", "unique_count")
        return self.takes(event) and (self.signed or not has_value or event.units >= 0)


@dataclass(frozen=True)
class Price:
    meter: Meter
    model: str
    scale: int
    included: int = 0
    size: str | None = None  # its `where`


@dataclass(frozen=True)
class Plan:
    name: str
    prices: tuple
    fee: int = 0
    minimum: int = 0
    prorates: bool = True
    in_advance: bool = False
    months: int = 1

    @property
    def meters(self):
        return list(dict.fromkeys(price.meter for price in self.prices))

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

    def at(self, time):
        """The plan and the discount."""
        return [
            steps[max(since for since in steps if since <= time)]
            for steps in (self.plans, self.discounts)
        ]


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

    def period_of(self, instant, months=1):
        """The calendar's month, quarter or year."""
        zone = ZoneInfo(self.zone)
        local = instant.astimezone(zone)
        first = (local.year * 12 + local.month - 1) // months * months
        return [
            datetime(one // 12, one % 12 + 1, 1, tzinfo=zone).astimezone(UTC)
            for one in (first, first + months)
        ]
