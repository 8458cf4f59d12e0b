"""What the close is waiting for, and what needs a person."""

from collections.abc import Sequence
from datetime import datetime

from msgspec import Struct

from meterbook.accounts import account_store
from meterbook.core.errors import Unavailable
from meterbook.events import imports, set_aside, staging
from meterbook.events.deduplication import keys
from meterbook.events.imports import Import
from meterbook.events.store.chain import Log
from meterbook.events.watermark import SourcePosition
from meterbook.invoicing.close.blocks import Blocked
from meterbook.invoicing.close.cutoff import CloseOptions
from meterbook.invoicing.close.run import close
from meterbook.invoicing.late_usage import reviews
from meterbook.invoicing.late_usage.reviews import Review
from meterbook.invoicing.snapshot import Snapshot
from meterbook.monitoring import leases
from meterbook.monitoring.alerts import firing
from meterbook.monitoring.alerts.firing import Alert
from meterbook.monitoring.leases import TaskState
from meterbook.monitoring.streaming import StreamState, stream_state
from meterbook.monitoring.upgrade import ChangedByUpgrade, changed_by_upgrade


class Status(Struct, frozen=True, kw_only=True):
    now: datetime
    cannot_write: str | None  # why not, such as who holds the write lock
    catalog_version: int
    events: int
    customers: int
    watermark: datetime | None
    sources: Sequence[SourcePosition]
    next_close: datetime | None  # the watermark at which the next period closes
    waiting_for: Sequence[str]
    advice: Sequence[str]  # about those
    ready: int  # documents that a close would issue now
    blocked: Sequence[Blocked]
    held: Sequence[Review]  # with no id where the next close has yet to open the review
    discrepancies: Sequence[Review]
    alerts: Sequence[Alert]
    staged_backfills: Sequence[str]
    rejected: int
    conflicts: int
    unfinished_imports: Sequence[Import]
    # Customers with events but no subscription, and types that no meter reads.
    unsubscribed: Sequence[str]
    unmetered: Sequence[str]
    changed_by_upgrade: Sequence[ChangedByUpgrade]
    tasks: Sequence[TaskState]  # the scheduler's, if a server has run
    stream: StreamState | None = None


def status(log: Log) -> Status:
    preview = close(log, CloseOptions(dry_run=True))
    snapshot = Snapshot.take(log, ())
    catalog = snapshot.catalog
    with log.database.read() as tx:
        customers, types = account_store.count_customers(tx), keys.event_types(tx)
        unsubscribed = [] if catalog.default_subscription else account_store.unsubscribed(tx)
        opened = {
            (review.key, review.signature or review.detail): review for review in reviews.load(tx)
        }
        backfills = {backfill.name: backfill.state for backfill in staging.listed(tx)}
        rejected, conflicts = set_aside.open_counts(tx)
        unfinished = imports.cut_short(tx)
        tasks, stream = list(leases.load(tx).values()), stream_state(tx, snapshot.now)
    metered = {meter.event for meter in catalog.meters.values()}
    cannot_write, alerts = _write_alerts(log)
    return Status(
        cannot_write=cannot_write,
        now=snapshot.now,
        catalog_version=snapshot.version,
        events=snapshot.head.events,
        customers=customers,
        watermark=preview.watermark,
        sources=snapshot.positions.sources,
        next_close=preview.next_close,
        waiting_for=preview.waiting_for,
        advice=[
            source.advice
            for source in snapshot.positions.sources
            if source.advice
            and (
                source.awaited_from
                or source.name in preview.waiting_for
                or (source.active and not source.position)
            )
        ],
        ready=len(preview.issued),
        blocked=preview.blocked,
        held=[opened.get((review.key, review.signature), review) for review in preview.held],
        discrepancies=[review for review in opened.values() if review.kind == "discrepancy"],
        alerts=alerts,
        staged_backfills=[name for name, state in backfills.items() if state == "staged"],
        rejected=rejected,
        conflicts=conflicts,
        unfinished_imports=[
            record for record in unfinished if backfills.get(record.backfill or "") != "rejected"
        ],
        unsubscribed=unsubscribed,
        unmetered=sorted(types - metered),
        changed_by_upgrade=changed_by_upgrade(log),
        tasks=tasks,
        stream=stream,
    )


def _write_alerts(log: Log) -> tuple[str | None, list[Alert]]:
    """Why the books cannot be written, if so; and the alerts, up to date if they can be."""
    try:
        log.database.check_writable()
        return None, firing.check(log)
    except Unavailable as error:
        with log.database.read() as tx:
            return str(error), list(firing.open_ones(tx).values())
