"""What a meter makes of some events."""

from collections import defaultdict
from fractions import Fraction
from itertools import pairwise

from naive.arithmetic import rounded, seconds
from naive.terms import PERCENTILE


def by_series(meter, events):
    """By the values of the meter's dimensions."""
    series = defaultdict(list)
    for event in events:
        series[meter.values_of(event)].append(event)
    return series


def levels(meter, series, start, end):
    """The level of one series at the start, and at each time that it changes."""
    found, last = {}, 0
    for time in sorted({start, *(event.at for event in series if start < event.at < end)}):
        so_far = [(event.at, meter.value(event)) for event in series if event.at <= time]
        if meter.aggregation == "running_level":
            level = sum(value for _, value in so_far)
        else:
            level = max(so_far, default=(time, 0))[1]
        if level != last:
            found[time] = last = level
    return found


def area(meter, series, start, end):
    held = levels(meter, series, start, end)
    return sum(held[since] * seconds(since, until) for since, until in pairwise([*held, end]))


def nearest_rank(values):
    return min(
        value
        for value in values
        if 100 * sum(other <= value for other in values) >= PERCENTILE * len(values)
    )


def quantity(meter, events, start, end, whole):
    events = [event for event in events if meter.reads(event)]
    if meter.is_carried:
        areas = (area(meter, series, start, end) for series in by_series(meter, events).values())
        return rounded(sum(areas) / whole, 12)
    if not (inside := [event for event in events if start <= event.at < end]):
        return Fraction(0)
    values = [meter.value(event) for event in inside]
    return {
        "sum": lambda: rounded(sum(values), 12),
        "count": lambda: len(values),
        "unique_count": lambda: len({event.user for event in inside}),
        "max": lambda: max(values),
        "min": lambda: min(values),
        "avg": lambda: rounded(sum(values) / len(values), 12),
        "latest": lambda: max((event.at, meter.value(event)) for event in inside)[1],
        "percentile": lambda: nearest_rank(values),
    }[meter.aggregation]()
