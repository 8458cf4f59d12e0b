"""Whether an edit changes the charge for time that has already passed."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from meterbook.billing.defaults import with_defaults
from meterbook.billing.snapshot import Snapshot
from meterbook.catalog.account import Account, Subscription
from meterbook.catalog.model import Catalog, Meter
from meterbook.catalog.terms import Terms, open_periods
from meterbook.decimals import plain
from meterbook.metering.jobs import Job
from meterbook.metering.measure import measure
from meterbook.pricing.rating import rate
from meterbook.pricing.usage import Usage


class Repricing(Struct, frozen=True):
    customer: str
    period: str
    before: str
    after: str

    def __str__(self) -> str:
        return f"{self.customer}, {self.period} so far: {self.before} would become {self.after}"


def repricings(
    snapshot: Snapshot, catalog: Catalog, edited: Mapping[str, Account]
) -> list[Repricing]:
    """How the charge for open periods, up to now, differs under the new catalog and accounts."""
    view, now = snapshot.view, snapshot.now
    affected = None if catalog != snapshot.catalog else set(edited)
    old = with_defaults(view, snapshot.catalog, snapshot.accounts, now, affected)
    new = with_defaults(view, catalog, {**snapshot.accounts, **edited}, now, affected)
    pairs = []
    for name in old if affected is None else old.keys() & affected:
        for subscription in old[name].subscriptions:
            account = new.get(name)
            kept = [
                one
                for one in (account.subscriptions if account else ())
                if one.id == subscription.id
            ]
            if subscription.id is None and kept and not kept[0].default_start:
                continue  # a customer is being added, in place of the default
            before = _elapsed(snapshot.catalog, old[name], subscription, now)
            after = _elapsed(catalog, account, kept[0], now) if account and kept else []
            if before != after:
                pairs.append((before, [_reading_as(one, snapshot.catalog) for one in after]))
    jobs = [Job.of(terms) for before, after in pairs for terms in (*before, *after)]
    usage = (one.usage for one in measure(view, jobs))
    return [found for before, after in pairs for found in _compared(before, after, usage)]


def _elapsed(
    catalog: Catalog, account: Account, subscription: Subscription, now: datetime
) -> list[Terms]:
    so_far = replace(subscription, end=min(subscription.span.end, now))
    return list(open_periods(catalog, account.customer, so_far, now))


def _reading_as(terms: Terms, old: Catalog) -> Terms:
    """The terms without new defaults for values, which only make unreadable events readable."""

    def without_new_defaults(name: str, meter: Meter) -> Meter:
        if not (earlier := old.meters.get(name)):
            return meter
        mended = set(earlier.value_fields) - earlier.default.keys()
        return replace(meter, default={k: v for k, v in meter.default.items() if k not in mended})

    return replace(terms, meters={k: without_new_defaults(k, v) for k, v in terms.meters.items()})


def _compared(
    before: Sequence[Terms], after: Sequence[Terms], usage: Iterator[Usage]
) -> Iterator[Repricing]:
    was = {terms.label: (terms, rate(terms, next(usage))) for terms in before}
    old = {label: _money(terms, rating.amount) for label, (terms, rating) in was.items()}
    new = {}
    for terms in after:
        measured = next(usage)
        if terms.label in was and was[terms.label][1].unpriced:
            _drop_unpriced(was[terms.label][0], terms, measured)
        new[terms.label] = _money(terms, rate(terms, measured).amount)
    for label in {**old, **new}:
        if old.get(label, "0") != new.get(label, "0"):
            customer = [*before, *after][0].customer
            yield Repricing(customer, label, old.get(label, "0"), new.get(label, "0"))


def _money(terms: Terms, amount: Decimal) -> str:
    return f"{plain(amount)} {terms.currency.code}" if amount else "0"


def _drop_unpriced(old: Terms, new: Terms, usage: Usage) -> None:
    """Take out what the old terms had no price for: giving it one is not a retroactive edit."""
    for name in new.meters.keys() & old.meters.keys():
        for place, dimensions in list(usage[name].tallies):
            start = new.slices[place].span.start
            plan = next((one.plan for one in old.slices if one.span.holds(start)), None)
            named = dict(zip(new.meters[name].dimensions, dimensions, strict=True))
            if plan and name in plan.meters and plan.price_for(name, named) is None:
                del usage[name].tallies[place, dimensions]
