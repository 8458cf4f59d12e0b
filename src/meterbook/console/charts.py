"""Where things go on a chart, in percent of its width or height. The templates draw them."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from math import log

from meterbook.core.instants import MICROSECOND
from meterbook.monitoring.lateness.spread import BINS, Bin, Spread, seconds

_EDGES = [seconds(duration // MICROSECOND) for duration in BINS.values()]


def percent(part: Fraction | float) -> str:
    return f"{round(100 * min(max(part, 0), 1) * 100) / 100}%"


def share(amount: Decimal | int, amounts: Iterable[Decimal | int]) -> str:
    """Of the largest, whatever its sign."""
    most = max((abs(Fraction(amount)) for amount in amounts), default=0)
    return percent(abs(Fraction(amount)) / most if most else 0)


class Times:
    """A scale over some instants, with a margin at each end."""

    def __init__(self, instants: Iterable[datetime | None]) -> None:
        known = list(filter(None, instants))
        margin = max(max(known) - min(known), timedelta(hours=1)) / 12
        self.start, self.end = min(known) - margin, max(known) + margin

    def x(self, instant: datetime) -> str:
        return percent((instant - self.start) / (self.end - self.start))

    def y(self, instant: datetime) -> str:
        return percent((self.end - instant) / (self.end - self.start))

    def width(self, first: datetime, last: datetime) -> str:
        return percent((last - first) / (self.end - self.start))

    def ticks(self, count: int = 4) -> list[tuple[datetime, str]]:
        """Midnights, or whole hours, that are evenly spaced."""
        length = self.end - self.start
        unit = timedelta(days=1) if length > timedelta(days=count) else timedelta(hours=1)
        step = unit * max(1, -(-length // (count * unit)))
        midnight = self.start.replace(hour=0, minute=0, second=0, microsecond=0)
        first = midnight + unit * -(-(self.start + length / 16 - midnight) // unit)
        ticks = (first + n * step for n in range(count))
        return [
            (tick, f"{tick.day} {tick:%b}" + f" {tick:%H}h" * (not unit.days))
            for tick in ticks
            if tick < self.end - length / 16
        ]


class LatenessChart:
    """A scale on which each bin of the histogram has the same width, and is logarithmic within."""

    def __init__(self, bins: Sequence[Bin], marks: Sequence[Decimal]) -> None:
        self._counts = {self._bin(bucket.up_to_seconds): bucket.events for bucket in bins}
        places = [*self._counts, *map(self._bin, marks)]
        self._places = range(min(places), max(places) + 1)

    @staticmethod
    def _bin(lateness: Decimal | None) -> int:
        return len(_EDGES) if lateness is None else bisect_left(_EDGES, lateness)

    def _part(self, lateness: Decimal) -> float:
        place = self._bin(lateness)
        low = Fraction(_EDGES[place - 1]) if place else Fraction(_EDGES[0]) / 10
        high = Fraction(_EDGES[place]) if place < len(_EDGES) else 10 * low
        within = log(max(Fraction(lateness), low) / low) / log(high / low)
        return (place - self._places.start + min(within, 1)) / len(self._places)

    def x(self, lateness: Decimal) -> str:
        return percent(self._part(lateness))

    def y(self, lateness: Decimal) -> str:
        return percent(1 - self._part(lateness))

    def is_on_the_right(self, lateness: Decimal) -> bool:
        return self._part(lateness) > 0.6

    def edges(self) -> list[tuple[Decimal, str]]:
        return [(_EDGES[place], list(BINS)[place]) for place in self._places[:-1]]

    def bars(self) -> list[dict[str, object]]:
        width, most = Fraction(1, len(self._places)), max(self._counts.values())
        bars: list[dict[str, object]] = []
        for n, place in enumerate(self._places):
            events = self._counts.get(place, 0)
            height = max(Fraction(events, most), Fraction(1, 80)) * Fraction(3, 5) if events else 0
            bars.append(
                {
                    "x": percent((n + Fraction(1, 20)) * width),
                    "middle": percent((n + Fraction(1, 2)) * width),
                    "width": percent(width * Fraction(9, 10)),
                    "y": percent(1 - height),
                    "height": percent(height),
                    "events": _brief(events),
                }
            )
        return bars


def _brief(count: int) -> str:
    for size, letter in ((10**9, "G"), (10**6, "M"), (10**3, "k")):
        if count >= 10 * size:
            return f"{count // size}{letter}"
    return f"{count:,}" if count else ""


def days(spreads: Sequence[Spread]) -> list[datetime]:
    return [datetime.combine(date.fromisoformat(spread.name), time(), UTC) for spread in spreads]
