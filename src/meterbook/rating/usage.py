"""Metered usage, and how its parts combine into one quantity."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from meterbook.catalog.model import Aggregation
from meterbook.core import decimals

Dimensions = tuple[str | None, ...]
# A slice's place in its period, and the values of the meter's dimensions.
Cell = tuple[int, Dimensions]


class Tally(Struct, gc=False):
    """The readable events of one cell."""

    events: int = 0
    # Their sum, extreme or latest value. For a time-weighted meter: level times microseconds.
    value: Decimal = decimals.ZERO
    latest_at: int = 0

    def merged(self, other: "Tally", aggregation: Aggregation) -> "Tally":
        events = self.events + other.events
        match aggregation:
            case "max":
                return Tally(events, max(self.value, other.value))
            case "min":
                return Tally(events, min(self.value, other.value))
            case "latest":
                at, value = max((self.latest_at, self.value), (other.latest_at, other.value))
                return Tally(events, value, at)
            case _:
                return Tally(events, decimals.EXACT.add(self.value, other.value))


class MeterUsage(Struct, dict=True):
    aggregation: Aggregation
    tallies: dict[Cell, Tally] = {}
    # For unique counts: how many values appear in just these cells.
    distinct: dict[frozenset[Cell], int] = {}
    unreadable: int = 0
    first_unreadable: int | None = None  # its seq

    def add(self, cell: Cell, tally: Tally) -> None:
        known = self.tallies.get(cell)
        self.tallies[cell] = known.merged(tally, self.aggregation) if known else tally

    def add_unreadable(self, events: int, first_seq: int) -> None:
        self.unreadable += events
        self.first_unreadable = min(first_seq, self.first_unreadable or first_seq)

    def regrouped(self, places: Sequence[int]) -> "MeterUsage":
        """The same usage in fewer slices. `places` has the new place of each present one."""
        whole = replace(self, tallies={}, distinct={})
        for (place, dimensions), tally in self.tallies.items():
            whole.add((places[place], dimensions), tally)
        for cells, count in self.distinct.items():
            moved = frozenset((places[place], dimensions) for place, dimensions in cells)
            whole.distinct[moved] = whole.distinct.get(moved, 0) + count
        return whole

    @cached_property
    def _sets_by_cell(self) -> dict[Cell, list[frozenset[Cell]]]:
        """Made at the first `quantity`, by when `distinct` must be complete."""
        found = defaultdict(list)
        for seen in self.distinct:
            for cell in seen:
                found[cell].append(seen)
        return found

    def events(self, cells: Collection[Cell]) -> int:
        return sum(self.tallies[cell].events for cell in cells)

    def quantity(self, cells: Collection[Cell], whole_period_micros: int) -> Decimal:
        """The aggregate over some of the cells."""
        if not cells:
            return decimals.ZERO
        if self.aggregation == "unique_count":
            sets = {seen for cell in cells for seen in self._sets_by_cell.get(cell, ())}
            return Decimal(sum(self.distinct[seen] for seen in sets))
        whole, *others = (self.tallies[cell] for cell in cells)
        for tally in others:
            whole = whole.merged(tally, self.aggregation)
        match self.aggregation:
            case "count":
                return Decimal(whole.events)
            case "avg":
                return decimals.trimmed(Fraction(whole.value) / whole.events)
            case "time_weighted":
                return decimals.trimmed(Fraction(whole.value) / whole_period_micros)
            case _:
                return decimals.trimmed(whole.value)


def by_dimensions(cells: Iterable[Cell]) -> dict[Dimensions, list[Cell]]:
    grouped: dict[Dimensions, list[Cell]] = {}
    for cell in sorted(cells, key=lambda cell: [value or "" for value in cell[1]]):
        grouped.setdefault(cell[1], []).append(cell)
    return grouped


# By meter.
Usage = dict[str, MeterUsage]
