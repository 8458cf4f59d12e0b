"""What is left of each grant, with the usage that no document has billed yet."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any, Literal

from msgspec.structs import asdict, replace

from meterbook.accounts import account_store
from meterbook.catalog import catalog_store
from meterbook.core.decimals import minus, total
from meterbook.core.instants import MICROSECOND
from meterbook.core.periods import Span
from meterbook.credits import grants
from meterbook.credits.grants import Grant
from meterbook.credits.projection import as_agreed, project, unbilled_periods
from meterbook.credits.wallet import earned_by
from meterbook.credits.wallets import Wallets
from meterbook.events.known import check_known
from meterbook.events.store.chain import Log
from meterbook.invoicing.snapshot import Snapshot
from meterbook.storage import rows, schema

_RECENT = timedelta(days=30)


class Balance(Grant, frozen=True, kw_only=True):
    id: int | None  # type: ignore[assignment]  # None until a close has stored it
    # A lapsed grant is past its expiry, and is kept for the late usage of the periods it covers.
    state: Literal["unpaid", "upcoming", "valid", "lapsed", "ended"]
    left: Decimal  # by the documents
    unbilled: Decimal  # what open periods, and adjustments pending or held, would draw
    available: Decimal
    runs_out: datetime | None  # at the present rate; None if it would last until it expires


def balances(log: Log, customer: str | None, plan_credit: bool = True) -> list[Balance]:
    """Without `plan_credit`, it leaves out those customers who have no other.

    A child also has those of their parents' grants that are for them alone.
    """
    if customer is None:
        return _balances(log, None, plan_credit)
    check_known(log, customer)
    with log.database.read() as tx:
        parents = account_store.parents_by_child(tx, [customer]).get(customer, [])
    return [
        balance
        for balance in _balances(log, [customer, *parents], plan_credit)
        if balance.customer == customer or (balance.scope and balance.scope.children == (customer,))
    ]


def _balances(log: Log, only: Sequence[str] | None, plan_credit: bool) -> list[Balance]:
    which = [] if plan_credit else [schema.grants.c.recurring_until.is_(None)]
    while True:
        with log.database.read() as tx:
            held = grants.load(tx, *which, customers=only)
            holders = {*account_store.with_commitments(tx, only), *(its.customer for its in held)}
            is_anyones = plan_credit and catalog_store.current_catalog(tx).has_recurring_credit
        if not (holders or is_anyones):
            return []
        snapshot = Snapshot.take(log, only if is_anyones else holders)
        unbilled, now = list(unbilled_periods(snapshot, _recent(snapshot.now))), snapshot.now
        since = min([now - _RECENT, *(period.terms.period.start for period in unbilled)])
        with log.database.read() as tx:
            # A close in between would have its usage counted twice, or not at all.
            if grants.load(tx, *which, customers=snapshot.customers) != held:
                continue
            first_new, wallets = rows.next_id(tx, schema.grants), as_agreed(tx, snapshot, since)
        standing = {grant.id: grant for grant in held} | wallets.by_id()
        project(wallets, unbilled, now)
        billed = standing | wallets.by_id()
        return [
            replace(
                _balance(standing.get(key) or replace(its, drawn=its.revoked), its, wallets, now),
                id=key if key < first_new else None,
            )
            for key, its in sorted(billed.items())
            if (plan_credit or its.subscription_id is None) and (its.amount or not its.step)
        ]


def _balance(now: Grant, billed: Grant, wallets: Wallets, at: datetime) -> Balance:
    state: Any = (
        "valid" if now.valid.holds(at) else "upcoming" if at < (now.start or at) else "lapsed"
    )
    state = "unpaid" if now.awaits_payment else state
    return Balance(
        **asdict(now),
        state=state if now.balance or billed.balance else "ended",
        left=now.balance,
        unbilled=now.tidy(minus(billed.drawn, now.drawn)),
        available=minus(now.balance, now.balance) if now.awaits_payment else billed.balance,
        runs_out=_runs_out(billed, wallets, at) if state == "valid" and billed.balance else None,
    )


def _recent(now: datetime) -> datetime:
    """On a day's boundary, where the rollups have one."""
    return (now - _RECENT).replace(hour=0, minute=0, second=0, microsecond=0)


def _runs_out(grant: Grant, wallets: Wallets, now: datetime) -> datetime | None:
    """By what it has paid for the last 30 days or so."""
    since, by_subscription = _recent(now), defaultdict(list)
    for allocation in wallets.allocations_of(grant.holder):
        charge = allocation.charge
        if grant.id in allocation.drawn and charge.period.overlaps(Span(since, now)):
            start, drawn = charge.period.start, Fraction(allocation.drawn[grant.id])
            if since in charge.earned and since > grant.valid.start:
                before = earned_by(grant.valid.start, charge.period, charge.after, charge.earned)
                lately = Fraction(minus(charge.after, charge.earned[since]))
                start, drawn = since, drawn * lately / ((Fraction(charge.after) - before) or 1)
            by_subscription[charge.subscription_id].append((max(start, grant.valid.start), drawn))
    pace = sum(  # for each microsecond
        (
            sum(drawn for _, drawn in own) / max(Span(min(own)[0], now).micros, 1)
            for own in by_subscription.values()
        ),
        Fraction(),
    )
    if pace * Span(now, grant.valid.end).micros <= grant.balance:
        return None
    return now + Fraction(grant.balance) // pace * MICROSECOND


def running_low(found: Sequence[Balance]) -> Iterator[tuple[str, str, Decimal]]:
    """Those whose grants together are down to the newest one's mark, with the unit and the amount.

    A plan's credit is meant to run out, and a postpaid commitment to be met, so they do not count.
    """
    usable = defaultdict(list)
    for balance in found:
        if balance.state == "valid" and balance.subscription_id is None and not balance.is_postpaid:
            usable[balance.customer, balance.unit].append(balance)
    for (customer, unit), theirs in usable.items():
        if (available := total(balance.available for balance in theirs)) <= theirs[-1].alert_below:
            yield customer, unit, available
