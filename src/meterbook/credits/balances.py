"""What is left of each prepaid grant, with the usage that no document has billed yet."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal

from msgspec.structs import asdict

from meterbook.accounts.terms import Terms
from meterbook.core.decimals import minus, total
from meterbook.core.money import Currency
from meterbook.credits import drawdown, grants
from meterbook.credits.grants import Grant, Holder
from meterbook.credits.wallet import Charge
from meterbook.credits.wallets import Wallets
from meterbook.events.known import check_known
from meterbook.events.store.chain import Log
from meterbook.invoicing import closed_periods
from meterbook.invoicing.documents import advances
from meterbook.invoicing.late_usage import rerating
from meterbook.invoicing.snapshot import Snapshot
from meterbook.metering.live import measure_live
from meterbook.metering.queries import UsageQuery
from meterbook.rating.advance import billed_ahead, charged_as, fees_in
from meterbook.rating.months import Billed, earned_by
from meterbook.rating.period import rate
from meterbook.storage.schema import periods


class Balance(Grant, frozen=True, kw_only=True):
    # A lapsed grant is past its expiry, and is kept for the late usage of the periods it covers.
    state: Literal["upcoming", "valid", "lapsed", "ended"]
    left: Decimal  # by the documents
    unbilled: Decimal  # what open periods, and adjustments pending or held, would draw
    available: Decimal


def balances(log: Log, customer: str | None) -> list[Balance]:
    if customer is not None:
        check_known(log, customer)
    while True:
        with log.database.read() as tx:
            held = grants.load(tx, customers=None if customer is None else [customer])
        if not held:
            return []
        snapshot = Snapshot.take(log, names := {grant.customer for grant in held})
        unbilled = _unbilled(snapshot)
        starts = (charge.period.start for charges in unbilled.values() for charge in charges)
        with log.database.read() as tx:
            # A close in between would have its usage counted twice, or not at all.
            if grants.load(tx, customers=names) != held:
                continue
            wallets = Wallets(tx, names, min(starts, default=snapshot.now))
        for holder, charges in unbilled.items():
            if wallet := wallets.wallet_for(holder, charges):
                wallets.keep(holder, drawdown.pay(wallet, charges, Currency.of(holder[1])))
        return [
            _balance(grant, wallets.grants[grant.holder][grant.id], snapshot.now) for grant in held
        ]


def _balance(now: Grant, billed: Grant, at: datetime) -> Balance:
    state: Any = (
        "valid" if now.valid.holds(at) else "upcoming" if at < (now.start or at) else "lapsed"
    )
    return Balance(
        **asdict(now),
        state=state if now.balance or billed.balance else "ended",
        left=now.balance,
        unbilled=minus(billed.drawn, now.drawn),
        available=billed.balance,
    )


def _unbilled(snapshot: Snapshot) -> dict[Holder, list[Charge]]:
    stale, found = snapshot.touched_periods(), defaultdict(list)
    with snapshot.view.database.read() as tx:
        stale |= closed_periods.load(tx, periods.c.pending, customers=snapshot.stored_accounts)
        advance_before, boundaries = (
            advances.load(tx, snapshot.stored_accounts),
            grants.boundaries(tx, snapshot.stored_accounts),
        )

    def add(subscription_id: int, terms: Terms, before: Billed, after: Billed) -> None:
        found[grants.holder_of(terms)].extend(Charge.parts(subscription_id, terms, before, after))

    for late in rerating.rerate(snapshot.view, list(stale.values())):
        if late.is_due:
            add(late.period.subscription_id, late.period.terms, late.period.as_billed, late.rated)
    begun = snapshot.begun_periods()
    queries = [
        UsageQuery.of(terms, boundaries=boundaries[grants.holder_of(terms)]) for _, terms in begun
    ]
    for number, finer in measure_live(snapshot.view.database, queries):
        (subscription_id, terms), query = begun[number], queries[number]
        amount = rate(
            terms, {name: usage.regrouped(query.places) for name, usage in finer.items()}
        ).amount
        ahead = advance_before[terms.customer].get(subscription_id)
        is_its_own = ahead and ahead.period.start == terms.period.start
        terms = charged_as(terms, ahead := ahead if is_its_own else None)
        split = (
            earned_by(terms, finer, amount, query.boundaries),
            fees_in(terms, finer, query.boundaries),
        )
        add(subscription_id, terms, billed_ahead(ahead, query.boundaries), Billed(amount, *split))
    return found


def running_low(found: Sequence[Balance]) -> Iterator[tuple[Holder, Decimal]]:
    """Those whose grants together are down to the newest one's mark, and not yet wholly billed."""
    usable = defaultdict(list)
    for balance in found:
        if balance.state == "valid":
            usable[balance.holder].append(balance)
    for holder, theirs in usable.items():
        if (available := total(balance.available for balance in theirs)) <= theirs[-1].alert_below:
            yield holder, available
