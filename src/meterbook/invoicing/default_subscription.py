"""The default subscription, for customers who have none."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime

from msgspec.structs import replace

from meterbook.accounts.account import Account, Customer, Subscription
from meterbook.accounts.external_ids import has_own_terms
from meterbook.accounts.terms import calendar_of, slices_of
from meterbook.catalog.model import Catalog, DefaultSubscription
from meterbook.core.instants import EPOCH, from_micros, in_zone, to_micros
from meterbook.core.periods import Span
from meterbook.events import deletions
from meterbook.events.store.scope import Scope
from meterbook.events.store.view import View
from meterbook.metering.measure import measure
from meterbook.metering.queries import UsageQuery


def offered(default: DefaultSubscription, customer: Customer) -> Subscription:
    """The default subscription at its longest."""
    start = in_zone(default.start, customer.zone)
    return Subscription(
        default.plan,
        start,
        default_end(customer),
        default.align,
        default.discount,
        default_start=start,
    )


def default_end(customer: Customer) -> datetime | None:
    """It gives way to their first parent."""
    return next((span.start for _, span in customer.parents), None)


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
    parents = [
        its.customer for its in accounts.values() if its.customer.children and not its.subscriptions
    ]
    children = {its.child for parent in parents for its in parent.children}
    streams = view.streams(None if customers is None else children.union(customers))
    for name, types in staged.streams().items() if staged else ():
        streams.setdefault(name, set()).update(types)
    for parent in parents:
        theirs = (streams.get(its.child, ()) for its in parent.children)
        streams[parent.id] = streams.get(parent.id, set()).union(*theirs)
    with view.database.read() as tx:
        deleted = deletions.load(tx, None if customers is None else streams)
    for name, types in streams.items():
        account = accounts.get(name) or Account(Customer(name))
        if account.subscriptions or not (customers is None or name in customers):
            continue
        offer = offered(default, account.customer)
        family = name, *(its.child for its in account.customer.children)
        offer = replace(offer, start=max(offer.start, *map(deleted.before, family)))
        offers[name] = account, offer
        if (span := Span(offer.start, min(before, offer.span.end))).micros <= 0:
            continue
        for part in slices_of(catalog, account.customer, offer, span):
            priced = {meter: catalog.meters[meter] for meter in part.plan.meters}
            if meters := {
                key: meter.as_count() for key, meter in priced.items() if meter.event in types
            }:
                queries.append(
                    UsageQuery(name, [part.span], meters, children=account.customer.children)
                )
    for query, measured in reversed(
        list(zip(queries, measure(view, queries, staged), strict=True))
    ):
        if measured.first_at:
            account, offer = offers[query.customer]
            period = calendar_of(catalog, account.customer, offer).period_at(measured.first_at)
            begun = replace(offer, start=max(offer.start, period.start))
            served[query.customer] = replace(account, subscriptions=(begun,))
    return served


def ended_by_link(view: View, catalog: Catalog, accounts: Sequence[Account]) -> dict[str, Account]:
    """For names that have become external ids of other customers, and so get no more events.

    The default subscription ends with the period of the last event, or its fee would be paid twice.
    """
    running = {
        account.customer.id: account
        for account in accounts
        if not has_own_terms(account) and account.subscriptions[-1].end is None
    }
    latest = _latest_events(view, running) if running else {}
    for name, account in running.items():
        *earlier, subscription = account.subscriptions
        end = subscription.open_span.start
        last = latest.get(name, EPOCH)
        if last >= end or not subscription.progress:
            calendar = calendar_of(catalog, account.customer, subscription)
            end = calendar.period_at(max(last, end)).end
        running[name] = replace(account, subscriptions=(*earlier, replace(subscription, end=end)))
    return running


def _latest_events(view: View, accounts: Mapping[str, Account]) -> dict[str, datetime]:
    spans = ((name, account.subscriptions[-1].open_span) for name, account in accounts.items())
    scope = Scope({name: (to_micros(span.start), to_micros(span.end)) for name, span in spans})
    latest: dict[str, int] = {}
    for events in view.standing(scope, ["customer", "occurred_at"]):
        for row in events.group_by("customer").aggregate([("occurred_at", "max")]).to_pylist():
            latest[row["customer"]] = max(row["occurred_at_max"], latest.get(row["customer"], 0))
    return {name: from_micros(micros) for name, micros in latest.items()}
