"""Usage up to the present, from the rollups and the part of the log that they have yet to see."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import pairwise
from typing import cast

from msgspec.structs import replace

from meterbook.catalog.model import Meter
from meterbook.core.decimals import EXACT, ZERO
from meterbook.core.instants import DAY
from meterbook.events.store import chain
from meterbook.events.store.view import View
from meterbook.metering import rollups
from meterbook.metering.aggregations.base import CarriedLevel, Tally
from meterbook.metering.children import add_usage, child_queries
from meterbook.metering.queries import UsageQuery, key_of
from meterbook.metering.summaries import Piece, Summary, summarize
from meterbook.rating.usage import Cell, Dimensions, MeterUsage, Usage
from meterbook.storage import schema
from meterbook.storage.database import Database

_CUSTOMERS_AT_ONCE = 250

_NOWHERE = frozenset[Cell]()
_Summaries = list[tuple[Piece, Summary]]


class _Total:
    """One meter's usage by one customer, to which more summaries can be added."""

    def __init__(self, meter: Meter, edges: Sequence[int], summaries: _Summaries) -> None:
        self._usage, self._edges = MeterUsage(aggregator := meter.aggregator), edges
        self._seen: dict[str, frozenset[Cell]] = {}  # the cells that each distinct value is in
        self._distinct = Counter[frozenset[Cell]]()
        low, high = (bisect_left(summaries, edges[n], key=lambda its: its[0][1]) for n in (0, -1))
        for (_, start, _), summary in summaries[low:high]:
            self.add(start, summary)
        if isinstance(aggregator, CarriedLevel):
            for place, (start, end) in enumerate(pairwise(edges)):
                for dimensions, area in _areas(aggregator, summaries, start, end).items():
                    if area:
                        self._usage.add((place, dimensions), Tally(0, (area,)))

    def add(self, start: int, summary: Summary) -> bool:
        """False if it is of another time."""
        if not self._edges[0] <= start < self._edges[-1]:
            return False
        usage, place = self._usage, bisect_right(self._edges, start) - 1
        usage.unreadable += summary.unreadable
        for series in summary.series:
            cell: Cell = place, series.dimensions
            partial = usage.aggregator.from_rollup(series.value, series.at)
            usage.add(cell, Tally(series.events, partial))
            self._note(series.distinct, cell)
        return True

    def _note(self, values: Iterable[str], cell: Cell) -> None:
        wider: dict[frozenset[Cell], frozenset[Cell]] = {}  # so that values share their sets
        for value in values:
            if cell not in (before := self._seen.get(value, _NOWHERE)):
                self._seen[value] = after = wider.get(before) or before | {cell}
                wider[before] = after
                self._distinct[before] -= 1
                self._distinct[after] += 1

    @property
    def usage(self) -> MeterUsage:
        distinct = {cells: count for cells, count in self._distinct.items() if count > 0}
        return replace(self._usage, tallies=dict(self._usage.tallies), distinct=distinct)


class RunningUsage:
    """A query's usage, which can take in later events, unless they change a carried level."""

    def __init__(self, query: UsageQuery) -> None:
        self.query, self._children = query, list(child_queries(query))
        self.parts = [replace(query, children=()), *(child.query for child in self._children)]
        self._totals: list[dict[str, _Total]] = [{} for _ in self.parts]
        self._places: dict[str, list[int]] = {}
        for place, part in enumerate(self.parts):
            self._places.setdefault(part.customer, []).append(place)

    def begin(self, part: int, summaries: Mapping[str, _Summaries]) -> None:
        edges = self.parts[part].edges
        for name, meter in self.query.meters.items():
            self._totals[part][name] = _Total(meter, edges, summaries[name])

    def edges_of(self, customer: str) -> list[int]:
        return [at for place in self._places.get(customer, ()) for at in self.parts[place].edges]

    def add(self, meter: str, piece: Piece, summary: Summary) -> bool:
        """Says whether the usage has changed. The piece must span none of its customer's edges."""
        theirs = (self._totals[place] for place in self._places.get(piece[0], ()))
        return any(its[meter].add(piece[1], summary) for its in theirs if meter in its)

    @property
    def usage(self) -> Usage:
        own, *others = ({name: its.usage for name, its in part.items()} for part in self._totals)
        for childs, child in zip(others, self._children, strict=True):
            add_usage(own, childs, child)
        return own


def measure_live(database: Database, queries: Sequence[UsageQuery]) -> Iterator[tuple[int, Usage]]:
    """Each query's number, with what `measure` would give it with no bounds."""
    return ((number, running.usage) for number, running in running_usage(database, queries))


def running_usage(
    database: Database, queries: Sequence[UsageQuery], cut: int | None = None
) -> Iterator[tuple[int, RunningUsage]]:
    """By default, up to the end of the log."""
    numbers = defaultdict(list)
    for number, query in enumerate(queries):
        numbers[query.customer].append(number)
    for payers in _in_parts(sorted(numbers)):
        some = {n: RunningUsage(queries[n]) for name in payers for n in numbers[name]}
        by_customer = defaultdict(list)
        for running in some.values():
            for place, part in enumerate(running.parts):
                by_customer[part.customer].append((running, place))
        for customers in _in_parts(sorted(by_customer)):
            parts = [pair for name in customers for pair in by_customer[name]]
            summaries = _summaries(database, [its.parts[place] for its, place in parts], cut)
            for running, place in parts:
                name, meters = running.parts[place].customer, running.query.meters.items()
                running.begin(place, {n: summaries[key_of(its), name] for n, its in meters})
        yield from some.items()


def _in_parts(customers: Sequence[str]) -> Iterator[Sequence[str]]:
    for start in range(0, len(customers), _CUSTOMERS_AT_ONCE):
        yield customers[start : start + _CUSTOMERS_AT_ONCE]


def cut_at(day: Piece, edges: Iterable[int]) -> Iterator[Piece]:
    name, start, end = day
    inside = (at for at in edges if start < at < end)
    return ((name, *ends) for ends in pairwise(sorted({start, end, *inside})))


def _summaries(
    database: Database, queries: Sequence[UsageQuery], cut: int | None
) -> dict[tuple[str, str], _Summaries]:
    """By meter's key and customer: summaries in order, none of which spans a query's edge."""
    meters = {key_of(meter): meter for query in queries for meter in query.meters.values()}
    edges: dict[str, set[int]] = defaultdict(set)
    for query in queries:
        edges[query.customer].update(query.edges)
    first, last = min(map(min, edges.values())) // DAY, max(map(max, edges.values())) // DAY
    carried, table = [key for key, meter in meters.items() if meter.carries_over], schema.rollups
    wanted = table.c.customer.in_(edges), table.c.meter.in_(meters), table.c.day <= last
    with database.read() as tx:
        whole, reached = View(database, chain.head_of(tx).seq), rollups.positions(tx)
        stored = list(
            rollups.stored(tx, *wanted, (table.c.day >= first) | table.c.meter.in_(carried))
        )
    view = whole if cut is None else View(database, cut)
    # The rollups may be behind the cut, or ahead of it.
    agreed = min([view.cut, *(reached.get(key, 0) for key in meters)])
    redo = rollups.changed_days(whole, edges, agreed) | {
        day for (_, day), _, sound in stored if not sound
    }
    # A day that holds an edge, as in most time zones, is summarized in parts.
    filled = {day for (_, day), _, _ in stored}
    redo |= filled.intersection(
        rollups.whole_day(name, at // DAY) for name, its in edges.items() for at in its if at % DAY
    )
    pieces = [
        piece
        for day in redo
        if (carried or day[1] >= first * DAY) and day[1] <= last * DAY
        for piece in cut_at(day, edges[day[0]])
    ]
    every = {bucket: summary for bucket, summary, _ in stored if summary and bucket[1] not in redo}
    found: dict[tuple[str, str], _Summaries] = defaultdict(list)
    for (key, piece), summary in sorted(
        (every | summarize(view, meters, pieces)).items(), key=lambda pair: pair[0]
    ):
        found[key, piece[0]].append((piece, summary))
    return found


def _areas(
    aggregator: CarriedLevel, summaries: _Summaries, start: int, end: int
) -> dict[Dimensions, Decimal]:
    areas: dict[Dimensions, Decimal] = defaultdict(lambda: ZERO)
    standing: dict[Dimensions, tuple[Decimal, int]] = {}  # each level, and since when

    def extend(dimensions: Dimensions, until: int) -> None:
        level, since = standing.get(dimensions, (ZERO, start))
        areas[dimensions] = EXACT.fma(level, until - max(since, start), areas[dimensions])

    for (_, first, last), summary in summaries:
        for series in summary.series if first < end else ():
            if first >= start:
                extend(series.dimensions, series.at)
                areas[series.dimensions] = EXACT.add(areas[series.dimensions], series.area)
            level = cast(Decimal, series.value)
            if not aggregator.event_replaces_level and series.dimensions in standing:
                # A summary counts from 0, so the earlier level lies under all of it.
                earlier, _ = standing[series.dimensions]
                level = EXACT.add(level, earlier)
                if first >= start:
                    area = areas[series.dimensions]
                    areas[series.dimensions] = EXACT.fma(earlier, last - series.at, area)
            standing[series.dimensions] = level, last
    for dimensions in standing:
        extend(dimensions, end)
    return areas
