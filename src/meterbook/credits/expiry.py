"""What is left of a grant expires only when no usage can draw on it any more."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

from msgspec import Struct
from msgspec.structs import asdict, replace
from sqlalchemy import Connection, select

from meterbook.accounts.account import NO_SUBSCRIPTION, Account
from meterbook.accounts.terms import currency_of
from meterbook.catalog.model import Catalog
from meterbook.core import codec
from meterbook.core.decimals import minus, plain, total
from meterbook.core.money import Currency
from meterbook.core.periods import Span, month_of, usual_length
from meterbook.credits import grants
from meterbook.credits.grants import Grant
from meterbook.events.store.chain import Log
from meterbook.invoicing import closed_periods
from meterbook.invoicing.close.cutoff import CloseCutoff
from meterbook.invoicing.snapshot import Snapshot
from meterbook.ledger import journal
from meterbook.ledger.journal import JournalEntry, Posting
from meterbook.ledger.locks import Locks, load_locks
from meterbook.storage import schema
from meterbook.storage.schema import decisions, periods

_EXPIRY = "prepaid.expire"


class Expiry(Struct, frozen=True, kw_only=True):
    grant: int
    free: bool
    customer: str
    timezone: str
    currency: str
    amount: Decimal
    worth: Decimal | None = None  # what was paid for that, where it differs
    valid: Span
    at: datetime

    def entries(self, locks: Locks) -> Iterator[JournalEntry]:
        """Money that was paid and never used is revenue from the day that it can no longer be."""
        if self.free or self.worth == 0:
            return
        month = month_of(self.at, ZoneInfo(self.timezone))
        released = Posting(
            document=f"expiry of grant {self.grant}",
            booked_at=self.at,
            customer=self.customer,
            subscription_id=NO_SUBSCRIPTION,
            account="deferred",
            origin="expiry",
            currency=self.currency,
            amount=self.worth or self.amount,
            period_start=self.valid.start,
            period_end=self.valid.end,
        )
        months = {"usage_month": month, "month": locks.recognizing(month)}
        yield JournalEntry.transfer(released, "revenue", **months)


def expire(
    log: Log,
    tx: Connection,
    snapshot: Snapshot,
    cutoff: CloseCutoff,
    accounts: Mapping[str, Account],
) -> None:
    """`accounts` are as a close run leaves them, in whose transaction this is."""
    lapsed = schema.grants.c.lapses_at <= snapshot.now
    for grant, span in awaiting_the_watermark(tx, snapshot.catalog, accounts, lapsed):
        if not cutoff.allows(span, snapshot.catalog.policy.grace):
            continue
        account, end = accounts[grant.customer], span.start
        ended = replace(grant, expired=total([grant.expired, grant.balance]))
        worth = minus(*(its.expired_worth(Currency.of(grant.currency)) for its in (ended, grant)))
        expiry = Expiry(
            grant=grant.id,
            free=grant.free,
            customer=grant.customer,
            timezone=account.customer.timezone,
            currency=grant.currency,
            amount=grant.balance,
            worth=None if grant.cost is None else worth,
            valid=Span(min(grant.start or grant.added_at, end), end),
            at=snapshot.now,
        )
        what = f"{plain(expiry.amount)} {grant.unit} of grant {grant.id}"
        seq = log.decide(tx, _EXPIRY, f"{what} expired, for {grant.customer}", **asdict(expiry))
        journal.book(tx, expiry.entries(Locks(load_locks(tx), seq)))
        grants.save(tx, [ended])


def awaiting_the_watermark(
    tx: Connection, catalog: Catalog, accounts: Mapping[str, Account], *conditions: Any
) -> Iterator[tuple[Grant, Span]]:
    """The grants that expire as soon as a close could close a period of that span."""
    lapsing = schema.grants.c.lapses_at.is_not(None)
    for grant in grants.load(tx, lapsing, *conditions, customers=accounts):
        account, end = accounts[grant.customer], grant.valid.end
        if not (account.customer.hold or _may_be_drawn(tx, catalog, account, grant, end)):
            yield grant, Span(end, end + _for_a_default(catalog, account))


def _for_a_default(catalog: Catalog, account: Account) -> timedelta:
    """Late usage may yet begin a default subscription, so wait as long as its periods would."""
    if account.subscriptions or not catalog.default_subscription:
        return timedelta()
    plan = catalog.plans[catalog.default_subscription.plan]
    return min(usual_length(plan.interval) * (plan.policy.max_age_periods + 1), timedelta(36_500))


def _may_be_drawn(
    tx: Connection, catalog: Catalog, account: Account, grant: Grant, end: datetime
) -> bool:
    if any(
        subscription.open_span.start < min(end, subscription.open_span.end)
        and currency_of(catalog, subscription).code == grant.currency
        for subscription in account.subscriptions
    ):
        return True
    unsettled = closed_periods.load(
        tx,
        periods.c.aging | periods.c.pending,
        periods.c.starts_at < end,
        customers=[grant.customer],
    )
    return any(
        grant.covers(period.terms.period)
        and period.terms.currency.code == grant.currency
        and (period.pending or period.terms.meters)
        for period in unsettled.values()
    )


def expiries(tx: Connection) -> Sequence[tuple[int, Expiry]]:
    """Each with its seq."""
    query = select(decisions.c.seq, decisions.c.detail).where(decisions.c.kind == _EXPIRY)
    return [
        (seq, codec.decode(detail, Expiry)) for seq, detail in tx.execute(query.order_by("seq"))
    ]
