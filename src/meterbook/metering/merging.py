"""Lets the summaries of archived batches stand for their events, wherever that is exact."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace
from sqlalchemy import Connection, select

from meterbook.catalog.model import Meter
from meterbook.core.runtime.duckdb_sessions import DuckDBSession
from meterbook.events.store import batch_groups, outlines, summary_store
from meterbook.events.store.archived import ArchivedBatch
from meterbook.events.store.batch_ranges import BatchRange
from meterbook.events.store.scope import Scope
from meterbook.events.store.view import Left, View
from meterbook.metering.aggregations.base import Aggregation, Partial
from meterbook.metering.batch_summaries import COUNTS
from meterbook.metering.queries import SIGNED_BITS, EventReader, key_of
from meterbook.storage.schema import revisions

_CELLS_AT_ONCE = 1_000_000
# The sums of seqs in `COUNTS`, as they are when seqs count from 0.
_SEQS, _LOW = "CAST(seqs AS HUGEINT)", f"CAST(first_seq & {SIGNED_BITS} AS HUGEINT)"
SEQS = f"{_SEQS} + CAST(first_seq AS HUGEINT) * events"
SQUARES = f"CAST(squares AS HUGEINT) + {_LOW} * (2 * {_SEQS} + {_LOW} * events)"

# By a meter's key, and under `COUNTS`. Each row also has its batches' last `seq`, and the
# `first_seq` that its own seqs count from.
Cells = Mapping[str, pa.Table]


class Summarized:
    """Go through `parts`, and then read the other events from `rest`."""

    def __init__(
        self,
        reader: EventReader,
        times: Iterable[tuple[str, int, int]],
        meters: Collection[Meter],
        cuts: Iterable[tuple[str, int]] = (),
    ) -> None:
        """Each of a customer's times is measured apart, and so is each side of their cuts."""
        self._reader, self._meters, self._times, self._cuts = reader, meters, list(times), cuts
        self._left: list[Left] | None = None

    @property
    def rest(self) -> EventReader:
        reader = self._reader
        if isinstance(reader, View) and self._left is not None:
            return reader.beside_summaries(self._left)
        return reader

    def parts(self) -> Iterator[Cells]:
        held, size = defaultdict[str, list[pa.Table]](list), 0
        for cells in self._by_batch():
            for name, table in cells.items():
                held[name].append(table)
                size += len(table)
            if size >= _CELLS_AT_ONCE:
                yield joined(held)
                held, size = defaultdict(list), 0
        if size:
            yield joined(held)

    def _by_batch(self) -> Iterator[Cells]:
        if not isinstance(view := self._reader, View) or view.raw:
            return
        whole = Scope.covering(self._times, {meter.event for meter in self._meters})
        self._left = []
        if not (waiting := [(batches, whole) for batches in view.covering(whole)]):
            return
        types = {key_of(meter): meter.event for meter in self._meters}
        edges, voided = _Edges(self._times), set(view.withdrawn.imports.to_pylist())
        with view.database.read() as tx:
            marks = _Marks([*_revised(tx, view.cut)], self._cuts)
        while waiting:
            batches, scope = waiting.pop()
            names = [COUNTS, *(key for key, kind in types.items() if kind in batches.types)]
            with view.database.read() as tx:
                if not len(outline := outlines.within(outlines.load(tx, batches), scope)):
                    continue
                is_whole = voided.isdisjoint(batches.import_ids)
                stored = summary_store.load(tx, batches, names) if is_whole else {}
                left = present = set(pc.unique(outline["customer"]).to_pylist())
                if len(stored) == len(names):
                    left = edges.inside(outline) | (marks.inside(batches) & present)
                rest = replace(scope, times={name: (scope.times or {})[name] for name in left})
                if left and isinstance(batches, ArchivedBatch):
                    self._left.append((batches, rest))
                elif left:
                    waiting += ((its, rest) for its in batch_groups.members(tx, batches, rest))
            if whose := present - left:
                customers = pa.array(whose, pa.string())
                yield {
                    name: placed(cells.filter(pc.is_in(cells["customer"], customers)), batches)
                    for name, cells in stored.items()
                }


class _Marks:
    """The seqs that keep some batches' events of one customer from being counted as one."""

    def __init__(self, revised: Iterable[tuple[str, int]], cuts: Iterable[tuple[str, int]]) -> None:
        # In halves, since a cut lies between two seqs.
        halves = [(2 * seq, name) for name, seq in revised]
        self._marks = sorted({*halves, *((2 * cut + 1, name) for name, cut in cuts)})

    def inside(self, batches: BatchRange) -> set[str]:
        ends = (2 * batches.first_seq,), (2 * batches.last_seq + 1,)
        low, high = (bisect_left(self._marks, end) for end in ends)
        return {name for _, name in self._marks[low:high]}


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


def _revised(tx: Connection, cut: int) -> Iterable[Any]:
    """The customer and the seq of each event that has been voided or corrected."""
    return tx.execute(select(*revisions.c["customer", "origin"]).where(revisions.c.seq <= cut))


def placed(cells: pa.Table, batches: BatchRange) -> pa.Table:
    """A batch's seqs count from its first, and a group's from 0."""
    first_seq = 0 if batches.level else batches.first_seq
    for name, seq in (("first_seq", first_seq), ("seq", batches.last_seq)):
        cells = cells.append_column(name, pa.repeat(seq, len(cells)))
    return cells


def joined(held: Mapping[str, Sequence[pa.Table]]) -> Cells:
    return {name: pa.concat_tables(its, promote_options="permissive") for name, its in held.items()}


def merged_cells(
    session: DuckDBSession, aggregator: Aggregation, cells: str, group: str
) -> list[tuple[Any, ...]]:
    """By group: unreadable events, the first one's seq, readable events, group, partial result."""
    partials = [f"partial{n}" for n in range(len(aggregator.partial_sql))]
    merging = f", list(row({', '.join(partials)})) FILTER (events > 0)"
    if in_sql := aggregator.merge_sql is not None:
        merging = "".join(f", {sql}" for sql in aggregator.merge_sql or ())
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
