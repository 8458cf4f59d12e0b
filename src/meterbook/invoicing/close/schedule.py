"""When the close must next look at each account, so that it need not load them all.

An account has a row for each thing that it waits for. The close writes them in the transaction in
which it has dealt with the account. Any edit of the account adds a `changed` row, and so does the
close when it finds that the log has touched the account. `close_progress` says how far the log has
been read for that. All of this is derived: without it, the next close looks at every account.
"""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Literal, TypeGuard

from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import (
    Connection,
    Select,
    delete,
    func,
    insert,
    literal,
    select,
    union,
    update,
)

from meterbook.accounts import account_store
from meterbook.catalog import catalog_store
from meterbook.core.instants import EPOCH, FOREVER, to_micros
from meterbook.events.store import chain, changes
from meterbook.events.store.chain import Log
from meterbook.events.store.view import View
from meterbook.invoicing.close.cutoff import CloseCutoff
from meterbook.storage import rows, schema
from meterbook.storage.schema import close_progress, close_schedule

# changed:   nothing; the next close looks at it
# clock:     the present reaches `at`
# period:    a close may close the period that ends at `at`
# watermark: a close could close such a period, though the account has none there
# events:    an event that happened before `at` arrives, or any event is voided or corrected
# type:      an event of the type in `label` arrives
Kind = Literal["changed", "clock", "period", "watermark", "events", "type"]

_columns = close_schedule.c


class Wait(Struct, frozen=True):
    kind: Kind
    at: datetime
    closes_at: datetime = FOREVER  # `at`, plus the grace
    starts_at: datetime | None = None  # of a period
    label: str | None = None

    @classmethod
    def for_watermark(cls, end: datetime, grace: timedelta) -> "Wait":
        return cls("watermark", end, end + grace)


ALWAYS = Wait("clock", EPOCH)


class _Progress(Struct, frozen=True):
    catalog_version: int
    seq: int
    revision: int  # grows with each write to the schedule


class Due(Struct, frozen=True):
    """The accounts that a close must look at, as of a cut."""

    customers: set[str] | None  # None is everyone
    touched: Collection[str]  # those of them that the log has newly touched
    cut: int
    catalog_version: int
    progress: _Progress | None

    @property
    def is_news(self) -> bool:
        return self.customers is None or not self.progress or self.progress.seq < self.cut


def due(log: Log, cutoff: CloseCutoff, now: datetime) -> Due:
    with log.database.read() as tx:
        cut, version = chain.head_of(tx).seq, catalog_store.catalog_version(tx)
        progress = _progress(tx)
        if not _is_current(progress, version):
            return Due(None, (), cut, version, progress)
        customers = _no_longer_waiting(tx, cutoff, now)
        earliest = changes.earliest_by_customer(view := View(log.database, cut), progress.seq)
        parents = account_store.parents_by_child(tx, earliest)
        for child, first in [(child, earliest[child]) for child in parents]:
            earliest |= {name: min(first, earliest.get(name, first)) for name in parents[child]}
        touched = _touched(tx, earliest)
        touched |= _with_awaited_types(tx, view, progress.seq, earliest, parents)
    return Due(customers | touched, touched, cut, version, progress)


def _no_longer_waiting(tx: Connection, cutoff: CloseCutoff, now: datetime) -> set[str]:
    reached = [("changed", _columns.at, now), ("clock", _columns.at, now)]
    if cutoff.time:
        column = _columns.closes_at if cutoff.closed_by == "watermark" else _columns.at
        reached += [("period", column, cutoff.time), ("watermark", column, cutoff.time)]
    customers = set[str]()
    for kind, column, time in reached:
        # PostgreSQL finds a minimum at once, even among rows that it has yet to vacuum.
        first = tx.scalar(select(func.min(column)).where(_columns.kind == kind))
        if first and first <= time:
            ended = select(_columns.customer).where(_columns.kind == kind, column <= time)
            customers.update(tx.scalars(ended))
    return customers


def _touched(tx: Connection, earliest: Mapping[str, int]) -> set[str]:
    if not earliest:
        return set()
    query = select(_columns.customer, _columns.at).where(_columns.kind == "events")
    watched = {row.customer: row.at for row in rows.among(tx, query, _columns.customer, earliest)}
    touched = {name for name, before in watched.items() if earliest[name] < to_micros(before)}
    strangers = earliest.keys() - watched.keys()
    if strangers and catalog_store.current_catalog(tx).default_subscription:
        touched |= strangers
    return touched


def _with_awaited_types(
    tx: Connection,
    view: View,
    after: int,
    among: Collection[str],
    parents: Mapping[str, Sequence[str]],
) -> set[str]:
    query = select(_columns.customer, _columns.label).where(_columns.kind == "type")
    awaited = {(row.customer, row.label) for row in rows.among(tx, query, _columns.customer, among)}
    arrived = changes.streams_since(view, after, {kind for _, kind in awaited}) if awaited else ()
    paying = ((payer, kind) for name, kind in arrived for payer in (name, *parents.get(name, ())))
    return {customer for customer, _ in awaited.intersection(paying)}


def record(tx: Connection, found: Due) -> None:
    """Keep what `due` found, so that no later close has to read that part of the log again."""
    before = found.progress
    # If another close has been at work since, a later one will read this part instead.
    if _progress(tx) == before:
        if found.customers is None:
            _mark_everyone(tx)
        account_store.mark_changed(tx, found.touched)
        revision = before.revision + 1 if before else 1
        progress = _Progress(found.catalog_version, found.cut, revision)
        rows.put(tx, close_progress, [{"id": 1, **asdict(progress)}])


def _mark_everyone(tx: Connection) -> None:
    names = [select(schema.customers.c.id.label("customer"))]
    if catalog_store.current_catalog(tx).default_subscription:
        names.append(select(schema.streams.c.customer))
    everyone = union(*names).subquery()
    marks = select(everyone.c.customer, literal("changed"), literal(0), literal(0))
    tx.execute(delete(close_schedule))
    tx.execute(insert(close_schedule).from_select(["customer", "kind", "place", "at"], marks))


def save(tx: Connection, waits: Mapping[str, Sequence[Wait]], cut: int) -> None:
    """All that some accounts wait for, once a close has dealt with them as of `cut`."""
    for part in rows.in_parts(waits):
        tx.execute(delete(close_schedule).where(_columns.customer.in_(part)))
    stored = [
        {"customer": customer, "place": place, **asdict(wait)}
        for customer, its_waits in waits.items()
        for place, wait in enumerate(its_waits)
    ]
    rows.add(tx, close_schedule, stored)
    if progress := _progress(tx):
        if progress.seq > cut:  # another close has read further, by the rows that these replace
            account_store.mark_changed(tx, waits)
        tx.execute(update(close_progress).values(revision=progress.revision + 1))


def forget(tx: Connection) -> None:
    """Have the next close look at every account."""
    revision = close_progress.c.revision + 1
    tx.execute(update(close_progress).values(catalog_version=-1, revision=revision))


def next_periods(tx: Connection, but_for: Collection[str], now: datetime) -> list[Wait]:
    """Among the other accounts: the next period to close, and the next of those that have ended."""
    periods = select(_columns.customer, *_columns[Wait.__struct_fields__])
    periods = periods.where(_columns.kind == "period")
    in_order = periods.order_by(_columns.closes_at, _columns.at)

    def first(query: Select[*tuple[Any, ...]]) -> list[Wait]:
        for limit in (len(but_for) + 1, None):  # an account may have several periods
            found = tx.execute(query.limit(limit)).all()
            others = [Wait(*wait) for customer, *wait in found if customer not in but_for]
            if others or len(found) != limit:
                break
        return others[:1]

    # Asking this first saves a walk through all the periods, in search of one that has ended.
    any_ended = any(wait.at <= now for wait in first(periods.order_by(_columns.at)))
    return first(in_order) + (first(in_order.where(_columns.at <= now)) if any_ended else [])


def with_periods_begun_by(tx: Connection, time: datetime) -> set[str] | None:
    """The accounts that may have an open period which began before then. None is everyone."""
    if not _is_current(_progress(tx), catalog_store.catalog_version(tx)):
        return None
    begun = (_columns.kind == "period") & (_columns.starts_at < time)
    wanted = begun | (_columns.kind == "changed")
    return set(tx.scalars(select(_columns.customer).where(wanted)))


def _is_current(progress: _Progress | None, catalog_version: int) -> TypeGuard[_Progress]:
    return progress is not None and progress.catalog_version == catalog_version


def _progress(tx: Connection) -> _Progress | None:
    row = tx.execute(select(*close_progress.c[_Progress.__struct_fields__])).first()
    return _Progress(*row) if row else None
