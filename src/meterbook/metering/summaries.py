"""A meter's summary of part of one day, from which any aggregate over many days is exact."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

from msgspec import Struct

from meterbook.catalog.model import Meter
from meterbook.core import decimals
from meterbook.core.instants import DAY
from meterbook.core.runtime.duckdb_sessions import DuckDBSession, duckdb_session, fill, table_of
from meterbook.events.store.view import View
from meterbook.metering import levels, sql, tables
from meterbook.metering.values import Values
from meterbook.rating.usage import Dimensions

# A customer, and times from the first up to the second, within one UTC day.
Piece = tuple[str, int, int]


class SeriesSummary(Struct, frozen=True, array_like=True, gc=False):
    """The readable events with one combination of dimensions."""

    dimensions: Dimensions
    events: int
    # Their sum, extreme or latest value; the last level, for a time-weighted meter.
    value: Decimal
    at: int  # when the latest value was reported; for a time-weighted meter, the first
    area: Decimal = decimals.ZERO  # under its levels, from then to the piece's end
    distinct: Sequence[str] = ()


class Summary(Struct, array_like=True, gc=False):
    series: list[SeriesSummary] = []
    unreadable: int = 0


def summarize(
    view: View, meters: Mapping[str, Meter], pieces: Collection[Piece]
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
                summary.series += [series] if series.events else []
    return found


def _series(
    session: DuckDBSession, meter: Meter, fields: sql.Fields
) -> Iterator[tuple[int, int, SeriesSummary]]:
    values = Values(sql.MeterSql(meter, fields), "readings", "true")
    source, group = values.exact(session), ", ".join(["piece", *values.dimensions])
    aggregate = sql.AGGREGATES.get(meter.aggregation, "0, 0")
    distinct = "list_sort(list(DISTINCT value) FILTER (value IS NOT NULL))"
    areas = _areas(session, source, group) if meter.carries_over else {}
    query = f"""
        SELECT count(*) - count(value), count(value), {aggregate},
            {distinct if meter.aggregation == "unique_count" else "NULL"}, {group}
        FROM {source} GROUP BY {group} ORDER BY {group}"""
    for unreadable, events, value, at, seen, *key in session.execute(query).fetchall():
        value, at, area = areas.get(tuple(key), (value or 0, at or 0, decimals.ZERO))
        number = Decimal(value).normalize(decimals.EXACT)
        yield (
            key[0],
            unreadable,
            SeriesSummary(tuple(key[1:]), events, number, at, area, seen or ()),
        )


def _areas(session: DuckDBSession, source: str, group: str) -> dict[tuple[Any, ...], Any]:
    lasting = f"lead(since, 1, hi) OVER (PARTITION BY {group} ORDER BY since) - since"
    query = f"""
        SELECT arg_max(value, since), min(since), sum(level // {levels.HALF} * lasts),
            sum(level % {levels.HALF} * lasts), {group}
        FROM (
            SELECT *, {levels.IN_UNITS} AS level, {lasting} AS lasts FROM (
                SELECT {group}, hi, occurred_at AS since, max(value) AS value
                FROM {source} WHERE value IS NOT NULL GROUP BY ALL)
        ) GROUP BY ALL"""
    return {
        tuple(key): (last, first_at, levels.from_units(high * levels.HALF + low))
        for last, first_at, high, low, *key in session.execute(query).fetchall()
    }
