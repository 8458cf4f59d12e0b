"""The single events behind a quantity."""

from collections.abc import Iterator
from decimal import Decimal

import pyarrow as pa
from msgspec.structs import replace

from meterbook.catalog.model import Meter
from meterbook.core.decimals import plain, trimmed
from meterbook.core.runtime.duckdb_sessions import duckdb_session, fill, gathered, streamed
from meterbook.events.event import STORED
from meterbook.events.store.scope import Scope
from meterbook.metering import sql, tables
from meterbook.metering.aggregations.base import CarriedLevel
from meterbook.metering.billability import BILLABILITY
from meterbook.metering.children import each_customer
from meterbook.metering.queries import EventReader, UsageQuery
from meterbook.metering.values import Values

_COLUMNS = [
    "seq",
    "id",
    "request_id",
    "type",
    "occurred_at",
    "ingested_at",
    "source",
    "corrects",
    "backfill",
]
READING = pa.schema(
    [
        *map(STORED.field, _COLUMNS),
        ("value", pa.string()),  # null where the event is unreadable
        ("dimensions", pa.list_(pa.string())),
    ]
)


def billable_events(view: EventReader, usage_query: UsageQuery) -> Iterator[pa.Table]:
    """The query's billable events that its meters read, with earlier reports of a carried level.

    If the query goes up to another billability, it gives the events that have that one instead.
    """
    for own in each_customer(usage_query):
        yield from _billable_events(view, own)


def _billable_events(view: EventReader, usage_query: UsageQuery) -> Iterator[pa.Table]:
    meters = usage_query.meters.values()
    carried = any(meter.carries_over for meter in meters)
    start, end = usage_query.edges[0], usage_query.edges[-1]
    scope = Scope(
        {usage_query.customer: (0 if carried else start, end)}, {meter.event for meter in meters}
    )
    fields = sql.Fields(list(meters))
    read = [
        sql.MeterSql(meter, fields).reads()
        + f" AND occurred_at >= {start}" * (not meter.carries_over)
        for meter in meters
    ]
    query = f"""
        SELECT part.* FROM part, bounds
        WHERE {BILLABILITY} = up_to
            AND seq IN (SELECT seq FROM ({fields.added_to("part")}) WHERE {" OR ".join(read)})"""
    with duckdb_session() as session:
        session.register("bounds", tables.bounds_table([usage_query]))
        for part in gathered(view.standing(scope, [*_COLUMNS, "data"]), 200_000):
            session.register("part", part)
            yield from streamed(session, query, part.schema, part.num_rows)


def results_of(events: pa.Table, meter: Meter) -> dict[int, list[str | None]]:
    """By seq, for each event that the meter can read: its value, and its derived dimensions."""
    fields = sql.Fields([meter])
    values = Values(sql.MeterSql(meter, fields))
    derived = (values.dimensions[meter.dimensions.index(name)] for name in meter.derive)
    with duckdb_session() as session:
        fill(session, "readings", fields.added_to("part"), [events])
        columns = ", ".join(["seq", "value", *derived])
        query = f"SELECT {columns} FROM {values.exact(session)} WHERE value IS NOT NULL"
        found = session.execute(query).fetchall()
    return {
        seq: [plain(trimmed(value)) if isinstance(value, Decimal) else str(value), *dimensions]
        for seq, value, *dimensions in found
    }


def readings(view: EventReader, usage_query: UsageQuery, meter: Meter) -> pa.Table:
    """The events that a meter reads in a query, in order of time, with the levels that carry in.

    A child's have their id after the dimensions.
    """
    own, *children = each_customer(usage_query)
    parts = [
        _readings(view, own, meter, None),
        *(_readings(view, its, meter, its.customer) for its in children),
    ]
    return pa.concat_tables(parts).sort_by([("occurred_at", "ascending"), ("seq", "ascending")])


def _readings(
    view: EventReader, usage_query: UsageQuery, meter: Meter, child: str | None
) -> pa.Table:
    fields, start = sql.Fields([meter]), usage_query.edges[0]
    values = Values(sql.MeterSql(meter, fields))
    with duckdb_session() as session:
        only = replace(usage_query, meters={"": meter})
        if not fill(session, "readings", fields.added_to("part"), _billable_events(view, only)):
            return READING.empty_table()
        series = ", ".join([f"occurred_at >= {start}", *values.dimensions])
        carries_in = f"""QUALIFY occurred_at >= {start} OR 1 = row_number() OVER (
            PARTITION BY {series} ORDER BY value IS NULL, occurred_at DESC, value DESC)"""
        aggregator = meter.aggregator
        only_last = isinstance(aggregator, CarriedLevel) and aggregator.event_replaces_level
        session.register("child", pa.table({"child_id": pa.array([child], pa.string())}))
        dimensions = [*values.dimensions, *["child_id"] * bool(child)]
        query = f"""
            SELECT {", ".join(_COLUMNS)}, CAST(value AS VARCHAR) AS value,
                CAST([{", ".join(dimensions)}] AS VARCHAR[]) AS dimensions
            FROM (FROM {values.exact(session)} {carries_in if only_last else ""}), child"""
        return pa.concat_tables(
            [READING.empty_table(), *streamed(session, query, READING, 100_000)]
        )
