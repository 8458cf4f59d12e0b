"""Looks up the stored events that a delivery repeats or revises."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, func, select

from meterbook.core.errors import Damaged
from meterbook.events import deletions
from meterbook.events.deletions import Deletion
from meterbook.events.store import archived, batch_groups, segments
from meterbook.events.store.archived import ArchivedBatch
from meterbook.events.store.scope import ALWAYS, Scope
from meterbook.storage import rows
from meterbook.storage.schema import imports, revisions, voided_imports

_ANY_VOID = select(select(revisions).exists() | select(voided_imports).exists())

# A customer, a type and a time.
Moment = tuple[str, str, int]


class Version(Struct, gc=False):
    """The version of an event that stands, or that would if it had not been voided."""

    origin: int  # the seq of the event's first version
    occurred_at: int
    data: str
    import_id: int
    backfill: bool
    voided: bool
    first_at: int
    first_data: str
    accepted_at: int
    id: str = ""
    is_deleted: bool = False  # by the retention period; nothing else is then known of it

    @classmethod
    def deleted(cls, origin: int) -> "Version":
        data = '{"deleted_by":"the retention period"}'
        return cls(origin, 0, data, 0, False, False, 0, data, 0, is_deleted=True)


class Versions:
    """Reads one or more logs as if they were one, the way a dry run needs."""

    def __init__(
        self, logs: Sequence[Connection], trimmed: Callable[[str, str, str], str] | None = None
    ) -> None:
        """`trimmed` gives a customer's data of some type as it would be stored now."""
        self._logs, self._trimmed = logs, trimmed
        self._known: dict[int, Version] = {}
        self._deletions: dict[str, Deletion] = {}

    def get(self, origin: int, customer: str) -> Version:
        if origin not in self._known:
            self.load({origin}, {customer})
        return self._known[origin]

    def deletion(self, customer: str) -> Deletion:
        if customer not in self._deletions:
            self._deletions[customer] = deletions.load(self._logs[-1], [customer])[customer]
        return self._deletions[customer]

    def put(self, version: Version) -> None:
        self._known[version.origin] = version

    def load(self, origins: Collection[int], customers: Collection[str]) -> None:
        """Fetch many events in one pass."""
        if not (origins := set(origins) - self._known.keys()):
            return
        voided = set(self._logs[-1].scalars(select(voided_imports.c.import_id)))
        history: dict[int, list[Any]] = defaultdict(list)
        for tx in self._logs:
            for revision in rows.among(tx, select(revisions), revisions.c.origin, origins):
                history[revision.origin].append(revision)
        corrections = {
            origin: max(
                (revision.seq for revision in its if revision.import_id not in {None, *voided}),
                default=0,
            )
            for origin, its in history.items()
        }
        stored = dict(self._stored({*origins, *filter(None, corrections.values())}, customers))
        for origin in origins:
            seq = corrections.get(origin) or origin
            if not stored.keys() >= {seq, origin}:
                if not any(origin <= self.deletion(name).through for name in customers):
                    raise Damaged(f"the event of seq {origin} is missing; run `meterbook verify`")
                self.put(Version.deleted(origin))
                continue
            at, data, _, import_id, backfill, name = stored[seq]
            is_void = import_id in voided or any(
                revision.import_id is None and revision.seq > seq
                for revision in history.get(origin, ())
            )
            first = *stored[origin][:3], name
            self.put(Version(origin, at, data, import_id, backfill, is_void, *first))

    def maybe_voided(self, origins: Collection[int]) -> set[int]:
        """Those of the events that a void may have reached, found without reading any."""
        tx = self._logs[-1]
        if not tx.scalar(_ANY_VOID):
            return set()
        voids = select(revisions.c.origin).where(revisions.c.import_id.is_(None))
        found = {row.origin for row in rows.among(tx, voids, revisions.c.origin, origins)}
        ranges = select(imports.c.first_seq, imports.c.last_seq).where(
            imports.c.id.in_(select(voided_imports.c.import_id))
        )
        for first, last in tx.execute(ranges):
            found.update(origin for origin in origins if first <= origin <= last)
        return found

    def at(self, moments: Collection[Moment], own_import: int | None) -> dict[Moment, list[int]]:
        """The events that have, or had, each moment. Those of `own_import` may be left out."""
        found: dict[Moment, list[int]] = defaultdict(list)
        instants = [at for _, _, at in moments]
        times = dict.fromkeys((moment[0] for moment in moments), (min(instants), max(instants) + 1))
        wanted = pa.array(instants, pa.int64())
        others = select(func.max(imports.c.last_seq)).where(imports.c.id != own_import)
        for tx in self._logs:
            is_dry_run = tx is not self._logs[-1]
            scope = Scope(times) if is_dry_run else Scope(times, through=tx.scalar(others) or 0)
            for events in segments.read(tx, scope, ["corrects"]):
                for event in events.filter(pc.is_in(events["occurred_at"], wanted)).to_pylist():
                    moment = event["customer"], event["type"], event["occurred_at"]
                    if (
                        moment in moments
                        and (event["corrects"] or event["seq"]) not in found[moment]
                    ):
                        found[moment].append(event["corrects"] or event["seq"])
        self.load([origin for its in found.values() for origin in its], times)
        return found

    def _stored(self, seqs: set[int], customers: Collection[str]) -> Iterator[tuple[int, Any]]:
        ordered = sorted(seqs)
        scope = Scope(dict.fromkeys(customers, ALWAYS), after=ordered[0] - 1, through=ordered[-1])
        columns = ["occurred_at", "data", "ingested_at", "import_id", "backfill", "id"]
        sieve, wanted = segments.Sieve(scope, columns), pa.array(ordered, pa.int64())

        def candidates() -> Iterator[pa.Table]:
            for tx in self._logs:
                for segment in segments.pin(tx, scope):
                    if ordered[bisect_left(ordered, segment.first_seq)] <= segment.last_seq:
                        yield sieve(segment, segments.fetch(tx, segment))
                yield sieve.unsealed(tx)
                yield from _archived(tx, scope, ordered, columns)

        for events in candidates():
            events = events.filter(pc.is_in(events["seq"], wanted))
            found = events.to_pydict()
            if self._trimmed:
                found["data"] = map(self._trimmed, found["customer"], found["type"], found["data"])
            values = zip(*(found[name] for name in columns), strict=True)
            yield from zip(found["seq"], values, strict=True)


def _archived(
    tx: Connection, scope: Scope, seqs: Sequence[int], columns: Sequence[str]
) -> Iterator[pa.Table]:
    """Those of the archive's events that are near the seqs, which are in order."""
    waiting = batch_groups.covering(tx, scope)
    while waiting:
        batch = waiting.pop()
        own = seqs[bisect_left(seqs, batch.first_seq) : bisect_right(seqs, batch.last_seq)]
        if own and isinstance(batch, ArchivedBatch):
            sieve = segments.Sieve(replace(scope, after=own[0] - 1, through=own[-1]), columns)
            yield from sieve.archived(archived.root_of(tx), batch)
        elif own:
            waiting += batch_groups.members(tx, batch, scope)
