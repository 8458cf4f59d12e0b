"""Levels that carry over, as a time-weighted meter's does: the area under each series."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from itertools import pairwise
from typing import Any, cast

import pyarrow as pa

from meterbook.accounts.terms import Level
from meterbook.catalog.model import Meter
from meterbook.core import codec, decimals
from meterbook.core.decimals import trimmed
from meterbook.core.instants import from_micros
from meterbook.core.runtime.duckdb_sessions import DuckDBSession, duckdb_session, table_of
from meterbook.events.store.scope import ALWAYS
from meterbook.metering import sql, tables
from meterbook.metering.aggregations.base import CarriedLevel, Tally
from meterbook.metering.billability import BILLABILITY, is_measured
from meterbook.metering.queries import EventReader, UsageQuery
from meterbook.metering.values import Values
from meterbook.rating.seats import LevelHistory
from meterbook.rating.usage import Dimensions, MeterUsage

# A level in units of 10^-12, times microseconds, can pass 128 bits; so it is summed in two halves.
HALF = 10**15
IN_UNITS = f"""CAST(trunc(value) AS HUGEINT) * {10**decimals.PLACES}
    + CAST((value - trunc(value)) * {10**decimals.PLACES} AS HUGEINT)"""


def add_areas(
    views: Sequence[EventReader],
    meter: Meter,
    aggregator: CarriedLevel,
    queries: Sequence[tuple[UsageQuery, MeterUsage]],
) -> None:
    """Put each slice's area into usage that already counts the period's own events."""
    # Queries that see the same events share a lane, so that many periods cost one pass.
    lanes: dict[object, int] = {}
    lane_queries, edges = list[UsageQuery](), list[tuple[int, int, int]]()
    for number, (query, _) in enumerate(queries):
        lane = lanes.setdefault((query.customer, query.bounds, query.up_to), len(lanes))
        if lane == len(lane_queries):
            lane_queries.append(query)
        edges += ((lane, number, at) for at in query.edges)
    with duckdb_session() as session:
        _register_lanes(session, lane_queries)
        times = [(query.customer, 0, query.edges[-1]) for query, _ in queries]
        if not _load_reports(session, views, meter, times):
            return
        session.register("edges", table_of(edges, "lane", "query_id", "edge"))
        found = session.execute(_at_each_edge(aggregator)).fetchall()
        if meter.refuses_negative_level:
            for number, events, seq in session.execute(_below_zero(aggregator)).fetchall():
                queries[number][1].add_unreadable(events, seq)
    areas: dict[tuple[int, Dimensions], dict[int, int]] = {}
    for number, dimensions, edge, since, level, high, low, broken_at, broken_seq in found:
        query, usage = queries[number]
        area = 0 if since is None else high * HALF + low + level * (edge - since)
        areas.setdefault((number, tuple(dimensions)), {})[edge] = area
        if edge == query.edges[0] and broken_at is not None:
            is_replaced = aggregator.event_replaces_level and broken_at < (since or 0)
            if not is_replaced:
                usage.add_unreadable(1, broken_seq)  # the level that would carry in
    for (number, dimensions), up_to in areas.items():
        query, usage = queries[number]
        for place, (start, end) in enumerate(pairwise(query.edges)):
            if area := up_to[end] - up_to[start]:
                usage.add((place, dimensions), Tally(0, (from_units(area),)))


def histories(
    view: EventReader, wanted: Sequence[tuple[str, Mapping[str, Meter]]]
) -> list[LevelHistory]:
    """For each customer and their meters: every change in a level, of all the events that stand."""
    found: list[dict[str, list[Level]]] = [{} for _ in wanted]
    asking: dict[bytes, tuple[Meter, list[tuple[int, str]]]] = {}
    for place, (_, meters) in enumerate(wanted):
        for name, meter in meters.items():
            asking.setdefault(codec.encode_sorted(meter), (meter, []))[1].append((place, name))
    for meter, askers in asking.values():
        customers = [wanted[place][0] for place, _ in askers]
        for lane, series, since, level in _changes(view, meter, customers):
            place, name = askers[lane]
            change = Level(name, tuple(series), from_micros(since), trimmed(from_units(level)))
            found[place].setdefault(name, []).append(change)
    return [*found]


def _changes(view: EventReader, meter: Meter, customers: Sequence[str]) -> list[Any]:
    aggregator = cast(CarriedLevel, meter.aggregator)
    level = aggregator.level_sql("level", window := "(PARTITION BY lane, series ORDER BY since)")
    with duckdb_session() as session:
        _register_lanes(session, [UsageQuery(customer, (), {}) for customer in customers])
        if not _load_reports(session, [view], meter, [(name, *ALWAYS) for name in customers]):
            return []
        return session.execute(f"""
            FROM (
                SELECT lane, series, since, {level} AS level
                FROM reports WHERE level IS NOT NULL GROUP BY lane, series, since
            ) QUALIFY level <> lag(level, 1, 0) OVER {window} ORDER BY ALL""").fetchall()


def still_in_force(
    view: EventReader, meter: Meter, limits: Mapping[str, tuple[int, int]], revised: pa.Array
) -> pa.Array:
    """The seqs of the reports from before each customer's time on which later levels rest.

    Those are each series' last report that is beyond doubt, and all after it. Such a report has
    arrived by the customer's cut, can be read, and is none of the `revised`.
    """
    with duckdb_session() as session:
        ends = table_of([*limits.values()], "ends", "cut").to_pydict()
        columns = {name: pa.array(its, pa.int64()) for name, its in ends.items()}
        _register_lanes(session, [UsageQuery(customer, (), {}) for customer in limits], **columns)
        times = [(customer, 0, end) for customer, (end, _) in limits.items()]
        if not _load_reports(session, [view], meter, times):
            return pa.array([], pa.int64())
        session.register("revised", pa.table({"seq": revised}))
        found = session.sql("""
            SELECT seq FROM (
                SELECT *, level IS NOT NULL AND seq <= cut AND seq NOT IN (FROM revised) AS is_sure
                FROM reports JOIN lanes USING (lane) WHERE since < ends
            ) QUALIFY since >= max(if(is_sure, since, 0)) OVER (PARTITION BY lane, series)""")
        return found.to_arrow_table()["seq"].combine_chunks()


def from_units(area: int) -> Decimal:
    return Decimal(area).scaleb(-decimals.PLACES, decimals.EXACT)


def _register_lanes(session: DuckDBSession, lanes: Sequence[UsageQuery], **more: pa.Array) -> None:
    session.register("lanes", tables.bounds_table(lanes, lane=pa.arange(0, len(lanes)), **more))


def _load_reports(
    session: DuckDBSession,
    views: Sequence[EventReader],
    meter: Meter,
    times: Sequence[tuple[str, int, int]],
) -> bool:
    fields = sql.Fields([meter])
    visible = is_measured(BILLABILITY)
    values = Values(sql.MeterSql(meter, fields))
    loaded = False
    for part in tables.events_for(views, times, [meter]):
        session.register("part", part)
        session.execute(f"CREATE OR REPLACE TEMP TABLE readings AS {fields.added_to('part')}")
        session.execute(f"""
            {"INSERT INTO reports" if loaded else "CREATE TEMP TABLE reports AS"}
            SELECT lane, CAST([{", ".join(values.dimensions)}] AS VARCHAR[]) AS series, seq,
                occurred_at AS since,
                {IN_UNITS} AS level
            FROM {values.exact(session)} JOIN lanes ON customer = owner WHERE {visible}""")
        loaded = True
    return loaded


def _below_zero(aggregator: CarriedLevel) -> str:
    """For each query: how often a level that is in force in its time is negative, and a cause."""
    window = "(PARTITION BY lane, series ORDER BY since)"
    return f"""
    WITH points AS (
        SELECT lane, series, since, arg_min(seq, (reports.level, seq)) AS seq,
            {aggregator.level_sql("level", window)} AS level,
            lead(since, 1, {ALWAYS[1]}) OVER {window} AS until
        FROM reports WHERE level IS NOT NULL GROUP BY lane, series, since
    )
    SELECT query_id, count(*), arg_min(seq, (since, seq)) FROM points
    JOIN (SELECT lane, query_id, min(edge) AS lo, max(edge) AS hi FROM edges GROUP BY ALL)
        USING (lane)
    WHERE level < 0 AND since < hi AND lo < until GROUP BY query_id"""


def _at_each_edge(aggregator: CarriedLevel) -> str:
    """For each series at each edge: the level in force, since when, and the area up to then."""
    level = aggregator.level_sql("level", "(PARTITION BY id ORDER BY since)")
    return f"""
    WITH numbered AS MATERIALIZED (
        SELECT row_number() OVER () AS id, * FROM (SELECT DISTINCT lane, series FROM reports)
    ), known AS (
        SELECT id, seq, since, level FROM reports JOIN numbered USING (lane, series)
    ), points AS (
        SELECT id, since, {level} AS level FROM known WHERE level IS NOT NULL GROUP BY id, since
    ), steps AS (
        SELECT *, lag(level, 1, 0) OVER w AS earlier, since - lag(since, 1, since) OVER w AS lasted
        FROM points WINDOW w AS (PARTITION BY id ORDER BY since)
    ), running AS (
        SELECT id, since, level,
            sum(earlier // {HALF} * lasted) OVER w AS high,
            sum(earlier % {HALF} * lasted) OVER w AS low
        FROM steps WINDOW w AS (PARTITION BY id ORDER BY since ROWS UNBOUNDED PRECEDING)
    ), broken AS (
        SELECT id, since, min(seq) AS seq FROM known WHERE level IS NULL GROUP BY ALL
    )
    SELECT query_id, series, edge, running.since, level, high, low, broken.since, broken.seq
    FROM (SELECT * FROM edges JOIN numbered USING (lane)) AS asked
    ASOF LEFT JOIN running ON asked.id = running.id AND edge >= running.since
    ASOF LEFT JOIN broken ON asked.id = broken.id AND edge > broken.since"""
