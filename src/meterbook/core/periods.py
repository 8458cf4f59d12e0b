"""The billing calendar: where periods begin and end, and what they are called."""

from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta, tzinfo
from typing import Literal
from zoneinfo import ZoneInfo

from dateutil.relativedelta import relativedelta
from msgspec import Struct

from meterbook.core.display import day
from meterbook.core.instants import MICROSECOND

Interval = Literal["hour", "day", "week", "month", "quarter", "year"]
Align = Literal["calendar", "start"]

_MONTHS = {"month": 1, "quarter": 3, "year": 12}
_HOURS = {"hour": 1, "day": 24, "week": 168, "month": 730, "quarter": 2_191, "year": 8_766}


class Span(Struct, frozen=True, order=True):
    """From `start` up to, but not including, `end`."""

    start: datetime
    end: datetime

    @property
    def micros(self) -> int:
        return (self.end - self.start) // MICROSECOND

    def holds(self, instant: datetime) -> bool:
        return self.start <= instant < self.end

    @classmethod
    def at(cls, instant: datetime) -> "Span":
        return cls(instant, instant + MICROSECOND)

    def within(self, other: "Span") -> "Span":
        """The part that they share, if they overlap."""
        return Span(max(self.start, other.start), min(self.end, other.end))

    def overlaps(self, other: "Span") -> bool:
        return max(self.start, other.start) < min(self.end, other.end)


class Calendar:
    """The whole periods of one subscription, without end in either direction."""

    def __init__(self, interval: Interval, align: Align, start: datetime, zone: ZoneInfo) -> None:
        self.interval, self._align, self._zone = interval, align, zone
        local = start.astimezone(zone)
        self._anchor = local if align == "start" else _floor(local, interval)

    def period_at(self, instant: datetime, later: int = 0) -> Span:
        """The one that holds an instant, or so many periods after it."""
        n = (instant - self._boundary(0)) // usual_length(self.interval)
        while (start := self._boundary(n)) > instant:
            n -= 1
        while (end := self._boundary(n + 1)) <= instant:
            start, n = end, n + 1
        return Span(*map(self._boundary, (n + later, n + later + 1))) if later else Span(start, end)

    def _boundary(self, n: int) -> datetime:
        # Always from the anchor, never from the boundary before: 31 August must outlive February.
        if n == 0 or self.interval == "hour":
            return self._anchor.astimezone(UTC) + timedelta(hours=n)
        if self.interval in _MONTHS:
            local = self._anchor + relativedelta(months=n * _MONTHS[self.interval])
        else:
            local = self._anchor + timedelta(hours=n * _HOURS[self.interval])
        return local.replace(fold=0).astimezone(UTC)

    def label(self, period: Span) -> str:
        """The period in words, as the customer's clock shows it."""
        first = period.start.astimezone(self._zone)
        if self.interval == "hour":
            return f"the hour from {first:%H:%M %Z} on {day(first)}"
        if self._align == "calendar" and self.interval in _MONTHS:
            quarter = f"Q{(first.month + 2) // 3} {first.year}"
            names = {"month": f"{first:%B %Y}", "quarter": quarter, "year": str(first.year)}
            return names[self.interval]
        return describe(period, self._zone)


def usual_length(interval: Interval) -> timedelta:
    return timedelta(hours=_HOURS[interval])


def split(span: Span, interval: Interval, zone: ZoneInfo) -> Iterator[Span]:
    """The span, cut at each calendar boundary inside it."""
    calendar, start = Calendar(interval, "calendar", span.start, zone), span.start
    while start < span.end:
        yield (part := Span(start, min(calendar.period_at(start).end, span.end)))
        start = part.end


def month_of(instant: datetime, zone: tzinfo) -> str:
    return f"{instant.astimezone(zone):%Y-%m}"


def month_after(month: str) -> str:
    return f"{date.fromisoformat(f'{month}-01') + relativedelta(months=1):%Y-%m}"


def describe(span: Span, zone: ZoneInfo) -> str:
    """The first and last local days that a span touches."""
    first, last = span.start.astimezone(zone), (span.end - MICROSECOND).astimezone(zone)
    return day(first) if first.date() == last.date() else f"{day(first)} to {day(last)}"


def day_of(instant: datetime, zone: ZoneInfo) -> str:
    return day(instant.astimezone(zone))


def _floor(local: datetime, interval: Interval) -> datetime:
    hour = local.replace(minute=0, second=0, microsecond=0)
    if interval == "hour":
        return hour
    midnight = hour.replace(hour=0, fold=0)
    if interval in _MONTHS:
        return midnight.replace(day=1, month=local.month - (local.month - 1) % _MONTHS[interval])
    return midnight - timedelta(days=local.weekday() if interval == "week" else 0)
