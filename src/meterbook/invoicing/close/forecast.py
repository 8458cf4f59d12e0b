"""The documents that the closes to come would issue for one customer, with no more usage.

A dry run closes every period at once, and so puts a change of a fee in advance on the period's
invoice. A server issues that when it happens, as a document with its own rounding. So this goes
through the dry run's periods again, at the times when a server would.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts.account import Account, Subscription
from meterbook.accounts.terms import Terms
from meterbook.core.instants import FOREVER, to_micros
from meterbook.credits import grants
from meterbook.invoicing.close import planning
from meterbook.invoicing.close.blocks import Blocked
from meterbook.invoicing.close.cutoff import CloseCutoff
from meterbook.invoicing.close.finishing import Finishing
from meterbook.invoicing.close.per_subscription import SubscriptionCloser
from meterbook.invoicing.documents import advances
from meterbook.invoicing.documents.inputs import RatedPeriod
from meterbook.invoicing.documents.invoice import Draft
from meterbook.invoicing.seats import seat_histories, seat_meters
from meterbook.invoicing.snapshot import Snapshot


class Forecast(Struct, frozen=True):
    drafts: Sequence[Draft]
    blocked: Sequence[Blocked]


class _InTurn(Draft, frozen=True):
    """One-offs and credit go to whichever document is issued first."""

    @property
    def order(self) -> tuple[datetime, str]:
        return self.inputs.issued_at, f"{to_micros(super().order[0]):020}"


def forecast(snapshot: Snapshot, begun_by: datetime) -> Forecast:
    """For each period that begins by then. The snapshot is of that customer alone."""
    cutoff = CloseCutoff("through", FOREVER, begun_by)
    (plan,) = planning.plan(snapshot, cutoff).accounts
    account, name, drafts = plan.account, plan.account.customer.id, [*plan.refunds]
    with snapshot.view.database.read() as tx:
        standing = advances.load(tx, [name])[name]
        limits = grants.Limits(tx, snapshot.catalog, {name: account})
    for own, outcome in zip(account.subscriptions, plan.subscription_closes, strict=True):
        ahead = standing.get(own.key)
        drafts += _one_at_a_time(snapshot, account, own, outcome.drafts, ahead, limits)
    in_turn = [_InTurn(draft.inputs, draft.comes_first) for draft in drafts]
    closed = tuple(outcome.subscription for outcome in plan.subscription_closes)
    left = {name: replace(account, subscriptions=closed)}
    with snapshot.view.database.read() as tx:
        snapshot.check(tx, [name])  # a close in between would have its fees counted twice
        finished = Finishing(tx, snapshot, cutoff, left, sorted(in_turn, key=attrgetter("order")))
    return Forecast(finished.drafts, plan.blocked)


def _one_at_a_time(
    snapshot: Snapshot,
    account: Account,
    subscription: Subscription,
    at_once: Sequence[Draft],
    ahead: Terms | None,
    limits: grants.Limits,
) -> Iterator[Draft]:
    customer, catalog = account.customer, snapshot.catalog
    (seats,) = seat_histories(
        snapshot.view,
        [(customer.id, customer.children, seat_meters(catalog, customer, subscription))],
    )
    yield from (draft for draft in at_once if draft.inputs.purpose == "amendment")
    for now, rated in _closes(at_once, snapshot.now):
        then, cutoff = replace(snapshot, now=now), CloseCutoff("through", now, now)
        closer = SubscriptionCloser(then, cutoff, customer, limits, seats)
        outcome = closer.close(subscription, rated[:1], (), (), ahead)
        subscription = outcome.subscription
        for draft in outcome.drafts:
            inputs = draft.inputs
            if inputs.advance_before or inputs.advance_after:
                ahead = inputs.advance_after
            if inputs.purpose == "period":
                inputs = replace(inputs, rated_periods=(*inputs.rated_periods, *rated[1:]))
            yield replace(draft, inputs=inputs)


def _closes(
    at_once: Sequence[Draft], now: datetime
) -> Iterator[tuple[datetime, Sequence[RatedPeriod]]]:
    """When each runs, with any period that it closes and then that invoice's adjustments."""
    yield now, ()
    for inputs in (draft.inputs for draft in at_once if draft.inputs.purpose == "period"):
        terms = inputs.rated_periods[0].terms
        yield from ((part.span.start, ()) for part in terms.slices if part.span.start > now)
        yield (now := max(now, terms.closes_at)), inputs.rated_periods
        yield now, ()
