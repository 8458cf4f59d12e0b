"""Adds up an archived batch once, with the same SQL as any scan, so that readers need not.

Each meter gets a table of cells: a customer, a quarter of an hour and a combination of dimensions,
with the aggregation's partial result. Seqs in them count from the batch's first.
"""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime, timedelta

import pyarrow as pa
from sqlalchemy import Connection, select

from meterbook.catalog import catalog_store
from meterbook.catalog.model import Catalog, Meter
from meterbook.core.runtime.duckdb_sessions import DuckDBSession, duckdb_session, fill, gathered
from meterbook.events.store import chain, summary_store
from meterbook.events.store.outlines import QUARTER
from meterbook.metering import sql
from meterbook.metering.queries import FilteredOut, key_of
from meterbook.metering.values import Values
from meterbook.storage.schema import catalogs

COUNTS = "counts"  # the table of events by the meters that read them, each a column under its key
COLUMNS = ["seq", "customer", "type", "occurred_at", "data"]
# Longer than a monthly period takes late usage by default. Beyond it, the archive is read.
RECENT = timedelta(days=125)
_ROWS_AT_ONCE = 750_000


def wanted_meters(tx: Connection, now: datetime) -> dict[str, Meter]:
    """By key, all that may be asked of new events: a closed period keeps the meters that it had."""
    since = select(catalogs.c.version).where(catalogs.c.seq > chain.cut_at(tx, now - RECENT))
    latest = catalog_store.catalog_version(tx)
    first = min(tx.scalars(since), default=latest + 1) - 1
    versions = (catalog_store.catalog_at(tx, number) for number in range(first, latest + 1))
    return {key_of(meter): meter for catalog in versions for meter in _asked_under(catalog)}


def _asked_under(catalog: Catalog) -> Iterator[Meter]:
    """Its meters, and those by which the close and `unbilled` look for usage that none bills."""
    meters = [meter for meter in catalog.meters.values() if not meter.carries_over]
    yield from meters
    yield from (meter.as_count() for meter in meters if catalog.default_subscription)
    for kind in catalog.streamed_types:
        yield Meter(kind, "count")
        for plan in catalog.plans.values():
            priced = [catalog.meters[name] for name in plan.meters]
            billing = [meter for meter in priced if meter.event == kind]
            if billing and all(meter.filter_fields for meter in billing):
                yield FilteredOut.by(billing)


def summarize_batch(parts: Iterable[pa.Table], meters: Mapping[str, Meter]) -> dict[str, bytes]:
    """As they are stored: the counts, and each meter whose type the events have."""
    fields = sql.Fields(list(meters.values()))
    readings = f"SELECT *, occurred_at // {QUARTER} AS quarter FROM ({fields.added_to('part')})"
    with duckdb_session() as session:
        if not fill(session, "readings", readings, gathered(parts, _ROWS_AT_ONCE)):
            return {}
        types = {
            kind for (kind,) in session.execute("SELECT DISTINCT type FROM readings").fetchall()
        }
        reading = {
            key: sql.MeterSql(its, fields) for key, its in meters.items() if its.event in types
        }
        tables = {key: _cells(session, meter) for key, meter in reading.items()}
        tables[COUNTS] = _counts(session, reading)
    return {name: summary_store.packed(table) for name, table in tables.items()}


def _counts(session: DuckDBSession, meters: Mapping[str, sql.MeterSql]) -> pa.Table:
    reads = "".join(
        f', coalesce({meter.reads()}, false) AS "{key}"' for key, meter in meters.items()
    )
    query = f"""
        SELECT * EXCLUDE (type, quarter) FROM (
            SELECT customer, type, quarter, min(occurred_at) AS occurred_at, count(*) AS events,
                sum(seq) AS seqs, sum(seq * seq) AS squares {reads}
            FROM readings GROUP BY ALL)"""
    return session.sql(query).to_arrow_table()


def _cells(session: DuckDBSession, meter: sql.MeterSql) -> pa.Table:
    values, aggregator = Values(meter), meter.meter.aggregator
    columns = [
        *("customer", *values.dimensions, "min(occurred_at) AS occurred_at"),
        "count(*) - count(value) AS unreadable, min(seq) FILTER (value IS NULL) AS first",
        "count(value) AS events",
        *(f"{partial} AS partial{n}" for n, partial in enumerate(aggregator.partial_sql)),
    ]
    if aggregator.counts_distinct_values:
        columns.append("list(DISTINCT value) FILTER (value IS NOT NULL) AS seen")

    def cells(source: str) -> pa.Table:
        cell = ", ".join(["customer", "quarter", *values.dimensions])
        query = f"SELECT {', '.join(columns)} FROM {source} GROUP BY {cell} ORDER BY {cell}"
        return session.sql(query).to_arrow_table()

    table = cells(values.quick())
    is_unsure = table["first"].null_count < len(table)
    return cells(values.exact(session)) if is_unsure else table
