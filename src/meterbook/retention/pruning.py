"""Applies the retention period: it moves old events to files, or deletes them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from itertools import chain as chained
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from sqlalchemy import Connection, delete, exists, func, select, update

from meterbook.accounts import account_store
from meterbook.catalog import catalog_store
from meterbook.core.display import counted
from meterbook.core.errors import Refused
from meterbook.core.instants import to_micros
from meterbook.events import deletions
from meterbook.events.deletions import Deletion
from meterbook.events.store import chain, offloading, rewritten
from meterbook.events.store.chain import Log
from meterbook.events.store.compaction import compact
from meterbook.events.store.rewriting import Rewriting, remove_replaced_files
from meterbook.invoicing.snapshot import Snapshot, VersionConflict
from meterbook.metering import rollups
from meterbook.retention.holds import Hold, holds
from meterbook.retention.old_events import COLUMNS, DeletableEvents, OldEvents
from meterbook.storage import schema

# Nothing is deleted sooner after it came, so that someone can notice an event with a wrong year.
_LEAST_KEPT = timedelta(days=30)
_DELETED = b"deleted by the retention period"


class Pruned(Struct, frozen=True):
    before: datetime  # the start of the first month that is kept
    moved_to: str | None  # None if the events were deleted
    events: int
    customers: int
    held: Sequence[Hold]  # customers whose older events billing still needs
    dry_run: bool


class _Plan(Struct, frozen=True):
    snapshot: Snapshot
    horizon: datetime
    through: int
    held: Mapping[str, Hold]

    def before(self, customer: str) -> datetime:
        return self.held[customer].since if customer in self.held else self.horizon


class _Tally:
    def __init__(self) -> None:
        self.by_customer, self.by_import = Counter[str](), Counter[int]()

    def add(self, events: pa.Table) -> None:
        self.by_customer.update(_counts(events["customer"]))
        self.by_import.update(_counts(events["import_id"]))


def has_retention(log: Log) -> bool:
    with log.database.read() as tx:
        return catalog_store.current_catalog(tx).retention is not None


def prune(log: Log, dry_run: bool = False) -> Pruned:
    snapshot = Snapshot.take(log)
    if not (retention := snapshot.catalog.retention):
        raise Refused("the catalog has no [retention], so every event stays in the database")
    year, month = divmod(snapshot.now.year * 12 + snapshot.now.month - 1 - retention.months, 12)
    horizon, through = datetime(year, month + 1, 1, tzinfo=UTC), snapshot.head.seq
    if not retention.move_to:
        with log.database.read() as tx:
            through = chain.cut_at(tx, snapshot.now - _LEAST_KEPT)
    plan, tally = _Plan(snapshot, horizon, through, holds(snapshot, horizon, through)), _Tally()
    before = {name: to_micros(plan.before(name)) for name in snapshot.view.streams()}
    old = (OldEvents if retention.move_to else DeletableEvents)(snapshot.view, before, through)
    if not dry_run:
        remove_replaced_files(log)
    if not retention.move_to:
        _delete(log, plan, old, tally, dry_run)
    else:
        for events in _move(log, old, retention.move_to, dry_run):
            tally.add(events)
    events, customers = tally.by_customer.total(), len(tally.by_customer)
    held = sorted(hold for name, hold in plan.held.items() if name in before)
    return Pruned(horizon, retention.move_to, events, customers, held, dry_run)


def _move(log: Log, old: OldEvents, root: str, dry_run: bool) -> Iterable[pa.Table]:
    if dry_run:
        return (its.filter(old(its)) for its in offloading.in_database(log, old.scope, COLUMNS))
    compact(log)  # so that each file holds one month
    return offloading.offload(log, old.scope, old, root)


def _delete(log: Log, plan: _Plan, old: OldEvents, tally: _Tally, dry_run: bool) -> None:
    if dry_run:
        for events in plan.snapshot.view.in_books(old.scope, COLUMNS):
            tally.add(events.filter(old(events)))
        return

    def without_old(events: pa.Table) -> pa.Table:
        return events.filter(pc.invert(chosen)) if pc.any(chosen := old(events)).as_py() else events

    rewriting = Rewriting(
        log, old.scope, without_old, lambda events, _: tally.add(events.filter(old(events))), False
    )
    rewriting.prepare()
    if not tally.by_customer:
        return
    with log.database.write() as tx:
        _refuse_if_needed_now(log, tx, plan)
        batches, names = rewriting.finish(tx), [*tally.by_customer]
        earlier = deletions.load(tx, names)
        deleted = {
            name: Deletion(
                max(to_micros(plan.before(name)), earlier[name].before),
                max(plan.through, earlier[name].through),
            )
            for name in names
        }
        events = counted(tally.by_customer.total(), "event")
        summary = f"deleted {events} from before {plan.horizon:%Y-%m}, for the retention period"
        seq = log.decide(tx, rewritten.DELETION, summary, batches=batches, customers=deleted)
        deletions.save(tx, deleted)
        _delete_what_was_set_aside(tx, plan, tally)
        rollups.forget(tx, names, seq)
        # A close that has measured the old events must start again.
        for payer in {*names, *chained(*account_store.parents_by_child(tx, names).values())}:
            account_store.bump_revision(tx, payer)
    remove_replaced_files(log)


def _refuse_if_needed_now(log: Log, tx: Connection, plan: _Plan) -> None:
    """Under the lock: whether anything since the plan was made has a claim on the old events."""
    cut, horizon, revised = plan.snapshot.head.seq, to_micros(plan.horizon), schema.revisions.c
    is_old = (revised.previous_at < horizon) | (revised.occurred_at < horizon)
    changes = (
        exists().where(revised.seq > cut, is_old),
        exists().where(schema.voided_imports.c.seq > cut),
    )
    is_needed = any(tx.scalar(select(change)) for change in changes)
    is_needed |= chain.last_decision(tx, "backfill.approve") > cut
    try:
        if changed := plan.snapshot.in_conflict(tx, None):
            fresh = holds(Snapshot.take(log, changed), plan.horizon, plan.through).values()
            is_needed |= any(hold.since < plan.before(hold.customer) for hold in fresh)
    except VersionConflict:
        is_needed = True
    if is_needed:
        raise Refused("old events or terms changed meanwhile, so nothing was deleted; run it again")


def _delete_what_was_set_aside(tx: Connection, plan: _Plan, tally: _Tally) -> None:
    imports, rejects, conflicts = schema.imports, schema.rejects, schema.conflicts
    for number, events in tally.by_import.items():
        deleted = func.coalesce(imports.c.deleted, 0) + events
        tx.execute(update(imports).where(imports.c.id == number).values(deleted=deleted))
    # A reject's row stays, since its import has counted it.
    is_old = (rejects.c.ingested_at < plan.horizon) & (rejects.c.content != _DELETED)
    tx.execute(update(rejects).where(is_old), {"reason": _DELETED.decode(), "content": _DELETED})
    is_sealed = exists().where(
        schema.deletions.c.customer == conflicts.c.customer,
        schema.deletions.c.before > conflicts.c.occurred_at,
    )
    tx.execute(delete(conflicts).where(is_sealed, conflicts.c.seq <= plan.through))
    of_old_imports = select(imports.c.id).where(imports.c.finished_at < plan.horizon)
    tx.execute(delete(schema.repeats).where(schema.repeats.c.import_id.in_(of_old_imports)))


def _counts(column: pa.ChunkedArray) -> dict[Any, int]:
    return {count["values"]: count["counts"] for count in column.value_counts().to_pylist()}
