"""A meter's summary of part of one day, from which any aggregate over many days is exact."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import chain
from typing import Any

from msgspec import Struct

from meterbook.catalog.model import Meter
from meterbook.core import decimals
from meterbook.core.instants import DAY
from meterbook.core.runtime.duckdb_sessions import DuckDBSession, duckdb_session, fill, table_of
from meterbook.metering import levels, sql, tables
from meterbook.metering.aggregations.base import CarriedLevel, Partial
from meterbook.metering.merging import Cells, Summarized, merged_cells
from meterbook.metering.queries import EventReader, key_of
from meterbook.metering.values import Values, dimension_columns
from meterbook.rating.usage import Dimensions

# A customer, and times from the first up to the second, within one UTC day.
Piece = tuple[str, int, int]

_IN_PIECES = f"""JOIN pieces ON customer = owner AND occurred_at // {DAY} = lo // {DAY}
    AND lo <= occurred_at AND occurred_at < hi"""


class SeriesSummary(Struct, frozen=True, array_like=True, gc=False):
    """The readable events with one combination of dimensions."""

    dimensions: Dimensions
    events: int
    # What the aggregation's `to_rollup` gives. For a level that carries over: the last level,
    # and the time of the first.
    value: Decimal | Partial
    at: int
    area: Decimal = decimals.ZERO  # under its levels, from then to the piece's end
    distinct: Sequence[str] = ()


class Summary(Struct, array_like=True, gc=False):
    series: list[SeriesSummary] = []
    unreadable: int = 0


def summarize(
    view: EventReader, meters: Mapping[str, Meter], pieces: Collection[Piece]
) -> dict[tuple[str, Piece], Summary]:
    """By meter and piece. A piece with none of a meter's events has no summary."""
    listed, fields = list(pieces), sql.Fields(list(meters.values()))
    found: dict[tuple[str, Piece], Summary] = {}
    if not listed or not meters:
        return found
    with duckdb_session() as session:
        numbered = ((number, *piece) for number, piece in enumerate(listed))
        session.register("pieces", table_of(numbered, "piece", "owner", "lo", "hi"))
        summarized = Summarized(view, listed, meters.values())
        parts = [its for cells in summarized.parts() for its in _merged(session, meters, cells)]
        readings = f"""
            SELECT * EXCLUDE (seq, corrects, backfill, customer, owner, lo)
            FROM ({fields.added_to("part")}) {_IN_PIECES}"""
        events = tables.events_for([summarized.rest], listed, list(meters.values()))
        scanned = meters if fill(session, "readings", readings, events) else {}
        read = (
            (n, *its) for n, meter in scanned.items() for its in _series(session, meter, fields)
        )
        for name, piece, unreadable, series in chain(parts, read):
            summary = found.setdefault((name, listed[piece]), Summary())
            summary.unreadable += unreadable
            summary.series += [series] if series else []
    for (name, _), summary in found.items() if parts else ():
        summary.series = _combined(meters[name], summary.series)
    return found


def _merged(
    session: DuckDBSession, meters: Mapping[str, Meter], cells: Cells
) -> Iterator[tuple[str, int, int, SeriesSummary | None]]:
    """As `_series`, for each meter, from the summaries of archived batches."""
    for name, meter in meters.items():
        if (key := key_of(meter)) not in cells:
            continue
        session.register("summaries", cells[key])
        source, aggregator = f"(FROM summaries {_IN_PIECES})", meter.aggregator
        group = ", ".join(["piece", *dimension_columns(meter)])
        seen = {}
        if aggregator.counts_distinct_values:
            values = f"SELECT {group}, unnest(seen) AS value FROM {source}"
            query = f"SELECT list_sort(list(DISTINCT value)), {group} FROM ({values}) GROUP BY ALL"
            seen = {tuple(cell): its for its, *cell in session.execute(query).fetchall()}
        for unreadable, _, events, *cell, partial in merged_cells(
            session, aggregator, source, group
        ):
            series = None
            if events:
                value, at = aggregator.to_rollup(partial)
                distinct = seen.get(tuple(cell), ())
                series = SeriesSummary(tuple(cell[1:]), events, value, at, distinct=distinct)
            yield name, cell[0], unreadable, series


def _combined(meter: Meter, parts: Sequence[SeriesSummary]) -> list[SeriesSummary]:
    """One for each combination of dimensions, in the order that SQL gives them."""
    aggregator, whole = meter.aggregator, dict[Dimensions, SeriesSummary]()
    for part in parts:
        if other := whole.get(part.dimensions):
            partials = (aggregator.from_rollup(its.value, its.at) for its in (other, part))
            value, at = aggregator.to_rollup(aggregator.merge(*partials))
            distinct = sorted({*other.distinct, *part.distinct}) or ()
            events = other.events + part.events
            part = SeriesSummary(part.dimensions, events, value, at, distinct=distinct)
        whole[part.dimensions] = part
    order = sorted(whole, key=lambda values: [(value is None, value) for value in values])
    return [whole[dimensions] for dimensions in order]


def _series(
    session: DuckDBSession, meter: Meter, fields: sql.Fields
) -> Iterator[tuple[int, int, SeriesSummary | None]]:
    """Each series' piece, its unreadable events, and the summary of any others."""
    values, aggregator = Values(sql.MeterSql(meter, fields)), meter.aggregator
    source, group = values.quick(), ", ".join(["piece", *values.dimensions])
    distinct = "list_sort(list(DISTINCT value) FILTER (value IS NOT NULL))"
    columns = [distinct if aggregator.counts_distinct_values else "NULL", group]
    areas = {}
    if isinstance(aggregator, CarriedLevel):
        areas = _areas(session, aggregator, source := values.exact(session), group)
    counts = "count(*) - count(value), count(value)"
    selected = ", ".join([counts, *columns, *aggregator.partial_sql])

    def grouped(events: str) -> list[Any]:
        query = f"SELECT {selected} FROM {events} GROUP BY {group} ORDER BY {group}"
        return session.execute(query).fetchall()

    found, width = grouped(source), len(values.dimensions)
    if not areas and any(row[0] for row in found):  # SQL may only be unsure of them
        found = grouped(values.exact(session))
    for unreadable, events, seen, piece, *rest in found:
        dimensions, aggregates = tuple(rest[:width]), rest[width:]
        if not events:
            yield piece, unreadable, None
        elif areas:
            yield piece, unreadable, SeriesSummary(dimensions, events, *areas[piece, *dimensions])
        else:
            value, at = aggregator.to_rollup(aggregator.partial_of(aggregates))
            series = SeriesSummary(dimensions, events, value, at, distinct=seen or ())
            yield piece, unreadable, series


def _areas(
    session: DuckDBSession, aggregator: CarriedLevel, source: str, group: str
) -> dict[tuple[Any, ...], tuple[Decimal, int, Decimal]]:
    """By piece and dimensions: the last level, the time of the first, and the area from then."""
    level = aggregator.level_sql("value", f"(PARTITION BY {group} ORDER BY occurred_at)")
    lasting = f"lead(since, 1, hi) OVER (PARTITION BY {group} ORDER BY since) - since"
    query = f"""
        SELECT arg_max(value, since), min(since), sum(level // {levels.HALF} * lasts),
            sum(level % {levels.HALF} * lasts), {group}
        FROM (
            SELECT *, {levels.IN_UNITS} AS level, {lasting} AS lasts FROM (
                SELECT {group}, hi, occurred_at AS since, {level} AS value
                FROM {source} WHERE value IS NOT NULL GROUP BY {group}, hi, occurred_at)
        ) GROUP BY ALL"""
    return {
        tuple(key): (
            last.normalize(decimals.EXACT),
            first_at,
            levels.from_units(high * levels.HALF + low),
        )
        for last, first_at, high, low, *key in session.execute(query).fetchall()
    }
