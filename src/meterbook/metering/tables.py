"""Queries as tables that SQL can join events to, and the events that they need."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import pyarrow as pa

from meterbook.catalog.model import Meter
from meterbook.core.runtime.duckdb_sessions import gathered
from meterbook.events.store.scope import Scope
from meterbook.metering.billability import bounds_columns
from meterbook.metering.queries import EventReader, UsageQuery

_ROWS_AT_ONCE = 750_000
COLUMNS = ["seq", "corrects", "backfill", "customer", "type", "occurred_at"]


def bounds_table(queries: Sequence[UsageQuery], **more: pa.Array) -> pa.Table:
    """A row for each query, with the columns that `BILLABILITY` reads."""
    return pa.table(
        {
            "owner": pa.array([query.customer for query in queries], pa.string()),
            **bounds_columns([query.bounds for query in queries]),
            "up_to": pa.array([query.up_to for query in queries], pa.int8()),
            **more,
        }
    )


def events_for(
    views: Sequence[EventReader], times: Iterable[tuple[str, int, int]], meters: Sequence[Meter]
) -> Iterator[pa.Table]:
    """The standing events that cover each customer's times, a large part at a time."""
    scope = Scope.covering(times, {meter.event for meter in meters})
    columns = [*COLUMNS, "data"] if any(meter.fields for meter in meters) else COLUMNS
    scans = (view.standing(scope, columns) for view in views)
    return gathered((part.select(columns) for part in chain(*scans)), _ROWS_AT_ONCE)
