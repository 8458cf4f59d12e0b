"""Works out a close run from one snapshot, outside the write lock."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from meterbook.billing import advances, blocks, closed, grants, late, reviews
from meterbook.billing.basis import Posting
from meterbook.billing.blocks import Blocked
from meterbook.billing.charge_bound import LargeCharge, over_the_bound
from meterbook.billing.closed import ClosedPeriod
from meterbook.billing.defaults import with_defaults
from meterbook.billing.documents import Draft
from meterbook.billing.horizon import Horizon
from meterbook.billing.settlement import Settlement, Settler, ends_after_finish
from meterbook.billing.snapshot import Snapshot
from meterbook.catalog.account import Account, Subscription
from meterbook.catalog.terms import Terms, open_periods
from meterbook.instants import FOREVER
from meterbook.log.view import View
from meterbook.metering.jobs import Bounds, Job, Measurement
from meterbook.metering.measure import measure
from meterbook.pricing.rating import rate
from meterbook.storage.schema import periods


class AccountPlan(Struct, frozen=True):
    account: Account
    settlements: list[Settlement]  # one for each of its subscriptions
    blocked: list[Blocked]
    refunds: list[Draft]  # of fees in advance, for subscriptions that have been taken away

    @property
    def drafts(self) -> list[Draft]:
        return [*self.refunds, *(draft for one in self.settlements for draft in one.drafts)]


class Plan(Struct, frozen=True):
    accounts: list[AccountPlan]
    # The first period of each subscription that the horizon does not allow to close.
    waiting: list[Terms]
    left_to_a_person: list[tuple[int | None, Terms]]  # each with its subscription's id
    large: list[LargeCharge]


class _Due(Struct, frozen=True):
    account: Account
    subscription: Subscription
    periods: list[Terms]


def plan(snapshot: Snapshot, horizon: Horizon, customers: Collection[str] | None) -> Plan:
    view = snapshot.view
    accounts = with_defaults(view, snapshot.catalog, snapshot.accounts, FOREVER, customers)
    due, waiting, manual = _due(snapshot, horizon, accounts.values())
    advancing = {
        one.account.customer.id
        for one in due
        if one.periods
        or any(ends_after_finish(snapshot, horizon, one.account.customer, one.subscription))
    }
    stale = snapshot.touched_periods()
    with view.database.read() as tx:
        stale |= closed.load(tx, periods.c.pending, customers=customers)
        aging = _by_subscription(closed.load(tx, periods.c.aging, customers=advancing).values())
        advanced, cuts = advances.load(tx, customers), grants.cuts(tx, customers)

    # One scan serves the periods that close and those that are rated again.
    earlier = list(stale.values())
    late_jobs = late.jobs_for(view, earlier)
    new_jobs = [
        Job.of(terms, cuts=cuts[grants.holder_of(terms)])
        for one in due
        if not one.account.customer.hold
        for terms in one.periods
    ]
    measured = iter(measure(view, [*late_jobs, *new_jobs]))
    rerated = defaultdict(list)
    for rerating in late.reratings(view, earlier, late_jobs, list(islice(measured, len(earlier)))):
        rerated[rerating.period.subscription_id].append(rerating)

    plans = {name: AccountPlan(account, [], [], []) for name, account in accounts.items()}
    large = list[LargeCharge]()
    for one in due:
        customer, key = one.account.customer, one.subscription.id or 0
        if customer.hold:
            closing, blocked = (
                list[Posting](),
                [blocks.on_hold(terms) for terms in one.periods[:1]],
            )
        else:
            its_own = list(islice(measured, len(one.periods)))
            closing, blocked = _until_blocked(view, key, one.periods, its_own, large)
        settler = Settler(snapshot, horizon, customer, cuts)
        ahead = advanced.get(customer.id, {}).pop(key, None)
        plans[customer.id].settlements.append(
            settler.settle(one.subscription, closing, rerated[key], aging[key], ahead)
        )
        plans[customer.id].blocked.extend(replace(it, subscription=key or None) for it in blocked)
    for name in advanced.keys() & accounts.keys():
        if not (customer := accounts[name].customer).hold:
            settler = Settler(snapshot, horizon, customer, cuts)
            plans[name].refunds.extend(
                settler.refund(key, terms)
                for key, terms in advanced[name].items()
                if not horizon.leaves_to_a_person(terms.policy)
            )
    large.sort(key=lambda one: (one.terms.customer, one.terms.period))
    return Plan(list(plans.values()), waiting, manual, large)


def _due(
    snapshot: Snapshot, horizon: Horizon, accounts: Iterable[Account]
) -> tuple[list[_Due], list[Terms], list[tuple[int | None, Terms]]]:
    due, waiting, manual = [], list[Terms](), list[tuple[int | None, Terms]]()

    for account in accounts:
        for subscription in account.subscriptions:
            due.append(_Due(account, subscription, []))
            before = len(manual)
            for terms in open_periods(snapshot.catalog, account.customer, subscription, FOREVER):
                if not horizon.allows(terms.period, terms.policy.grace):
                    waiting.append(terms)
                    break
                if len(manual) > before or horizon.leaves_to_a_person(terms.policy):
                    manual.append((subscription.id, terms))
                else:
                    due[-1].periods.append(terms)
    return due, waiting, manual


def _until_blocked(
    view: View,
    subscription_id: int,
    due: Sequence[Terms],
    measured: Sequence[Measurement],
    large: list[LargeCharge],
) -> tuple[list[Posting], list[Blocked]]:
    """The periods that can close. One that its size holds back is added to `large`."""
    closing, history = list[Posting](), list[tuple[Terms, Decimal]]()
    for terms, one in zip(due, measured, strict=True):
        rating = rate(terms, one.usage)
        if blocked := blocks.by_usage(view, terms, one.usage, rating):
            return closing, [blocked]
        if over := over_the_bound(view, subscription_id, terms, one, rating, history):
            with view.database.read() as tx:
                if not reviews.is_approved(tx, over):
                    large.append(over)
                    return closing, [blocks.by_size(over)]
        closing.append(Posting.of(terms, Bounds(), one, rating))
        history.append((terms, rating.amount))
    return closing, []


def _by_subscription(found: Iterable[ClosedPeriod]) -> dict[int, list[ClosedPeriod]]:
    grouped = defaultdict(list)
    for period in found:
        grouped[period.subscription_id].append(period)
    return grouped
