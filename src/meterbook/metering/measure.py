"""Measures many queries in one scan of the log."""

from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from meterbook.core import codec
from meterbook.core.errors import Refused
from meterbook.core.instants import to_micros
from meterbook.core.runtime.duckdb_sessions import DuckDBSession, duckdb_session, table_of
from meterbook.events import deletions
from meterbook.events.store.view import View
from meterbook.metering import levels, sql, tables
from meterbook.metering.aggregations.base import CarriedLevel, Tally
from meterbook.metering.batch_summaries import COUNTS
from meterbook.metering.billability import BILLABILITY, Billability, is_measured
from meterbook.metering.children import add_measurement, child_queries, each_customer
from meterbook.metering.merging import SEQS, SQUARES, Cells, Summarized, merged_cells
from meterbook.metering.queries import (
    SIGNED_BITS,
    EventReader,
    Measurement,
    Shared,
    UsageQuery,
    key_of,
)
from meterbook.metering.values import Values, dimension_columns
from meterbook.rating.usage import MeterUsage

_MANY_EVENTS = 100_000  # in one part; with fewer, there is seldom another part to merge with
_MOST_HELD_CELLS = 300_000


def measure(
    view: EventReader, queries: Sequence[UsageQuery], staged: EventReader | None = None
) -> list[Measurement]:
    """Each query's usage at the view's cut. `staged` adds the events of a backfill's dry run."""
    children = [(n, child) for n, query in enumerate(queries) for child in child_queries(query)]
    results = _measure(view, [*queries, *(child.query for _, child in children)], staged)
    if isinstance(view, View):  # only now, since a deletion may have come during the scan
        refuse_deleted(view, [query for query in queries if query.is_of_a_period])
    for (number, child), measured in zip(children, results[len(queries) :], strict=True):
        add_measurement(results[number], measured, child)
    for query, result in zip(queries, results, strict=False):
        result.finer = result.usage
        if len(set(query.places)) < len(query.places):
            result.usage = {
                name: usage.regrouped(query.places) for name, usage in result.usage.items()
            }
    return results[: len(queries)]


def refuse_deleted(view: View, queries: Sequence[UsageQuery]) -> None:
    own = [its for query in queries for its in each_customer(query) if its.slices]
    if not own:
        return
    with view.database.read() as tx:
        deleted = deletions.load(tx, {query.customer for query in own})
    for query in own if deleted else ():
        if deleted.reaching(query.customer, query.slices[0]):
            raise Refused(f"that cannot be worked out: {deleted.in_words(query.customer)}")


def _measure(
    view: EventReader, queries: Sequence[UsageQuery], staged: EventReader | None
) -> list[Measurement]:
    results = [
        Measurement(
            {name: MeterUsage(meter.aggregator) for name, meter in query.meters.items()},
            boundaries=query.boundaries,
        )
        for query in queries
    ]
    meters = _distinct_meters(queries, results)
    if not meters:
        return results
    views = [view, staged] if staged else [view]
    with duckdb_session() as session:
        _Scan(session, queries, meters, results).run(views)
    for meter, usages in meters:
        if isinstance(aggregator := meter.aggregator, CarriedLevel):
            wanted = [(queries[query], usage) for query, its in usages.items() for usage in its]
            if carried := [pair for pair in wanted if pair[0].carry]:
                levels.add_areas(views, meter, aggregator, carried)
    return results


def _distinct_meters(queries: Sequence[UsageQuery], results: Sequence[Measurement]) -> list[Shared]:
    distinct: dict[bytes, Shared] = {}
    for number, (query, result) in enumerate(zip(queries, results, strict=True)):
        for name, meter in query.meters.items():
            _, usages = distinct.setdefault(codec.encode_sorted(meter), (meter, {}))
            usages.setdefault(number, []).append(result.usage[name])
    return list(distinct.values())


class _Scan:
    def __init__(
        self,
        session: DuckDBSession,
        queries: Sequence[UsageQuery],
        meters: Sequence[Shared],
        results: Sequence[Measurement],
    ) -> None:
        self._session, self._queries, self._meters, self._results = (
            session,
            queries,
            meters,
            results,
        )
        self._fields = sql.Fields([meter for meter, _ in meters])
        self._sql = [sql.MeterSql(meter, self._fields) for meter, _ in meters]
        self._uniques: dict[int, list[str]] = {}
        self._held: dict[int, pa.Table] = {}  # by meter: cells that SQL has yet to merge

    def run(self, views: Sequence[EventReader]) -> None:
        slices = [
            (number, place, to_micros(span.start), to_micros(span.end))
            for number, query in enumerate(self._queries)
            for place, span in enumerate(query.slices)
            if query.meters
        ]
        width = self._register(slices)
        times = [(self._queries[query].customer, start, end) for query, _, start, end in slices]
        meters = [meter for meter, _ in self._meters]
        cuts = ((query.customer, cut) for query in self._queries for cut in query.cuts)
        summarized = Summarized(views[0], times, meters, cuts)
        for cells in summarized.parts():
            self._merge(cells, width)
        for part in tables.events_for([summarized.rest, *views[1:]], times, meters):
            self._session.register("part", part)
            readings = self._in_slices(f"({self._fields.added_to('part')})", width)
            self._session.execute(f"CREATE OR REPLACE TEMP TABLE readings AS {readings}")
            self._count_events()
            for number in range(len(self._meters)):
                self._tally(number, part.num_rows >= _MANY_EVENTS)
        for number in list(self._held):
            self._add_cells(number, self._merged(number).fetchall())
        given_up = [query for query, result in enumerate(self._results) if result.gave_up]
        for number, dimensions in self._uniques.items():
            if given_up:
                self._session.execute(f"DELETE FROM seen{number} WHERE query_id IN ?", [given_up])
            self._count_distinct(number, dimensions)

    def _register(self, slices: Sequence[tuple[int, int, int, int]]) -> int:
        # Joining on a bucket of time as well keeps a customer with many periods linear.
        width = max(sum(end - start for *_, start, end in slices) // len(slices), 1)
        rows = [
            (*part, bucket)
            for part in slices
            for bucket in range(part[2] // width, (part[3] - 1) // width + 1)
        ]
        names = ("query_id", "slice", "lo", "hi", "bucket")
        columns = dict(zip(names, table_of(rows, *names).columns, strict=True))
        numbers = [row[0] for row in rows]
        for place, (_, usages) in enumerate(self._meters):
            columns[f"uses{place}"] = pa.array([number in usages for number in numbers])
        queries = [self._queries[number] for number in numbers]
        since = pa.array([query.since for query in queries], pa.int64())
        self._session.register("slices", tables.bounds_table(queries, since=since, **columns))
        return width

    def _in_slices(self, events: str, width: int) -> str:
        return f"""
            SELECT * EXCLUDE (
                    customer, corrects, backfill, owner, lo, hi, bucket,
                    age_cut, waivers, moved_in, ageless
                ),
                CAST({BILLABILITY} AS TINYINT) AS billability
            FROM {events} JOIN slices
                ON customer = owner AND occurred_at // {width} = bucket
                AND lo <= occurred_at AND occurred_at < hi"""

    def _count_events(self) -> None:
        read = " OR ".join(
            f"(uses{n} AND {meter_sql.reads()})" for n, meter_sql in enumerate(self._sql)
        )
        billable = f"FILTER (billability = {Billability.BILLABLE})"
        query = f"""
            SELECT query_id, billability, count(*), min(occurred_at), count(*) FILTER (seq > since),
                sum(seq) {billable},
                sum((seq & {SIGNED_BITS}) * (seq & {SIGNED_BITS})) {billable}
            FROM readings WHERE {read} GROUP BY ALL"""
        self._add_counts(query)

    def _add_counts(self, query: str) -> None:
        for usage_query, code, *counts in self._session.execute(query).fetchall():
            self._results[usage_query].count(Billability(code), *counts)

    def _merge(self, cells: Cells, width: int) -> None:
        """No cut falls inside a summary, so its last seq says whether its events are billable."""
        session, keys = self._session, [key_of(meter) for meter, _ in self._meters]
        firsts = "(SELECT *, NULL::BIGINT AS corrects, false AS backfill FROM summaries)"
        placed = self._in_slices(firsts, width)
        present = [(number, key) for number, key in enumerate(keys) if key in cells]
        read = " OR ".join(f'(uses{number} AND "{key}")' for number, key in present)
        billable = f"FILTER (billability = {Billability.BILLABLE})"
        session.register("summaries", cells[COUNTS])
        self._add_counts(f"""
            SELECT query_id, billability, sum(events), min(occurred_at),
                coalesce(sum(events) FILTER (seq > since), 0),
                sum({SEQS}) {billable}, sum({SQUARES}) {billable}
            FROM ({placed}) WHERE {read} GROUP BY ALL""")
        for number, key in present:
            meter = self._meters[number][0]
            dimensions = dimension_columns(meter)
            cell = ", ".join(["query_id", "slice", *dimensions])
            source = f"({placed} WHERE uses{number} AND {is_measured('billability')})"
            session.register("summaries", cells[key])
            self._add_partials(number, merged_cells(session, meter.aggregator, source, cell))
            if meter.aggregator.counts_distinct_values:
                values = f"(SELECT {cell}, unnest(seen) AS value FROM {source})"
                self._note_values(number, dimensions, values)

    def _tally(self, number: int, has_many_events: bool) -> None:
        aggregator = self._meters[number][0].aggregator
        values = Values(self._sql[number], f"uses{number} AND {is_measured('billability')}")
        cell = ", ".join(["query_id", "slice", *values.dimensions])
        partials = [f"{sql} AS partial{n}" for n, sql in enumerate(aggregator.partial_sql)]
        counts = """
            count(*) - count(value) AS unreadable, min(seq) FILTER (value IS NULL) AS first,
            count(value) AS events"""
        session, source = self._session, values.quick()

        def cells(source: str) -> str:
            return f"SELECT {', '.join([counts, cell, *partials])} FROM {source} GROUP BY {cell}"

        if aggregator.merges_by_sum and has_many_events:
            table = session.sql(cells(source)).to_arrow_table()
            if pc.sum(table["unreadable"]).as_py():
                table = session.sql(cells(source := values.exact(session))).to_arrow_table()
            self._hold(number, table)
        else:
            found = session.execute(cells(source)).fetchall()
            if any(row[0] for row in found):
                found = session.execute(cells(source := values.exact(session))).fetchall()
            self._add_cells(number, found)
        if aggregator.counts_distinct_values:
            self._note_values(number, values.dimensions, source)

    def _note_values(self, number: int, dimensions: list[str], source: str) -> None:
        verb = "INSERT INTO {}" if number in self._uniques else "CREATE TEMP TABLE {} AS"
        cell = ", ".join(["query_id", "slice", *dimensions])
        seen = f"SELECT DISTINCT {cell}, value FROM {source} WHERE value IS NOT NULL"
        self._session.execute(f"{verb.format(f'seen{number}')} {seen}")
        self._uniques[number] = dimensions

    def _hold(self, number: int, cells: pa.Table) -> None:
        """Most cells come again in each part of the log, and Python is slow to merge them."""
        self._held[number] = pa.concat_tables([self._held.get(number, cells[:0]), cells])
        if len(self._held[number]) > _MOST_HELD_CELLS:
            self._held[number] = self._merged(number).to_arrow_table().cast(cells.schema)
            if len(self._held[number]) > _MOST_HELD_CELLS // 2:
                self._add_cells(number, self._merged(number).fetchall())

    def _merged(self, number: int) -> Any:
        self._session.register("held", held := self._held.pop(number))
        partials = (name for name in held.column_names if name.startswith("partial"))
        sums = "".join(f", sum({name}) AS {name}" for name in ("unreadable", "events", *partials))
        return self._session.sql(
            f"SELECT * REPLACE (min(first) AS first{sums}) FROM held GROUP BY ALL ORDER BY query_id"
        )

    def _add_cells(self, number: int, found: Sequence[Any]) -> None:
        meter, _ = self._meters[number]
        partial_of, width = meter.aggregator.partial_of, 5 + len(meter.dimensions)
        self._add_partials(
            number, ((*row[:width], partial_of(row[width:]) if row[2] else ()) for row in found)
        )

    def _add_partials(self, number: int, found: Iterable[Any]) -> None:
        _, usages = self._meters[number]
        for unreadable, first, events, usage_query, place, *dimensions, partial in found:
            for usage in usages[usage_query]:
                if self._results[usage_query].gave_up:
                    continue
                if unreadable:
                    usage.add_unreadable(unreadable, first)
                if events:
                    usage.add((place, tuple(dimensions)), Tally(events, partial))
                if (most := self._queries[usage_query].most_cells) and len(usage.tallies) > most:
                    self._results[usage_query].gave_up = True

    def _count_distinct(self, number: int, dimensions: Sequence[str]) -> None:
        """Count values by the set of cells that each is in. Any union of cells is then exact."""
        cell = ", ".join(["slice", *dimensions])
        self._session.execute(f"""
            CREATE OR REPLACE TEMP TABLE cells AS SELECT row_number() OVER () AS cell, *
            FROM (SELECT DISTINCT {cell} FROM seen{number})""")
        listed = self._session.execute("FROM cells").fetchall()
        cells = {row[0]: (row[1], tuple(row[2:])) for row in listed}
        same = " AND ".join(f"s.{c} IS NOT DISTINCT FROM c.{c}" for c in ["slice", *dimensions])
        found = "[1]" if len(cells) == 1 else "list_sort(list_distinct(list(cell)))"
        query = f"""
            SELECT query_id, found, count(*) FROM (
                SELECT query_id, {found} AS found
                FROM seen{number} s JOIN cells c ON {same} GROUP BY query_id, value
            ) GROUP BY ALL"""
        for usage_query, within, count in self._session.execute(query).fetchall():
            for usage in self._meters[number][1][usage_query]:
                usage.distinct[frozenset(cells[cell] for cell in within)] = count
