"""Alerts: stored, fired once, and resolved when their condition has passed."""

from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, select

from meterbook.accounts.terms import reported_periods
from meterbook.core import codec
from meterbook.core.errors import DamagedRecord
from meterbook.core.instants import EPOCH, to_micros
from meterbook.core.runtime.duckdb_sessions import duckdb_session
from meterbook.credits.balances import balances, running_low
from meterbook.events import outbox, producers
from meterbook.events.store import chain
from meterbook.events.store.chain import Log
from meterbook.events.store.scope import Scope
from meterbook.events.watermark import Positions
from meterbook.invoicing.close import schedule, waits
from meterbook.invoicing.close.cutoff import CloseCutoff, CloseOptions
from meterbook.invoicing.snapshot import Snapshot
from meterbook.monitoring.alerts import signals, upkeep
from meterbook.monitoring.alerts.signals import Kind, Normal, Signal, Subject
from meterbook.monitoring.alerts.unbilled_rises import rises
from meterbook.monitoring.lateness.arrivals import load_recent
from meterbook.storage import rows, schema

_NEW_NORMAL_AFTER = timedelta(days=14)
_STALLED_AFTER = timedelta(hours=6)


class Alert(Struct, frozen=True):
    id: int
    kind: Kind
    subject: str
    message: str
    fired_at: datetime
    # What was normal when it fired: it is judged by that, not by a past that it has since shaped.
    normal: Normal = {}
    resolved_at: datetime | None = None


def check(log: Log) -> list[Alert]:
    """Fire and resolve alerts, and give those that are open."""
    now = log.now()
    with log.database.read() as tx:
        firing, troubles = open_ones(tx), dict(upkeep.troubles(tx))
    normal = {
        key: alert.normal
        for key, alert in firing.items()
        if now - alert.fired_at < _NEW_NORMAL_AFTER
    }
    try:
        found = dict(_conditions(log, Snapshot.take(log, ()), normal)) | troubles
    except DamagedRecord as error:  # nothing is resolved while it cannot be looked at
        found = {key: (alert.message, alert.normal) for key, alert in firing.items()} | troubles
        found["damaged", "books"] = str(error), {}
    if found.keys() == firing.keys():
        return list(firing.values())
    with log.database.write() as tx:
        firing, first = open_ones(tx), rows.next_id(tx, schema.alerts)
        new = (subject for subject in found if subject not in firing)
        changed = [
            Alert(n, *subject, found[subject][0], now, found[subject][1])
            for n, subject in enumerate(new, first)
        ]
        changed += (
            replace(alert, resolved_at=now) for key, alert in firing.items() if key not in found
        )
        rows.put(
            tx,
            schema.alerts,
            [
                {"id": alert.id, "open": not alert.resolved_at, "body": codec.encode(alert)}
                for alert in changed
            ],
        )
        fired = [alert for alert in changed if not alert.resolved_at]
        outbox.announce(tx, "alert.fired", fired, now)
        outbox.announce(tx, "alert.resolved", changed[len(fired) :], now)
        return list(open_ones(tx).values())


def every(log: Log) -> list[Alert]:
    with log.database.read() as tx:
        return [
            codec.decode(scalar, Alert)
            for scalar in tx.scalars(select(schema.alerts.c.body).order_by(schema.alerts.c.id))
        ]


def open_ones(tx: Connection) -> dict[Subject, Alert]:
    query = select(schema.alerts.c.body).where(schema.alerts.c.open).order_by(schema.alerts.c.id)
    return {
        (alert.kind, alert.subject): alert
        for alert in (codec.decode(body, Alert) for body in tx.scalars(query))
    }


def _conditions(log: Log, snapshot: Snapshot, firing: Mapping[Subject, Normal]) -> Iterator[Signal]:
    now, view = snapshot.now, snapshot.view
    yield from _stalls(log, snapshot.positions, now)
    yield from rises(log, firing)
    with view.database.read() as tx:
        scope = Scope(after=chain.cut_at(tx, now - signals.WINDOW))
    for customer, currency, left in running_low(balances(log, None, plan_credit=False)):
        words = f"the prepaid balance of {customer} is down to {left:,f} {currency}"
        yield ("prepaid_low", f"{customer}/{currency}"), (f"{words}, with unbilled usage", {})
    with duckdb_session() as session:
        within = f"ingested_at BETWEEN {to_micros(now - signals.WINDOW) + 1} AND {to_micros(now)}"
        load_recent(session, view, scope, within)
        yield from signals.shifts(session, now, firing)
        yield from signals.always_late(session)
        yield from signals.volume_drops(
            session,
            now,
            {source.name for source in snapshot.positions.sources if source.active},
            firing,
        )


def _stalls(log: Log, positions: Positions, now: datetime) -> Iterator[Signal]:
    overdue = now - _STALLED_AFTER
    due = schedule.due(log, CloseCutoff.of(CloseOptions(), positions, now), now).customers
    snapshot = Snapshot.take(log, due)
    accounts = snapshot.accounts(overdue)
    periods = [
        waits.for_period(terms)
        for account in accounts.values()
        for subscription in account.subscriptions
        for terms in reported_periods(snapshot.catalog, account.customer, subscription, overdue)
    ]
    if due is not None:
        with log.database.read() as tx:
            periods += schedule.next_periods(tx, due, overdue)
    waiting = [
        period
        for period in periods
        if period.closes_at <= overdue and positions.behind(period.closes_at, period.at)
    ]
    if waiting:
        first = min(waiting, key=lambda period: period.closes_at)
        for name in positions.behind(first.closes_at, first.at):
            with snapshot.view.database.read() as tx:
                running = producers.running(tx, name)
            behind = [
                producer.id for producer in running if (producer.reached or EPOCH) < first.closes_at
            ]
            words = f"the source {name} is holding up the close of {first.label}"
            words += f"; its producers that are behind: {', '.join(behind[:3])}" * bool(behind)
            yield ("stalled", name), (words + ", ..." * (len(behind) > 3), {})
