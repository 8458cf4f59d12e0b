"""Metered usage, and how its parts combine into one quantity."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from meterbook.core import decimals
from meterbook.metering.aggregations.base import Aggregation, Tally

Dimensions = tuple[str | None, ...]
# The place of a step in its period, which is its slice's unless a rate card changes a price,
# and the values of the meter's dimensions. If the usage is a child's, their id comes last.
Cell = tuple[int, Dimensions]


class MeterUsage(Struct, dict=True):
    aggregator: Aggregation
    tallies: dict[Cell, Tally] = {}
    # For unique counts: how many values appear in just these cells.
    distinct: dict[frozenset[Cell], int] = {}
    unreadable: int = 0
    first_unreadable: int | None = None  # its seq
    unreadable_child: str | None = None  # whose that is
    child_at: int | None = None  # if children have a part in it: the number of its dimensions

    def add(self, cell: Cell, tally: Tally) -> None:
        known = self.tallies.get(cell)
        self.tallies[cell] = self._merged(known, tally) if known else tally

    def _merged(self, first: Tally, second: Tally) -> Tally:
        partial = self.aggregator.merge(first.partial, second.partial)
        return Tally(first.events + second.events, partial)

    def _all_merged(self, tallies: Sequence[Tally]) -> Tally:
        """By halves, since a partial result may grow with each merge, as a percentile's does."""
        if not (half := len(tallies) // 2):
            return tallies[0]
        return self._merged(self._all_merged(tallies[:half]), self._all_merged(tallies[half:]))

    def add_unreadable(self, events: int, first_seq: int) -> None:
        self.unreadable += events
        self.first_unreadable = min(first_seq, self.first_unreadable or first_seq)

    def by_child(self, cells: Iterable[Cell]) -> dict[str | None, list[Cell]]:
        """The children in order, and last, under None, the customer's own."""
        grouped: dict[str | None, list[Cell]] = {}
        for cell in cells:
            is_a_childs = self.child_at is not None and len(cell[1]) > self.child_at
            grouped.setdefault(cell[1][-1] if is_a_childs else None, []).append(cell)
        return dict(sorted(grouped.items(), key=lambda pair: (pair[0] is None, pair[0])))

    def regrouped(self, places: Sequence[int]) -> "MeterUsage":
        """The same usage in fewer slices. `places` has the new place of each present one."""
        whole = replace(self, tallies={}, distinct={})
        for (place, dimensions), tally in self.tallies.items():
            whole.add((places[place], dimensions), tally)
        for cells, count in self.distinct.items():
            moved = frozenset((places[place], dimensions) for place, dimensions in cells)
            whole.distinct[moved] = whole.distinct.get(moved, 0) + count
        return whole

    def before(self, place: int) -> "MeterUsage":
        """That of the slices before one."""
        distinct = Counter[frozenset[Cell]]()
        for cells, count in self.distinct.items():
            distinct[frozenset(cell for cell in cells if cell[0] < place)] += count
        tallies = {cell: tally for cell, tally in self.tallies.items() if cell[0] < place}
        return replace(self, tallies=tallies, distinct=dict(distinct))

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
        """The aggregate over some of the cells. A parent's is the sum of each customer's own."""
        if not cells:
            return decimals.ZERO
        if self.child_at is not None and len(groups := self.by_child(cells)) > 1:
            parts = (self.quantity(own, whole_period_micros) for own in groups.values())
            return decimals.trimmed(decimals.total(parts))
        whole = self._all_merged([self.tallies[cell] for cell in cells])
        if self.aggregator.counts_distinct_values:
            sets = {seen for cell in cells for seen in self._sets_by_cell.get(cell, ())}
            whole = Tally(whole.events, (Decimal(sum(self.distinct[seen] for seen in sets)),))
        return decimals.trimmed(self.aggregator.finish(whole, whole_period_micros))


def by_dimensions(cells: Iterable[Cell], kept: Sequence[int]) -> dict[Dimensions, list[Cell]]:
    """`kept` are the places of the dimensions to group by."""
    grouped: dict[Dimensions, list[Cell]] = {}
    for cell in cells:
        values = tuple(cell[1][place] for place in kept)
        grouped.setdefault(values, []).append(cell)
    return dict(sorted(grouped.items(), key=lambda pair: [value or "" for value in pair[0]]))


# By meter.
Usage = dict[str, MeterUsage]
