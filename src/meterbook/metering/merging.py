"""Lets the summaries of archived batches stand for their events, wherever that is exact."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from sqlalchemy import Connection, select

from meterbook.catalog.model import Meter
from meterbook.core.runtime.duckdb_sessions import DuckDBSession
from meterbook.events.store import archived, outlines, summary_store
from meterbook.events.store.archived import ArchivedBatch
from meterbook.events.store.scope import Scope
from meterbook.events.store.view import View
from meterbook.metering.aggregations.base import Aggregation, Partial
from meterbook.metering.batch_summaries import COUNTS
from meterbook.metering.queries import EventReader, key_of
from meterbook.storage.schema import revisions

_CELLS_AT_ONCE = 1_000_000

# By a meter's key, and under `COUNTS`. Each row also has its batch's `first_seq` and last `seq`.
Cells = Mapping[str, pa.Table]


class Summarized:
    """Go through `parts`, and then read the other events from `rest`."""

    def __init__(
        self, reader: EventReader, times: Iterable[tuple[str, int, int]], meters: Collection[Meter]
    ) -> None:
        """Each of the times is measured apart, so no cell may span the start or end of one."""
        self._reader, self._meters, self._times = reader, meters, list(times)
        self._left: dict[int, Collection[str]] = {}

    @property
    def rest(self) -> EventReader:
        reader = self._reader
        return reader.beside_summaries(self._left) if isinstance(reader, View) else reader

    def parts(self) -> Iterator[Cells]:
        held, size = defaultdict[str, list[pa.Table]](list), 0
        for cells in self._by_batch():
            for name, table in cells.items():
                held[name].append(table)
                size += len(table)
            if size >= _CELLS_AT_ONCE:
                yield _joined(held)
                held, size = defaultdict(list), 0
        if size:
            yield _joined(held)

    def _by_batch(self) -> Iterator[Cells]:
        if not isinstance(view := self._reader, View) or view.raw:
            return
        scope = Scope.covering(self._times, {meter.event for meter in self._meters})
        if not (batches := view.archived(scope)):
            return
        types = {key_of(meter): meter.event for meter in self._meters}
        edges = _Edges(self._times)
        voided = set(view.withdrawn.imports.to_pylist())
        with view.database.read() as tx:
            revised = _revised(tx, view.cut, batches)
        for batch in batches:
            if not voided.isdisjoint(batch.imports.values()):
                continue
            names = [COUNTS, *(key for key, kind in types.items() if kind in batch.types)]
            with view.database.read() as tx:
                outline = outlines.within(archived.outline_of(tx, batch), scope)
                stored = summary_store.load(tx, batch.last_seq, names) if len(outline) else {}
            if not len(outline):
                self._left[batch.last_seq] = ()
            elif len(stored) == len(names):
                present = pc.unique(outline["customer"])
                left = edges.inside(outline) | (revised[batch.last_seq] & {*present.to_pylist()})
                self._left[batch.last_seq] = left
                whose = present.filter(pc.invert(pc.is_in(present, pa.array(left, pa.string()))))
                yield {name: _placed(table, batch, whose) for name, (_, table) in stored.items()}


class _Edges:
    def __init__(self, times: Iterable[tuple[str, int, int]]) -> None:
        by_customer = defaultdict[str, set[int]](set)
        for customer, start, end in times:
            by_customer[customer].update((start, end))
        # No span of an outline goes past the end of a quarter of an hour.
        self._edges = {
            customer: odd
            for customer, edges in by_customer.items()
            if (odd := sorted(at for at in edges if at % outlines.QUARTER))
        }
        self._quarters = pa.array(
            {at // outlines.QUARTER for edges in self._edges.values() for at in edges}, pa.int64()
        )

    def inside(self, outline: pa.Table) -> set[str]:
        """The customers who have an edge inside one of the spans."""
        spans = outline.filter(pc.is_in(outline["quarter"], self._quarters))
        columns = (spans[name].to_pylist() for name in ("customer", "first_at", "last_at"))
        return {
            customer
            for customer, first, last in zip(*columns, strict=True)
            if bisect_right(edges := self._edges.get(customer, []), first)
            < bisect_right(edges, last)
        }


def _revised(tx: Connection, cut: int, batches: Sequence[ArchivedBatch]) -> dict[int, set[str]]:
    """By a batch's last seq: the customers of its events that have been voided or corrected."""
    ends, found = [batch.last_seq for batch in batches], defaultdict[int, set[str]](set)
    query = select(revisions.c.origin, revisions.c.customer).where(
        revisions.c.seq <= cut, revisions.c.origin.between(batches[0].first_seq, ends[-1])
    )
    for origin, customer in tx.execute(query):
        if batches[at := bisect_left(ends, origin)].first_seq <= origin:
            found[ends[at]].add(customer)
    return found


def _placed(cells: pa.Table, batch: ArchivedBatch, customers: pa.Array) -> pa.Table:
    cells = cells.filter(pc.is_in(cells["customer"], customers))
    for name, seq in (("first_seq", batch.first_seq), ("seq", batch.last_seq)):
        cells = cells.append_column(name, pa.repeat(seq, len(cells)))
    return cells


def _joined(held: Mapping[str, Sequence[pa.Table]]) -> Cells:
    return {name: pa.concat_tables(its, promote_options="permissive") for name, its in held.items()}


def merged_cells(
    session: DuckDBSession, aggregator: Aggregation, cells: str, group: str
) -> list[tuple[Any, ...]]:
    """By group: unreadable events, the first one's seq, readable events, group, partial result."""
    partials = [f"partial{n}" for n in range(len(aggregator.partial_sql))]
    in_sql = aggregator.merges_by_sum or not partials
    merging = (
        "".join(f", sum({name})" for name in partials)
        if in_sql
        else f", list(row({', '.join(partials)})) FILTER (events > 0)"
    )
    counts = "sum(unreadable), min(first_seq + first), sum(events)"
    rows = session.execute(f"SELECT {counts}, {group} {merging} FROM {cells} GROUP BY {group}")
    if not in_sql:
        return [(*row[:-1], _merged(aggregator, row[-1] or ())) for row in rows.fetchall()]
    found = rows.fetchall()
    width = len(found[0]) - len(partials) if found else 0
    return [(*row[:width], aggregator.partial_of(row[width:]) if row[2] else ()) for row in found]


def _merged(aggregator: Aggregation, rows: Sequence[Sequence[Any]]) -> Partial:
    """By halves, since a partial result may grow with each merge."""
    if not (half := len(rows) // 2):
        return aggregator.partial_of(rows[0]) if rows else ()
    return aggregator.merge(_merged(aggregator, rows[:half]), _merged(aggregator, rows[half:]))
