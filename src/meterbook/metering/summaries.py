"""A meter's summary of part of one day, from which any aggregate over many days is exact."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

from msgspec import Struct

from meterbook.catalog.model import Meter
from meterbook.core import decimals
from meterbook.core.instants import DAY
from meterbook.core.runtime.duckdb_sessions import DuckDBSession, duckdb_session, fill, table_of
from meterbook.metering import levels, sql, tables
from meterbook.metering.aggregations.base import CarriedLevel, Partial
from meterbook.metering.queries import EventReader
from meterbook.metering.values import Values
from meterbook.rating.usage import Dimensions

# A customer, and times from the first up to the second, within one UTC day.
Piece = tuple[str, int, int]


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
        readings = f"""
            SELECT * EXCLUDE (seq, corrects, backfill, customer, owner, lo)
            FROM ({fields.added_to("part")}) JOIN pieces
                ON customer = owner AND occurred_at // {DAY} = lo // {DAY}
                AND lo <= occurred_at AND occurred_at < hi"""
        if not fill(
            session, "readings", readings, tables.events_for([view], listed, list(meters.values()))
        ):
            return found
        for name, meter in meters.items():
            for piece, unreadable, series in _series(session, meter, fields):
                summary = found.setdefault((name, listed[piece]), Summary())
                summary.unreadable += unreadable
                summary.series += [series] if series else []
    return found


def _series(
    session: DuckDBSession, meter: Meter, fields: sql.Fields
) -> Iterator[tuple[int, int, SeriesSummary | None]]:
    """Each series' piece, its unreadable events, and the summary of any others."""
    values, aggregator = Values(sql.MeterSql(meter, fields), "readings", "true"), meter.aggregator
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
