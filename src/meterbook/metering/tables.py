"""Jobs as tables that SQL can join events to, and the events that they need."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import msgspec
import pyarrow as pa

from meterbook.catalog.model import Meter
from meterbook.core.runtime.workbench import gathered
from meterbook.events.store.scope import Scope
from meterbook.metering.jobs import Events, Job

_ROWS_AT_ONCE = 750_000
COLUMNS = ["seq", "corrects", "backfill", "customer", "type", "occurred_at"]
_SEQS = pa.list_(pa.int64())
_WAIVER = pa.struct(
    {"after": pa.int64(), "through": pa.int64(), "spared": _SEQS, "age_cut": pa.int64()}
)


def bounds_table(jobs: Sequence[Job], **more: pa.Array) -> pa.Table:
    """A row for each job, with the columns that `sql.standing` reads."""
    waivers = [msgspec.to_builtins(job.bounds.waivers) or None for job in jobs]
    return pa.table(
        {
            "owner": pa.array([job.customer for job in jobs], pa.string()),
            "age_cut": pa.array([job.bounds.age_cut for job in jobs], pa.int64()),
            "moved_in": pa.array([job.bounds.moved_in for job in jobs], _SEQS),
            "ageless": pa.array([job.bounds.ageless for job in jobs], _SEQS),
            "waivers": pa.array(waivers, pa.list_(_WAIVER)),
            "up_to": pa.array([job.up_to for job in jobs], pa.int8()),
            **more,
        }
    )


def events_for(
    views: Sequence[Events], times: Iterable[tuple[str, int, int]], meters: Sequence[Meter]
) -> Iterator[pa.Table]:
    """The standing events that cover each customer's times, a large part at a time."""
    scope = Scope.covering(times, {one.event for one in meters})
    columns = [*COLUMNS, "data"] if any(meter.fields for meter in meters) else COLUMNS
    scans = (view.standing(scope, columns) for view in views)
    return gathered((part.select(columns) for part in chain(*scans)), _ROWS_AT_ONCE)
