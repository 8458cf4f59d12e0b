"""What is still to happen to a customer's subscriptions."""

from collections.abc import Iterator
from datetime import datetime
from itertools import pairwise

from msgspec import Struct

from meterbook.accounts.account import Account, Subscription
from meterbook.accounts.terms import slices_of
from meterbook.catalog.model import Catalog
from meterbook.core.decimals import ZERO, plain
from meterbook.core.instants import rfc3339
from meterbook.core.periods import Span


class Scheduled(Struct, frozen=True):
    customer: str
    subscription: int | None
    at: datetime
    what: str

    def __str__(self) -> str:
        return f"{rfc3339(self.at)}: {self.what}"


def scheduled(catalog: Catalog, account: Account, now: datetime) -> list[Scheduled]:
    found = (
        Scheduled(account.customer.id, subscription.id, at, what)
        for subscription in account.subscriptions
        if subscription.span.end > now and not subscription.finished
        for at, what in _steps(catalog, account, subscription, now)
    )
    return sorted(found, key=lambda change: change.at)


def _steps(
    catalog: Catalog, account: Account, subscription: Subscription, now: datetime
) -> Iterator[tuple[datetime, str]]:
    """A price change in the catalog is among them, since it changes the plan in force."""
    span = Span(max(now, subscription.start), subscription.span.end)
    slices = slices_of(catalog, account.customer, subscription, span)
    if subscription.start > now:
        yield subscription.start, f"{slices[0].plan.name} starts"
    for before, after in pairwise(slices):
        at = after.span.start
        if before.plan.name != after.plan.name:
            yield at, f"{before.plan.name} changes to {after.plan.name}"
        if before.discount != after.discount:
            percent = plain(subscription.discount_at(at) or ZERO)
            yield at, f"the discount on {after.plan.name} becomes {percent}%"
        if (rate := after.plan.credit_rate) and before.plan.credit_rate not in (None, rate):
            yield at, f"the price of a credit becomes {plain(rate)}"
        yield from ((at, f"{new} begins") for new in after.overrides if new not in before.overrides)
        yield from ((at, f"{old} ends") for old in before.overrides if old not in after.overrides)
    if subscription.end:
        yield subscription.end, f"{slices[-1].plan.name} ends"
