"""The open periods whose bill an upgrade of the books has changed."""

from collections.abc import Iterator
from datetime import datetime
from functools import partial

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import select

from meterbook.accounts.account import Account, Subscription
from meterbook.accounts.terms import Terms, reported_periods
from meterbook.catalog import catalog_store
from meterbook.catalog.model import Catalog
from meterbook.core.instants import MICROSECOND
from meterbook.events.store.chain import Log
from meterbook.events.store.view import View
from meterbook.invoicing.close import schedule
from meterbook.invoicing.close.charge_bound import over_the_bound
from meterbook.invoicing.close.isolation import isolated
from meterbook.invoicing.snapshot import Snapshot
from meterbook.metering.measure import measure
from meterbook.metering.queries import Measurement, UsageQuery
from meterbook.rating.period import rate
from meterbook.storage.schema import decisions


class ChangedByUpgrade(Struct, frozen=True):
    """Each side is an amount before tax, with no more usage, or why the period cannot close."""

    customer: str
    period_start: datetime
    period: str
    before: str
    after: str

    def __str__(self) -> str:
        return f"{self.customer}, {self.period}: was {self.before}, and is now {self.after}"


def changed_by_upgrade(log: Log) -> list[ChangedByUpgrade]:
    """Of the periods that had begun by then. One leaves when it closes, or is as it was again."""
    columns = decisions.c
    with log.database.read() as tx:
        latest = select(columns.seq, columns.at).where(columns.kind == catalog_store.UPGRADE)
        if not (upgrade := tx.execute(latest.order_by(columns.seq.desc()).limit(1)).first()):
            return []
        old, new = (
            catalog_store.current_catalog(tx, cut) for cut in (upgrade.seq - 1, upgrade.seq)
        )
        begun = upgrade.at + MICROSECOND
        customers = schedule.with_periods_begun_by(tx, begun)
    snapshot, _damaged = isolated(log, customers, partial(Snapshot.take, log))
    view = snapshot.view
    versions = [
        same
        for account in snapshot.accounts(begun).values()
        for subscription in account.subscriptions
        for same in _under_each((old, new, snapshot.catalog), account, subscription, begun)
    ]
    measured = iter(measure(view, [UsageQuery.of(terms) for same in versions for terms in same]))
    found = []
    for same in versions:
        before, upgraded, now = (_outcome(view, terms, next(measured)) for terms in same)
        if before not in (upgraded, now):
            terms = same[-1]
            found.append(
                ChangedByUpgrade(terms.customer, terms.period.start, terms.label, before, now)
            )
    return found


def _under_each(
    catalogs: tuple[Catalog, ...], account: Account, subscription: Subscription, before: datetime
) -> Iterator[tuple[Terms, ...]]:
    # A plan that has been added since has no bill from before to compare with.
    known = set(catalogs[0].plans).intersection(*(catalog.plans for catalog in catalogs))
    changes = tuple(
        change for change in subscription.changes if not change.plan or change.plan in known
    )
    comparable = replace(subscription, changes=changes)
    if comparable.plan_at(comparable.open_span.start) in known and (
        comparable.progress or comparable.plan in known
    ):
        same = (
            reported_periods(catalog, account.customer, comparable, before) for catalog in catalogs
        )
        yield from zip(*same, strict=False)


def _outcome(view: View, terms: Terms, measured: Measurement) -> str:
    rating = rate(terms, measured.usage)
    if any(usage.unreadable for usage in measured.usage.values()):
        return "blocked by unreadable usage"
    if rating.unpriced:
        return "blocked by unpriced usage"
    held = ", and held for review" * bool(over_the_bound(view, 0, terms, measured, rating))
    return f"{rating.amount:,f} {terms.currency.code}{held}"
