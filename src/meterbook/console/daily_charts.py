"""Bars for each day, stacked by group, in percent of the chart's width and height."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import date
from decimal import Decimal
from fractions import Fraction

from msgspec import Struct

from meterbook.console.charts import percent
from meterbook.core.decimals import EXACT, ZERO, total, trimmed
from meterbook.invoicing.daily_spend import DailySpend, DayUse

_COLOURS = 6  # the last is for all the other groups


class Segment(Struct, frozen=True):
    colour: int
    x: str
    y: str
    height: str
    day: date
    name: str
    value: Decimal


class DailyChart(Struct, frozen=True):
    title: str
    width: str  # of a bar
    segments: Sequence[Segment]
    legend: Sequence[tuple[int, str, Decimal]]  # each colour, its name, and its sum
    levels: Sequence[tuple[str, str]]  # the height and the words of each line of the grid
    ticks: Sequence[tuple[str, date]]
    total: Decimal


def charts_of(found: DailySpend, unnamed: str) -> tuple[list[DailyChart], list[DailyChart]]:
    """Of spend, for each currency; and of quantities, for each meter. A group keeps its colour."""
    sizes = defaultdict[str | None, tuple[Decimal, Decimal]](lambda: (ZERO, ZERO))
    for use in found.uses:
        amount, quantity = sizes[use.group]
        sizes[use.group] = total([use.amount], amount), total([use.quantity], quantity)
    ranked = sorted(sizes, key=sizes.__getitem__, reverse=True)
    names = [unnamed if group is None else group for group in ranked[:_COLOURS]]
    if len(ranked) > _COLOURS:
        names[-1] = f"{len(ranked) - _COLOURS + 1:,} others"
    colours = {group: min(place, _COLOURS - 1) for place, group in enumerate(ranked)}

    def by(title: Callable[[DayUse], str], value: Callable[[DayUse], Decimal]) -> list[DailyChart]:
        values: dict[str, dict[tuple[date, int], Decimal]] = defaultdict(dict)
        for use in filter(value, found.uses):
            own, key = values[title(use)], (use.day, colours[use.group])
            own[key] = total([value(use)], own.get(key, ZERO))
        return [_chart(name, own, found.days, names) for name, own in sorted(values.items())]

    spend = by(lambda use: use.currency, lambda use: use.amount)
    return spend, by(lambda use: use.meter, lambda use: use.quantity)


def _chart(
    title: str, values: dict[tuple[date, int], Decimal], days: Sequence[date], names: Sequence[str]
) -> DailyChart:
    """What is negative is stacked downward."""
    reach, stacked = defaultdict[tuple[date, bool], Fraction](Fraction), []
    for (day, colour), value in sorted(values.items()):
        start = reach[day, value > 0]
        reach[day, value > 0] = end = start + Fraction(value)
        stacked.append((day, colour, value, max(start, end)))
    reached = [Fraction(), *reach.values()]
    low, high = _rounded_out(min(reached)), _rounded_out(max(reached))
    scale, step = Fraction(high) - Fraction(low) or 1, Fraction(1, max(len(days), 7))
    places = {day: place for place, day in enumerate(days)}

    def y(value: Fraction | Decimal) -> str:
        return percent((Fraction(high) - Fraction(value)) / scale)

    sums = [total(its for (_, own), its in values.items() if own == n) for n in range(len(names))]
    return DailyChart(
        title,
        percent(step * Fraction(4, 5)),
        [
            Segment(
                colour,
                x=percent((places[day] + Fraction(1, 10)) * step),
                y=y(top),
                height=percent(abs(Fraction(value)) / scale),
                day=day,
                name=names[colour],
                value=value,
            )
            for day, colour, value, top in stacked
        ],
        [(colour, names[colour], its) for colour, its in enumerate(sums) if its],
        [
            (y(level), _brief(level))
            for level in dict.fromkeys([low, ZERO, trimmed(Fraction(high) / 2), high])
        ],
        [(percent((n + Fraction(1, 2)) * step), days[n]) for n in range(0, len(days), 8)],
        total(sums),
    )


def _rounded_out(value: Fraction) -> Decimal:
    """Away from zero, to a number whose half is easy to read too."""
    if not value:
        return ZERO
    power = trimmed(value).adjusted() - 1
    steps = (Decimal(n).scaleb(power, EXACT) for n in (10, 12, 16, 20, 30, 40, 50, 60, 80, 100))
    return next(step for step in steps if Fraction(step) >= abs(value)).copy_sign(value.numerator)


def _brief(level: Decimal) -> str:
    for power, letter in ((12, "T"), (9, "G"), (6, "M"), (3, "k")):
        if level.copy_abs() >= 10**power:
            return f"{level.scaleb(-power, EXACT).normalize(EXACT):f}{letter}"
    return f"{level.normalize(EXACT):f}"
