"""The log as it stood at a cut."""

from collections.abc import Collection, Generator, Iterator, Sequence
from copy import copy
from datetime import datetime
from functools import cached_property, partial
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, func, select

from meterbook.core.instants import from_micros
from meterbook.core.runtime.threads import in_order
from meterbook.events.store import archived, batch_groups, outlines, recent, segments
from meterbook.events.store.archived import ArchivedBatch
from meterbook.events.store.batch_ranges import BatchRange
from meterbook.events.store.scope import Scope
from meterbook.storage import rows
from meterbook.storage.database import Database
from meterbook.storage.schema import revisions, streams, voided_imports

# An archived batch, and which of its events to read.
Left = tuple[ArchivedBatch, Scope]


class Withdrawn(Struct, frozen=True):
    imports: pa.Array
    # Versions of each origin stop counting below its floor.
    origins: pa.Array
    floors: pa.Array


class View:
    """Reads in short transactions, so that a long scan holds nothing up."""

    def __init__(self, database: Database, cut: int, after: int = 0, raw: bool = False) -> None:
        """It leaves out the entries up to `after`. If it is `raw`, no summary stands for events."""
        self.database, self.cut, self.after, self.raw = database, cut, after, raw
        self._left: Sequence[Left] | None = None

    def beside_summaries(self, left: Sequence[Left]) -> "View":
        """Of the archive, it then reads only what summaries have left."""
        rest = copy(self)
        rest._left = left
        return rest

    def versions(self, scope: Scope, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Every stored version in the scope, voided and replaced ones too, in no set order."""
        scope = self._bounded(scope)
        if not (yield from self.in_books(scope, columns)):
            return
        left = (
            [(batch, scope) for batch in self.archived(scope)] if self._left is None else self._left
        )
        with self.database.read() as tx:
            root = archived.root_of(tx)
        for batch, its_scope in left:
            yield from filter(len, segments.Sieve(its_scope, columns).archived(root, batch))

    def outline(self, scope: Scope) -> Iterator[pa.Table]:
        """As `versions` with no columns; but of an archived batch, only enough to say when."""
        if (yield from self.in_books(scope, [])):
            yield from self.archive_outline(scope)

    def archive_outline(self, scope: Scope) -> Iterator[pa.Table]:
        for batches in self.covering(scope):
            with self.database.read() as tx:
                spans = outlines.within(outlines.load(tx, batches), scope)
            if spans.num_rows:
                yield outlines.as_events(spans, batches.last_seq)

    def covering(self, scope: Scope) -> list[BatchRange]:
        with self.database.read() as tx:
            return batch_groups.covering(tx, self._bounded(scope))

    def archived(self, scope: Scope) -> list[ArchivedBatch]:
        level = 0 if self.raw else batch_groups.TOP
        with self.database.read() as tx:
            return list(batch_groups.batches_in(tx, self._bounded(scope), level=level))

    def _bounded(self, scope: Scope) -> Scope:
        after, through = max(scope.after, self.after), min(scope.through, self.cut)
        return replace(scope, after=after, through=through)

    def in_books(self, scope: Scope, columns: Sequence[str]) -> Generator[pa.Table, None, bool]:
        """Those of `versions` that are not archived. Returns whether the log has any that are."""
        scope = self._bounded(scope)
        sieve = segments.Sieve(scope, columns)
        with self.database.read() as tx:
            in_archive = segments.check_complete(tx)
            pinned, unsealed = segments.pin(tx, scope), sieve.unsealed(tx)
        opened = partial(sieve.fetched, self.database.read)
        sealed = in_order(opened, pinned) if len(pinned) > 2 else map(opened, pinned)
        yield from filter(len, chain(sealed, [unsealed]))
        return in_archive

    def standing(self, scope: Scope, columns: Sequence[str]) -> Iterator[pa.Table]:
        """The events in the scope that count at the cut."""
        for events in self.versions(scope, [*columns, "corrects", "import_id"]):
            yield segments.keep(events, *self.tests_of_standing(events))

    def tests_of_standing(self, events: pa.Table) -> list[pa.ChunkedArray]:
        withdrawn, tests = self.withdrawn, []
        if len(withdrawn.imports):
            tests.append(pc.invert(pc.is_in(events["import_id"], withdrawn.imports)))
        if len(withdrawn.origins):
            origin = pc.coalesce(events["corrects"], events["seq"])
            floor = pc.take(withdrawn.floors, pc.index_in(origin, withdrawn.origins))
            tests.append(pc.greater_equal(events["seq"], pc.fill_null(floor, 0)))
        return tests

    def revised(self, customer: str, after: int) -> list[int]:
        """A customer's events that came after a seq, and whose first version no longer stands."""
        theirs = (revisions.c.customer == customer) & (revisions.c.origin > after)
        with self.database.read() as tx:
            ever = set(tx.scalars(select(revisions.c.origin).where(theirs)))
        return sorted(ever.intersection(self.withdrawn.origins.to_pylist()))

    def last_at(self) -> datetime | None:
        """When the latest stored event happened."""
        scope = Scope(through=self.cut)
        with self.database.read() as tx:
            times = [segment.last_at for segment in segments.pin(tx, scope)]
            times += recent.read(tx, scope, ["occurred_at"])["occurred_at"].to_pylist()
            times += (batches.last_at for batches in batch_groups.covering(tx, scope))
        return from_micros(max(times)) if times else None

    def streams(self, customers: Collection[str] | None = None) -> dict[str, set[str]]:
        """Each customer that events have named, with the types of those events."""
        types: dict[str, set[str]] = {}
        with self.database.read() as tx:
            query = select(streams.c.customer, streams.c.type)
            for customer, kind in rows.among(tx, query, streams.c.customer, customers):
                types.setdefault(customer, set()).add(kind)
        return types

    @cached_property
    def withdrawn(self) -> Withdrawn:
        voided = select(voided_imports.c.import_id).where(voided_imports.c.seq <= self.cut)
        in_force = revisions.c.import_id.is_(None) | revisions.c.import_id.not_in(voided)
        floors = (
            select(revisions.c.origin, func.max(revisions.c.seq))
            .where(revisions.c.seq <= self.cut, in_force)
            .group_by(revisions.c.origin)
        )
        with self.database.read() as tx:
            imports, found = tx.scalars(voided).all(), tx.execute(floors).all()
        columns = imports, [row[0] for row in found], [row[1] for row in found]
        return Withdrawn(*(pa.array(column, pa.int64()) for column in columns))


def events_in(tx: Connection, scope: Scope, columns: Sequence[str]) -> Iterator[pa.Table]:
    """As `View.versions`, for one who holds the write lock."""
    return segments.read(tx, scope, columns)
