"""Usage up to the present, from the rollups and the part of the log that they have yet to see."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import pairwise
from typing import cast

from meterbook.catalog.model import Meter
from meterbook.core.decimals import EXACT, ZERO
from meterbook.core.instants import DAY
from meterbook.events.store import chain
from meterbook.events.store.view import View
from meterbook.metering import rollups
from meterbook.metering.aggregations.base import CarriedLevel, Tally
from meterbook.metering.children import add_usage, child_queries
from meterbook.metering.queries import UsageQuery
from meterbook.metering.summaries import Piece, Summary, summarize
from meterbook.rating.usage import Cell, Dimensions, MeterUsage, Usage
from meterbook.storage import schema
from meterbook.storage.database import Database

_CUSTOMERS_AT_ONCE = 250

_Summaries = list[tuple[Piece, Summary]]


def measure_live(database: Database, queries: Sequence[UsageQuery]) -> Iterator[tuple[int, Usage]]:
    """Each query's number, with what `measure` would give it with no bounds."""
    children = [(n, child) for n, query in enumerate(queries) for child in child_queries(query)]
    by_parent = defaultdict(list)
    for place, usage in _measure(database, [child.query for _, child in children]):
        by_parent[children[place][0]].append((usage, children[place][1]))
    for number, usage in _measure(database, queries):
        for childs, child in by_parent.pop(number, ()):
            add_usage(usage, childs, child)
        yield number, usage


def _measure(database: Database, queries: Sequence[UsageQuery]) -> Iterator[tuple[int, Usage]]:
    numbers = defaultdict(list)
    for number, query in enumerate(queries):
        numbers[query.customer].append(number)
    customers = sorted(numbers)
    for start in range(0, len(customers), _CUSTOMERS_AT_ONCE):
        some = [n for name in customers[start : start + _CUSTOMERS_AT_ONCE] for n in numbers[name]]
        summaries = _summaries(database, [queries[number] for number in some])
        for number in some:
            query = queries[number]
            yield (
                number,
                {
                    name: _combined(
                        meter, summaries[rollups.key_of(meter), query.customer], query.edges
                    )
                    for name, meter in query.meters.items()
                },
            )


def _summaries(
    database: Database, queries: Sequence[UsageQuery]
) -> dict[tuple[str, str], _Summaries]:
    """By meter's key and customer: summaries in order, none of which spans a query's edge."""
    meters = {rollups.key_of(meter): meter for query in queries for meter in query.meters.values()}
    edges: dict[str, set[int]] = defaultdict(set)
    for query in queries:
        edges[query.customer].update(query.edges)
    first, last = min(map(min, edges.values())) // DAY, max(map(max, edges.values())) // DAY
    carried, table = [key for key, meter in meters.items() if meter.carries_over], schema.rollups
    wanted = table.c.customer.in_(edges), table.c.meter.in_(meters), table.c.day <= last
    with database.read() as tx:
        view, reached = View(database, chain.head_of(tx).seq), rollups.positions(tx)
        stored = list(
            rollups.stored(tx, *wanted, (table.c.day >= first) | table.c.meter.in_(carried))
        )
    behind = min((reached.get(key, 0) for key in meters), default=view.cut)
    redo = rollups.changed_days(view, edges, behind) | {
        day for (_, day), _, sound in stored if not sound
    }
    # A day that holds an edge, as in most time zones, is summarized in parts.
    redo |= {
        rollups.whole_day(name, at // DAY) for name, its in edges.items() for at in its if at % DAY
    }
    pieces = [
        (name, *ends)
        for name, start, end in redo
        if (carried or start >= first * DAY) and start <= last * DAY
        for ends in pairwise(sorted({start, end, *(at for at in edges[name] if start < at < end)}))
    ]
    every = {bucket: summary for bucket, summary, _ in stored if summary and bucket[1] not in redo}
    found: dict[tuple[str, str], _Summaries] = defaultdict(list)
    for (key, piece), summary in sorted(
        (every | summarize(view, meters, pieces)).items(), key=lambda pair: pair[0]
    ):
        found[key, piece[0]].append((piece, summary))
    return found


def _combined(meter: Meter, summaries: _Summaries, edges: Sequence[int]) -> MeterUsage:
    aggregator = meter.aggregator
    usage, seen = MeterUsage(aggregator), defaultdict(set)
    for (_, start, _), summary in summaries:
        if not edges[0] <= start < edges[-1]:
            continue
        place = bisect_right(edges, start) - 1
        usage.unreadable += summary.unreadable
        for series in summary.series:
            cell: Cell = place, series.dimensions
            usage.add(cell, Tally(series.events, aggregator.from_rollup(series.value, series.at)))
            for value in series.distinct:
                seen[value].add(cell)
    usage.distinct = Counter(map(frozenset, seen.values()))
    if isinstance(aggregator, CarriedLevel):
        for place, (start, end) in enumerate(pairwise(edges)):
            for dimensions, area in _areas(aggregator, summaries, start, end).items():
                if area:
                    usage.add((place, dimensions), Tally(0, (area,)))
    return usage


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
