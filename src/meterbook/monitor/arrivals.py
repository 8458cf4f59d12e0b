"""When events happened and when they arrived, as a table for SQL."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from meterbook.log.scope import Scope
from meterbook.log.view import View
from meterbook.workbench import Workbench, load

ARRIVALS = pa.schema(
    {
        "seq": pa.int64(),
        "customer": pa.string(),
        "source": pa.string(),
        "backfill": pa.bool_(),
        "occurred_at": pa.int64(),
        "ingested_at": pa.int64(),
    }
)


def in_log(view: View, scope: Scope) -> Iterator[pa.Table]:
    """Each event's first arrival. A correction says nothing of how late usage comes."""
    for events in view.versions(scope, [*ARRIVALS.names, "corrects"]):
        yield events.filter(pc.is_null(events["corrects"])).select(ARRIVALS.names)


def load_arrivals(bench: Workbench, tables: Iterable[pa.Table]) -> None:
    """Makes `arrivals`, with `late` in microseconds and the `path` that each event came by."""
    load(bench, "delivered", ARRIVALS, tables)
    bench.execute("""
        CREATE TEMP VIEW arrivals AS SELECT *, ingested_at - occurred_at AS late,
            CASE WHEN backfill THEN 'backfills' WHEN source IS NULL THEN 'files' ELSE 'live' END
                AS path
        FROM delivered""")
