"""Works out a close run from one snapshot, outside the write lock."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts.account import Account, Customer, Subscription
from meterbook.accounts.tax_services import TaxServiceFailed
from meterbook.accounts.terms import Terms, has_backlog, open_periods
from meterbook.core.instants import EPOCH, FOREVER
from meterbook.credits import grants
from meterbook.events.store.view import View
from meterbook.invoicing import closed_periods
from meterbook.invoicing.close import blocks
from meterbook.invoicing.close.blocks import BadUsage, Blocked
from meterbook.invoicing.close.charge_bound import LargeCharge, over_the_bound
from meterbook.invoicing.close.cutoff import CloseCutoff
from meterbook.invoicing.close.per_subscription import (
    SubscriptionClose,
    SubscriptionCloser,
    ends_after_finish,
)
from meterbook.invoicing.closed_periods import ClosedPeriod
from meterbook.invoicing.documents import advances
from meterbook.invoicing.documents.inputs import RatedPeriod
from meterbook.invoicing.documents.invoice import Draft
from meterbook.invoicing.late_usage import rerating, reviews
from meterbook.invoicing.seats import seat_histories, seat_meters
from meterbook.invoicing.snapshot import Snapshot
from meterbook.metering.billability import Bounds
from meterbook.metering.measure import measure
from meterbook.metering.queries import Measurement, UsageQuery
from meterbook.rating.advance import amount_of, fees_ahead, rating_of
from meterbook.rating.lines import total_of
from meterbook.rating.period import rate
from meterbook.rating.seats import LevelHistory
from meterbook.storage.schema import periods


class AccountPlan(Struct, frozen=True):
    account: Account
    subscription_closes: list[SubscriptionClose]  # one for each of its subscriptions
    blocked: list[Blocked]
    refunds: list[Draft]  # of fees in advance, for subscriptions that have been taken away

    @property
    def drafts(self) -> list[Draft]:
        return [
            *self.refunds,
            *(draft for outcome in self.subscription_closes for draft in outcome.drafts),
        ]


class ClosePlan(Struct, frozen=True):
    accounts: list[AccountPlan]
    # The first period of each subscription that the cutoff does not allow to close.
    waiting: list[Terms]
    left_to_a_person: list[tuple[int | None, Terms]]  # each with its subscription's id
    large: list[LargeCharge]
    unfinished: set[str]  # customers with more periods due than `most_periods`


class _Due(Struct):
    account: Account
    subscription: Subscription
    periods: list[Terms] = []
    blocked: list[Blocked] = []
    has_more: bool = False


def plan(
    snapshot: Snapshot,
    cutoff: CloseCutoff,
    most_periods: int | None = None,
    catching_up: Collection[str] = (),
) -> ClosePlan:
    """`catching_up` are those whom an earlier plan of the same run left unfinished."""
    view, result = snapshot.view, ClosePlan([], [], [], [], set())
    accounts, customers = snapshot.accounts(), snapshot.customers
    # A name that has no account, or no longer has one, needs its place in the schedule too.
    accounts |= {name: Account(Customer(name)) for name in customers or () if name not in accounts}
    all_due = [
        _due(snapshot, cutoff, account, subscription, most_periods, result)
        for account in accounts.values()
        for subscription in account.subscriptions
    ]
    # Periods that close in one run do not age one another.
    advancing = {
        due.account.customer.id
        for due in all_due
        if due.periods
        or any(ends_after_finish(snapshot, cutoff, due.account.customer, due.subscription))
    }.difference(catching_up)
    stale = snapshot.touched_periods()
    with view.database.read() as tx:
        stale |= closed_periods.load(tx, periods.c.pending, customers=customers)
        aging = _by_subscription(
            closed_periods.load(tx, periods.c.aging, customers=advancing).values()
        )
        advance_before, limits = (
            advances.load(tx, customers),
            grants.Limits(tx, snapshot.catalog, accounts),
        )
    for due in all_due:
        due.periods = [limits.with_scopes(terms) for terms in _taxed(snapshot, due)]

    # One scan serves the periods that close and those that are rated again.
    earlier = list(stale.values())
    late_queries = rerating.queries_for(view, earlier)
    new_queries = [
        replace(
            UsageQuery.of(terms, boundaries=limits.boundaries(terms)),
            most_cells=blocks.MOST_COMBINATIONS,
        )
        for due in all_due
        for terms in due.periods
    ]
    measured = iter(measure(view, [*late_queries, *new_queries]))
    rerated = defaultdict(list)
    for late in rerating.reratings(earlier, late_queries, list(islice(measured, len(earlier)))):
        rerated[late.period.subscription_id].append(late)

    plans = {name: AccountPlan(account, [], [], []) for name, account in accounts.items()}
    bad_usage = list[BadUsage]()
    seats = seat_histories(
        view,
        [
            (
                due.account.customer.id,
                due.account.customer.children,
                seat_meters(snapshot.catalog, due.account.customer, due.subscription),
            )
            for due in all_due
        ],
    )
    for due, levels in zip(all_due, seats, strict=True):
        customer, key = due.account.customer, due.subscription.key
        its_own = list(islice(measured, len(due.periods)))
        closing = _until_blocked(view, due, its_own, result.large, bad_usage)
        if due.has_more and len(closing) == len(due.periods):
            result.unfinished.add(customer.id)
        ahead = advance_before.get(customer.id, {}).pop(key, None)
        is_held = bool(levels) and _holds_seats(snapshot, due, closing, levels, ahead, result.large)
        closer = SubscriptionCloser(snapshot, cutoff, customer, limits, None if is_held else levels)
        plans[customer.id].subscription_closes.append(
            closer.close(due.subscription, closing, rerated[key], aging[key], ahead)
        )
        plans[customer.id].blocked.extend(due.blocked)
    for blocked in blocks.by_usage(view, bad_usage):
        plans[blocked.customer].blocked.append(blocked)
    for name in advance_before.keys() & accounts.keys():
        if not (customer := accounts[name].customer).hold:
            closer = SubscriptionCloser(snapshot, cutoff, customer, limits, {})
            plans[name].refunds.extend(
                closer.refund(key, terms)
                for key, terms in advance_before[name].items()
                if not cutoff.leaves_to_a_person(terms.policy)
            )
    result.large.sort(key=lambda large: (large.terms.customer, large.terms.period))
    result.accounts.extend(plans.values())
    return result


def _due(
    snapshot: Snapshot,
    cutoff: CloseCutoff,
    account: Account,
    subscription: Subscription,
    most_periods: int | None,
    result: ClosePlan,
) -> _Due:
    """The periods to close now. What becomes of the others is noted in `result`."""
    due, customer, is_manual = _Due(account, subscription), account.customer, False
    reach = min(cutoff.time or EPOCH, cutoff.begun_by)
    for terms in open_periods(snapshot.catalog, customer, subscription, FOREVER):
        if not cutoff.allows(terms.period, terms.policy.grace):
            result.waiting.append(terms)
            break
        is_first = not (due.periods or is_manual)
        if is_first and has_backlog(snapshot.catalog, customer, subscription, reach):
            due.blocked.append(blocks.by_backlog(terms, subscription.id))
            break
        if is_manual := is_manual or cutoff.leaves_to_a_person(terms.policy):
            result.left_to_a_person.append((subscription.id, terms))
        elif len(due.periods) == most_periods and not customer.hold:
            due.has_more = True
            break
        else:
            due.periods.append(terms)
    if customer.hold and due.periods:
        return _Due(account, subscription, [], [blocks.on_hold(due.periods[0], subscription.id)])
    return due


def _taxed(snapshot: Snapshot, due: _Due) -> list[Terms]:
    try:
        return [snapshot.taxes.on(terms, due.account.customer) for terms in due.periods]
    except TaxServiceFailed as error:
        first = due.periods[0]
        due.blocked.append(
            Blocked(first.customer, first.period.start, str(error), due.subscription.id)
        )
        due.has_more = False
        return []


def _until_blocked(
    view: View,
    due: _Due,
    measured: Sequence[Measurement],
    large: list[LargeCharge],
    bad_usage: list[BadUsage],
) -> list[RatedPeriod]:
    """The periods that can close. What stops the next is added to `due`, or to the lists."""
    closing, history, key = list[RatedPeriod](), list[tuple[Terms, Decimal]](), due.subscription.id
    for terms, measurement in zip(due.periods, measured, strict=True):
        if measurement.gave_up:
            due.blocked.append(blocks.by_combinations(terms, measurement.finer, key))
            break
        rating = rate(terms, measurement.usage)
        if bad := BadUsage.find(terms, measurement.usage, rating, key):
            bad_usage.append(bad)
            break
        over = over_the_bound(view, due.subscription.key, terms, measurement, rating, history)
        if _is_held(view, over, due, large):
            break
        closing.append(RatedPeriod.of(terms, Bounds(), measurement, rating))
        history.append((terms, rating.amount))
    return closing


def _holds_seats(
    snapshot: Snapshot,
    due: _Due,
    closing: Sequence[RatedPeriod],
    levels: LevelHistory,
    billed_ahead: Terms | None,
    large: list[LargeCharge],
) -> bool:
    """Whether the seats of the period that stays open are below zero or above the charge bound."""
    if due.blocked or len(closing) < len(due.periods):
        return True  # whatever stops the period may be wrong with its seats too
    coming = open_periods(snapshot.catalog, due.account.customer, due.subscription, FOREVER)
    if not (ahead := fees_ahead(next(islice(coming, len(closing), None), None), levels)):
        return False
    for level in ahead.levels:
        if level.value < 0 and ahead.meters[level.meter].refuses_negative_level:
            due.blocked.append(blocks.by_negative_seats(ahead, level, due.subscription.id))
            return True
    history = [(rated.terms, total_of(rated.rated)) for rated in closing]
    history += [(billed_ahead, amount_of(billed_ahead))] if billed_ahead else []
    over = over_the_bound(
        snapshot.view, due.subscription.key, ahead, Measurement({}), rating_of(ahead), history
    )
    return _is_held(snapshot.view, over, due, large)


def _is_held(view: View, over: LargeCharge | None, due: _Due, large: list[LargeCharge]) -> bool:
    if over:
        with view.database.read() as tx:
            if not reviews.is_approved(tx, over):
                large.append(over)
                due.blocked.append(blocks.by_size(over))
                return True
    return False


def _by_subscription(found: Iterable[ClosedPeriod]) -> dict[int, list[ClosedPeriod]]:
    grouped = defaultdict(list)
    for period in found:
        grouped[period.subscription_id].append(period)
    return grouped
