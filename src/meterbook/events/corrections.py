"""Finding events, and voiding them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import reduce
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, insert, select

from meterbook.core import codec, names
from meterbook.core.errors import Fields, Refused
from meterbook.core.instants import When, from_micros, instant_of, to_micros
from meterbook.events import deletions, imports, partitions, set_aside, shown, staging
from meterbook.events.deduplication import keys
from meterbook.events.deduplication.versions import Version, Versions
from meterbook.events.deletions import Deletions
from meterbook.events.event import STORED
from meterbook.events.imports import Import
from meterbook.events.in_transit import once_arrived
from meterbook.events.set_aside import KeptConflict, KeptReject
from meterbook.events.store import chain, rewritten
from meterbook.events.store.chain import Log
from meterbook.events.store.scope import ALWAYS, Scope
from meterbook.events.store.view import View
from meterbook.storage import rows, schema
from meterbook.storage.schema import revisions, voided_imports

_FIRST_WINDOW = 50_000


class StoredEvent(Struct, frozen=True):
    seq: int
    customer: str
    type: str
    occurred_at: datetime
    id: str
    request_id: str | None
    data: dict[str, Any]
    ingested_at: datetime
    source: str | None
    import_id: int = msgspec.field(name="import")
    corrects: int | None
    backfill: bool
    standing: bool  # False once voided or replaced


class Voiding(Struct, frozen=True):
    """What voiding an import changes."""

    import_id: int = msgspec.field(name="import")
    file: str
    voided: int
    by_customer: dict[str, int]
    # Corrections whose earlier version, if it was not voided, counts again.
    corrections_undone: int
    # Events that other imports delivered too. They stop counting all the same.
    also_delivered: int
    also_delivered_by: tuple[int, ...]
    also_delivered_ids: tuple[str, ...]  # the first few


def current_view(log: Log) -> View:
    with log.database.read() as tx:
        return View(log.database, chain.head_of(tx).seq)


def find(
    view: View, scope: Scope, test: pc.Expression | None = None, limit: int | None = None
) -> list[StoredEvent]:
    """The stored versions that pass the test, in seq order."""
    found = [with_standing(view, STORED.empty_table())]
    # A page is looked for in ever longer ranges, so that the first needs no scan of the log.
    step = _FIRST_WINDOW if limit and not scope.times else view.cut
    after, last = scope.after, min(scope.through, view.cut)
    while after < last and (limit is None or len(found[0]) < limit):
        window = replace(scope, after=after, through=min(after + step, last))
        for events in view.versions(window, STORED.names):
            found.append(with_standing(view, events if test is None else events.filter(test)))
            if limit is not None:
                found = [pa.concat_tables(found).sort_by("seq").slice(0, limit)]
        after, step = window.through, 16 * step
    return [_stored_event(row) for row in pa.concat_tables(found).sort_by("seq").to_pylist()]


def with_id(view: View, event_id: str) -> list[StoredEvent]:
    """Every version of the events that have an id."""
    return at_places(view, places_of(view, event_id))


def places_of(view: View, event_id: str) -> list[tuple[str, int]]:
    """The customer and the seq of each version of the events that have an id, by the keys."""
    with view.database.read() as tx:
        origins = keys.origins_of(tx, event_id)
        corrections = select(revisions.c.customer, revisions.c.seq, revisions.c.origin).where(
            revisions.c.import_id.is_not(None)
        )
        later = rows.among(tx, corrections, revisions.c.origin, origins.values())
        places = [(customer, seq) for (customer, _), seq in origins.items()]
        places += ((row.customer, row.seq) for row in later)
    return sorted(places)


def at_places(view: View, places: Sequence[tuple[str, int]]) -> list[StoredEvent]:
    scopes = (Scope({name: ALWAYS}, after=seq - 1, through=seq) for name, seq in places)
    return [event for scope in scopes for event in find(view, scope)]


def with_standing(view: View, events: pa.Table) -> pa.Table:
    standing = reduce(pc.and_, view.tests_of_standing(events), pc.is_valid(events["seq"]))
    return events.append_column("standing", standing)


def _stored_event(row: dict[str, Any]) -> StoredEvent:
    times: dict[str, Any] = {
        name: from_micros(row[name]) for name in ("occurred_at", "ingested_at")
    }
    return StoredEvent(**row | times | {"data": codec.decode_exact(row["data"])})


def void_version(
    log: Log, tx: Connection, version: Version, event: tuple[str, str, str], reason: str
) -> None:
    customer, kind, name = event
    _refuse_if_sealed(tx, version, customer)
    summary = f"voided the {kind} event {name} of {customer}"
    seq = log.decide(tx, "event.void", summary, reason, origin=version.origin)
    void = {"seq": seq, "origin": version.origin, "customer": customer}
    tx.execute(insert(revisions), void | {"previous_at": version.occurred_at})


def _refuse_if_sealed(tx: Connection, version: Version, customer: str) -> None:
    if (deleted := deletions.load(tx, [customer]))[customer].covers(
        version.occurred_at, version.origin
    ):
        raise Refused(f"that event can no longer be voided: {deleted.in_words(customer)}")


class Events:
    def __init__(self, log: Log) -> None:
        self._log = log

    def list(
        self,
        *,
        customer: str | None = None,
        type: str | None = None,
        id: str | None = None,
        import_id: int | None = None,
        start: When | None = None,
        end: When | None = None,
        after: int = 0,
        limit: int | None = None,
    ) -> Sequence[StoredEvent]:
        """Stored events in the order that they arrived, voided and replaced ones too."""
        since = to_micros(instant_of(start)) if start else ALWAYS[0]
        until = to_micros(instant_of(end)) if end else ALWAYS[1]
        test = (pc.field("occurred_at") >= since) & (pc.field("occurred_at") < until)
        for column, value in (("type", type), ("id", id), ("import_id", import_id)):
            if value is not None:
                test &= pc.field(column) == value
        scope = Scope({customer: (since, until)} if customer else None, after=after)
        return find(current_view(self._log), scope, test, limit)

    def imports(self, *, after: int = 0, limit: int | None = None) -> Sequence[Import]:
        with self._log.database.read() as tx:
            return imports.listed(tx, schema.imports.c.id > after, limit=limit)

    def rejected(
        self,
        *,
        import_id: int | None = None,
        all: bool = False,
        skip: int = 0,
        limit: int | None = None,
    ) -> Sequence[KeptReject]:
        with self._log.database.read() as tx:
            found = set_aside.list_rejects(tx, import_id, all, limit, skip)
            state = set_aside.open_state(tx)
        shown.remember(self._log, set_aside.DISMISSAL, state)
        return found

    def conflicts(
        self,
        *,
        import_id: int | None = None,
        all: bool = False,
        skip: int = 0,
        limit: int | None = None,
    ) -> Sequence[KeptConflict]:
        with self._log.database.read() as tx:
            found = set_aside.list_conflicts(tx, import_id, all, limit, skip)
            state = set_aside.open_state(tx)
        shown.remember(self._log, set_aside.DISMISSAL, state)
        return found

    def dismiss(self, reason: str, *, unseen: bool = False) -> dict[str, int]:
        """Mark the open rejects and conflicts as dealt with. They are still kept.

        Without `unseen`, it is refused if more have come since they were listed.
        """
        reason = names.reason(reason)
        with self._log.database.write() as tx:
            rejects, conflicts, last_reject = set_aside.open_state(tx)
            seen = shown.last(tx, set_aside.DISMISSAL, self._log.actor, tuple[int, int, int])
            if seen and not unseen and (last_reject > seen[2] or conflicts > seen[1]):
                raise Refused(
                    f"there are now {rejects:,} rejected and {conflicts:,} conflicting events, and"
                    f" {seen[0]:,} and {seen[1]:,} were shown. List them again, or add ",
                    Fields("unseen"),
                )
            shown.forget(tx, set_aside.DISMISSAL)
            partitions.dismiss_rejects(tx)
            summary = f"dismissed {rejects:,} rejected and {conflicts:,} conflicting events"
            self._log.decide(tx, set_aside.DISMISSAL, summary, reason)
        return {"rejected": rejects, "conflict": conflicts}

    def void(
        self, customer: str, type: str, id: str, reason: str, *, dry_run: bool = False
    ) -> None:
        """Stop one event counting. It stays in the log, and keeps its keys."""
        reason = names.reason(reason)
        customer, kind = names.required(customer, "customer"), names.required(type, "type")
        name = names.required(id, "event id", names.LONGEST_ID * 2)

        def find_origin() -> int:
            with self._log.database.read() as tx:  # it may take a scan of the archive
                return keys.origin_of(tx, customer, kind, name)

        origin = once_arrived(self._log, find_origin)
        with self._log.database.write() as tx:
            version = Versions([tx]).get(origin, customer)
            if version.voided:
                raise Refused(f"the event {name} of {customer} is already void")
            _refuse_if_sealed(tx, version, customer)
            if not dry_run:
                void_version(self._log, tx, version, (customer, kind, name), reason)

    def void_import(self, import_id: int, reason: str, *, dry_run: bool = False) -> Voiding:
        """Stop a whole import counting, and restore the versions that it replaced."""
        reason = names.reason(reason)
        cut = current_view(self._log).cut
        voiding = self._preview(import_id)
        if not dry_run:
            with self._log.database.write() as tx:
                rewritten.refuse_if_rewritten(tx, cut)
                if not imports.find(tx, import_id).voided:
                    summary = (
                        f"voided import {import_id} ({voiding.file}): {voiding.voided:,} events"
                    )
                    seq = self._log.decide(tx, "import.void", summary, reason, import_id=import_id)
                    tx.execute(insert(voided_imports), {"import_id": import_id, "seq": seq})
        return voiding

    def _preview(self, import_id: int) -> Voiding:
        with self._log.database.read() as tx:
            record = imports.find(tx, import_id)
            if record.voided:
                raise Refused(f"import {import_id} is already void")
            if record.backfill and staging.find(tx, record.backfill).state != "approved":
                raise Refused(f"import {import_id} is only staged; reject its backfill instead")
            deleted = deletions.load(tx)
            repeats = list(set_aside.repeated_by_others(tx, import_id, record.last_seq))
        if record.deleted or (deleted and any(self._sealed_in(record, deleted))):
            raise Refused(
                f"import {import_id} reaches into time whose events the retention period has"
                " deleted, so it can no longer be voided as a whole"
            )
        by_customer, corrections = Counter[str](), 0
        shared: dict[int, str] = {}
        repeated = pa.array({seq for _, seqs in repeats for seq in seqs}, pa.int64())
        for events in self._standing_of(record):
            by_customer.update(events["customer"].to_pylist())
            corrections += pc.count(events["corrects"]).as_py()
            origins = pc.coalesce(events["corrects"], events["seq"])
            both = pa.table({"origin": origins, "id": events["id"]})
            shared.update(
                zip(*both.filter(pc.is_in(origins, repeated)).to_pydict().values(), strict=True)
            )
        others = sorted({other for other, seqs in repeats if not shared.keys().isdisjoint(seqs)})
        return Voiding(
            import_id=import_id,
            file=record.file,
            voided=by_customer.total(),
            by_customer=dict(by_customer.most_common()),
            corrections_undone=corrections,
            also_delivered=len(shared),
            also_delivered_by=tuple(others),
            also_delivered_ids=tuple(shared[origin] for origin in sorted(shared)[:20]),
        )

    def _sealed_in(self, record: Import, deleted: Deletions) -> Iterator[bool]:
        """Of each event that it brought, or that its corrections replaced."""
        times = [("occurred_at", "min"), ("seq", "min")]
        for events in self._standing_of(record):
            for row in events.group_by("customer").aggregate(times).to_pylist():
                yield deleted[row["customer"]].covers(row["occurred_at_min"], row["seq_min"])
        with self._log.database.read() as tx:
            replaced = tx.execute(select(revisions).where(revisions.c.import_id == record.id)).all()
        yield from (deleted[row.customer].covers(row.previous_at, row.origin) for row in replaced)

    def _standing_of(self, record: Import) -> Iterator[pa.Table]:
        scope = Scope(after=record.first_seq - 1, through=record.last_seq)
        for events in current_view(self._log).standing(scope, ["id"]):
            yield events.filter(pc.field("import_id") == record.id)
