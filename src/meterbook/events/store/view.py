"""The log as it stood at a cut."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from functools import cached_property
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import func, select

from meterbook.core.instants import from_micros
from meterbook.core.runtime.threads import in_order
from meterbook.events.store import recent, segments
from meterbook.events.store.scope import Scope
from meterbook.storage import rows
from meterbook.storage.database import Database
from meterbook.storage.schema import revisions, streams, voided_imports


class Withdrawn(Struct, frozen=True):
    imports: pa.Array
    # Versions of each origin stop counting below its floor.
    origins: pa.Array
    floors: pa.Array


class View:
    """Reads in short transactions, so that a long scan holds nothing up."""

    def __init__(self, database: Database, cut: int) -> None:
        self.database, self.cut = database, cut

    def versions(self, scope: Scope, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Every stored version in the scope, voided and replaced ones too, in no set order."""
        scope = replace(scope, through=min(scope.through, self.cut))
        sieve = segments.Sieve(scope, columns)
        with self.database.read() as tx:
            segments.check_complete(tx)
            pinned, unsealed = segments.pin(tx, scope), sieve.unsealed(tx)

        def opened(segment: segments.Segment) -> pa.Table:
            with self.database.read() as tx:
                parquet = segments.fetch(tx, segment)
            return sieve(segment, parquet)

        sealed = in_order(opened, pinned) if len(pinned) > 2 else map(opened, pinned)
        yield from filter(len, chain(sealed, [unsealed]))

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
