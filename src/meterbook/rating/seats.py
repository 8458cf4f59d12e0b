"""Seats in advance: the levels that are known so far, taken to last until the period ends."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from itertools import groupby, pairwise
from operator import attrgetter
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from meterbook.accounts.account import Membership
from meterbook.accounts.terms import Level, Terms
from meterbook.core.decimals import EXACT, ZERO, minus, trimmed
from meterbook.core.display import day
from meterbook.core.instants import FOREVER
from meterbook.core.periods import Span
from meterbook.metering.aggregations.base import Tally
from meterbook.rating.usage import MeterUsage, Usage

# One customer's levels for all time, by meter, and in order of series and then of time.
LevelHistory = Mapping[str, Sequence[Level]]

_SERIES = attrgetter("meter", "dimensions")


def levels_in(period: Span, meters: Sequence[str], history: LevelHistory) -> tuple[Level, ...]:
    """The level that each series begins the period with, and then each change."""
    found = []
    for level, until in _lasting([level for name in meters for level in history.get(name, ())]):
        is_first = level.since <= period.start
        if Span(level.since, until).overlaps(period) and (level.value or not is_first):
            since = max(level.since, period.start)
            found.append(Level(level.meter, level.dimensions, since, level.value))
    return tuple(found)


def while_a_child(history: LevelHistory, membership: Membership) -> Iterator[Level]:
    """A child's levels as their parent pays for them. They have the child's id last."""
    span = membership.span
    begun = levels_in(span, list(history), history)
    for level, until in _lasting(begun):
        yield (level := replace(level, dimensions=(*level.dimensions, membership.child)))
        if until > span.end:
            yield replace(level, since=span.end, value=ZERO)


def _lasting(levels: Sequence[Level]) -> list[tuple[Level, datetime]]:
    return [
        (level, following.since if following else FOREVER)
        for _, series in groupby(levels, _SERIES)
        for level, following in pairwise([*series, None])
        if level
    ]


def usage_ahead(ahead: Terms, spans: Sequence[Span]) -> Usage:
    usage = {
        name: MeterUsage(
            meter.aggregator, child_at=len(meter.dimensions) if ahead.children else None
        )
        for name, meter in ahead.meters.items()
    }
    for level, until in _lasting(ahead.levels):
        for place, span in enumerate(spans):
            held = span.within(Span(level.since, until)).micros
            if held > 0 and level.value:
                area = EXACT.multiply(level.value, held)
                usage[level.meter].add((place, level.dimensions), Tally(0, (area,)))
    return usage


def change_in_words(before: Terms, after: Terms, meter: str) -> str | None:
    """As in "5 more from 29 September 2026", where that is the whole of the change."""
    steps: dict[object, Decimal] = defaultdict(lambda: ZERO)
    for terms, add in ((after, EXACT.add), (before, EXACT.subtract)):
        for (_, values), series in groupby(
            (its for its in terms.levels if its.meter == meter), _SERIES
        ):
            last = ZERO
            for level in series:
                key = values, level.since
                steps[key], last = add(steps[key], minus(level.value, last)), level.value
    match [(key, change) for key, change in steps.items() if change]:
        case [((_, datetime() as since), change)]:
            when = day(since.astimezone(ZoneInfo(after.timezone)))
            return (
                f"{trimmed(change.copy_abs()):,f} {'more' if change > 0 else 'fewer'} from {when}"
            )
    return None
