"""Merges the summaries of a group's members into the group's own."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import pyarrow as pa
from sqlalchemy import Connection

from meterbook.catalog.model import Meter
from meterbook.core.runtime.duckdb_sessions import duckdb_session
from meterbook.events.store import summary_store
from meterbook.events.store.batch_ranges import BatchRange
from meterbook.events.store.outlines import QUARTER
from meterbook.metering.batch_summaries import COUNTS
from meterbook.metering.merging import SEQS, SQUARES, joined, placed
from meterbook.metering.values import dimension_columns

# Of the members' summaries of one meter. Larger ones, of values that do not merge, stay apart.
_LARGEST = 32 << 20


def load_members(
    tx: Connection, members: Sequence[BatchRange], meters: Mapping[str, Meter]
) -> Mapping[str, pa.Table]:
    """The cells of each meter that all of them have."""
    sizes = [summary_store.sizes_of(tx, member) for member in members]
    names = {key for key in (COUNTS, *meters) if sum(its.get(key, 0) for its in sizes) <= _LARGEST}
    held = defaultdict[str, list[pa.Table]](list)
    for member in members:
        wanted = {key for key in names if key == COUNTS or meters[key].event in member.types}
        stored = summary_store.load(tx, member, wanted)
        names -= wanted - stored.keys()
        for name, cells in stored.items():
            held[name].append(placed(cells, member))
    return joined({name: held[name] for name in names & held.keys()}) if COUNTS in names else {}


def merged(cells: Mapping[str, pa.Table], meters: Mapping[str, Meter]) -> dict[str, bytes]:
    found = {}
    with duckdb_session() as session:
        for name, table in cells.items():
            session.register("cells", table)
            query = (
                _counts([*cells.keys() - {COUNTS}]) if name == COUNTS else _of_meter(meters[name])
            )
            found[name] = summary_store.packed(session.sql(query).to_arrow_table())
    return found


def _counts(keys: Sequence[str]) -> str:
    reads = "".join(f', coalesce("{key}", false) AS "{key}"' for key in keys)
    return f"""
        SELECT * EXCLUDE quarter FROM (
            SELECT customer, occurred_at // {QUARTER} AS quarter, min(occurred_at) AS occurred_at,
                CAST(sum(events) AS BIGINT) AS events,
                sum({SEQS}) AS seqs, sum({SQUARES}) AS squares {reads}
            FROM cells GROUP BY ALL)"""


def _of_meter(meter: Meter) -> str:
    aggregator = meter.aggregator
    if aggregator.merge_sql is None:
        return "SELECT * EXCLUDE (seq, first_seq) REPLACE (first_seq + first AS first) FROM cells"
    dimensions = dimension_columns(meter)
    columns = [
        *("customer", *dimensions, "min(occurred_at) AS occurred_at"),
        "CAST(sum(unreadable) AS BIGINT) AS unreadable, min(first_seq + first) AS first",
        "CAST(sum(events) AS BIGINT) AS events",
        *(f"{sql} AS partial{n}" for n, sql in enumerate(aggregator.merge_sql)),
    ]
    if aggregator.counts_distinct_values:
        columns.append("list_distinct(flatten(list(seen))) AS seen")
    cell = ", ".join(["customer", f"cells.occurred_at // {QUARTER}", *dimensions])
    return f"SELECT {', '.join(columns)} FROM cells GROUP BY {cell} ORDER BY {cell}"
