"""The default subscription, for customers who have none."""

from collections.abc import Collection, Mapping
from datetime import datetime

from msgspec.structs import replace

from meterbook.accounts.account import Account, Customer, Subscription
from meterbook.accounts.terms import Terms, calendar_of, reported_periods, slices_of
from meterbook.catalog.model import Catalog, DefaultSubscription
from meterbook.core.instants import FOREVER, MICROSECOND, in_zone
from meterbook.core.periods import Span
from meterbook.events.store.view import View
from meterbook.invoicing.snapshot import Snapshot
from meterbook.metering.measure import measure
from meterbook.metering.queries import UsageQuery


def offered(default: DefaultSubscription, customer: Customer) -> Subscription:
    """The default subscription at its longest."""
    start = in_zone(default.start, customer.zone)
    return Subscription(
        default.plan, start, align=default.align, discount=default.discount, default_start=start
    )


def with_defaults(
    view: View,
    catalog: Catalog,
    accounts: Mapping[str, Account],
    before: datetime,
    customers: Collection[str] | None = None,
    staged: View | None = None,
) -> dict[str, Account]:
    """The accounts, with a default subscription wherever usage before `before` calls for one.

    It is worked out afresh each time, until its first invoice stores it.
    """
    served = dict(accounts)
    if (default := catalog.default_subscription) is None or (
        customers is not None and not customers
    ):
        return served
    queries, offers = [], {}
    streams = view.streams(customers)
    for name, types in staged.streams().items() if staged else ():
        streams.setdefault(name, set()).update(types)
    for name, types in streams.items():
        account = accounts.get(name) or Account(Customer(name))
        if account.subscriptions or not (customers is None or name in customers):
            continue
        offers[name] = account, (offer := offered(default, account.customer))
        for part in slices_of(catalog, account.customer, offer, Span(offer.start, before)):
            priced = {meter: catalog.meters[meter] for meter in part.plan.meters}
            if meters := {
                key: meter.as_count() for key, meter in priced.items() if meter.event in types
            }:
                queries.append(UsageQuery(name, [part.span], meters))
    for query, measured in reversed(
        list(zip(queries, measure(view, queries, staged), strict=True))
    ):
        if measured.first_at:
            account, offer = offers[query.customer]
            period = calendar_of(catalog, account.customer, offer).period_at(measured.first_at)
            begun = replace(offer, start=max(offer.start, period.start))
            served[query.customer] = replace(account, subscriptions=(begun,))
    return served


def begun_periods(snapshot: Snapshot, only: Collection[str] | None) -> list[tuple[int, Terms]]:
    """Each period that has begun and not closed, with its subscription's id."""
    accounts = with_defaults(snapshot.view, snapshot.catalog, snapshot.accounts, FOREVER, only)
    return [
        (subscription.id or 0, terms)
        for _, account in sorted(accounts.items())
        for subscription in account.subscriptions
        for terms in reported_periods(
            snapshot.catalog, account.customer, subscription, snapshot.now + MICROSECOND
        )
    ]


def giving_way(snapshot: Snapshot, edited: Mapping[str, Account]) -> dict[str, Account]:
    """The edited accounts, with a default subscription ended where the customer's own begins."""
    edited = {name: _without_empty(account) for name, account in edited.items()}
    taking_over = {name for name, account in edited.items() if _own_start(account)}
    served = with_defaults(snapshot.view, snapshot.catalog, snapshot.accounts, FOREVER, taking_over)

    def revised(name: str, account: Account) -> Account:
        before, start = served.get(name), _own_start(account)
        if before is None:
            return account
        unstored = [
            subscription
            for subscription in before.subscriptions
            if not subscription.id and start and subscription.start < start
        ]
        held = [
            replace(subscription, end=start)
            if subscription.default_start
            and not subscription.finished
            and subscription.end in (None, _own_start(before))
            and (start is None or start >= subscription.open_span.start)
            else subscription
            for subscription in (*account.subscriptions, *unstored)
        ]
        return _without_empty(replace(account, subscriptions=tuple(held)))

    return {name: revised(name, account) for name, account in edited.items()}


def _without_empty(account: Account) -> Account:
    """A subscription that ends as it starts never ran, and is taken away."""
    running = tuple(
        subscription
        for subscription in account.subscriptions
        if subscription.end != subscription.start
    )
    return replace(account, subscriptions=running)


def _own_start(account: Account) -> datetime | None:
    return min(
        (
            subscription.start
            for subscription in account.subscriptions
            if not subscription.default_start
        ),
        default=None,
    )
