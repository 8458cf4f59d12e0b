"""What one close run does for one subscription. It reads and writes nothing."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from meterbook.billing.closed import ClosedPeriod, PeriodKey
from meterbook.billing.documents import Basis, BillTo, Invoice, Posting, compose
from meterbook.billing.horizon import Horizon
from meterbook.billing.late import Rerating
from meterbook.billing.snapshot import Snapshot
from meterbook.catalog.account import Coverage, Customer, Progress, Subscription
from meterbook.catalog.terms import Terms, calendar_of, chosen_plans, slices_of
from meterbook.instants import MICROSECOND
from meterbook.periods import Span


class Draft(Struct, frozen=True):
    basis: Basis
    invoice: Invoice


class Settlement(Struct):
    subscription: Subscription  # as the run leaves it
    drafts: list[Draft] = []
    periods: dict[PeriodKey, ClosedPeriod] = {}  # earlier periods, as the run leaves them
    held: list[Rerating] = []


class Settler:
    def __init__(self, snapshot: Snapshot, horizon: Horizon, customer: Customer) -> None:
        self._snapshot, self._horizon, self._customer = snapshot, horizon, customer
        self._cut = snapshot.head.seq

    def settle(
        self,
        subscription: Subscription,
        closing: Sequence[Posting],
        rerated: Sequence[Rerating],
        aging: Sequence[ClosedPeriod],
    ) -> Settlement:
        settled = Settlement(subscription)
        adjustments = []
        manual = _is_manual(self._snapshot, self._horizon, self._customer, subscription)
        for one in sorted(rerated, key=lambda one: one.period.key):
            period = one.examined()
            if one.held:
                settled.held.append(one)
            elif one.due and not self._customer.hold:
                if subscription.finished or period.terms.policy.adjustments == "amendment":
                    if one.may_amend(self._snapshot.now) and not manual:
                        settled.drafts.append(self._draft([one.posting()], amends=period.invoice))
                        period = replace(one.posted(self._cut), amended_at=self._snapshot.now)
                elif closing:
                    adjustments.append(one.posting())
                    period = one.posted(self._cut)
            settled.periods[period.key] = period

        for own in closing:
            settled.drafts.append(self._draft([own, *adjustments]))
            settled.subscription = _advanced(settled.subscription, own.terms)
            adjustments = []

        if passed := self._let_periods_pass(settled):
            for period in aging:
                settled.periods[period.key] = settled.periods.get(period.key, period).aged(
                    passed, self._cut
                )
        return settled

    def _draft(self, postings: Sequence[Posting], amends: str | None = None) -> Draft:
        snapshot = self._snapshot
        basis = Basis(
            postings=tuple(postings),
            seller=snapshot.catalog.seller,
            bill_to=BillTo.of(self._customer),
            issued_at=snapshot.now,
            cut=self._cut,
            log_checksum=snapshot.head.checksum,
            closed_by=None if amends else self._horizon.closed_by,
            amends=amends,
        )
        return Draft(basis, compose(basis))

    def _let_periods_pass(self, settled: Settlement) -> int:
        """How many periods this run counts toward the age bound."""
        subscription = settled.subscription
        if not (progress := subscription.progress):
            return 0
        closed = sum(not draft.basis.amends for draft in settled.drafts)
        ends = list(ends_after_finish(self._snapshot, self._horizon, self._customer, subscription))
        if ends:
            settled.subscription = replace(
                subscription, progress=replace(progress, aged_through=ends[-1])
            )
        return closed + len(ends)


def ends_after_finish(
    snapshot: Snapshot, horizon: Horizon, customer: Customer, subscription: Subscription
) -> Iterator[datetime]:
    """Once a subscription has finished, its calendar goes on for the age bound alone."""
    stands = customer.hold or _is_manual(snapshot, horizon, customer, subscription)
    if subscription.finished and (progress := subscription.progress) and not stands:
        calendar = calendar_of(snapshot.catalog, customer, subscription)
        period = calendar.period_at(progress.aged_through)
        while horizon.allows(period, progress.grace):
            yield period.end
            period = calendar.period_at(period.end)


def _is_manual(
    snapshot: Snapshot, horizon: Horizon, customer: Customer, subscription: Subscription
) -> bool:
    """By today's catalog: who issues documents is no part of a closed period's terms."""
    if not horizon.scheduled:
        return False
    catalog, at = snapshot.catalog, subscription.open_span.start
    if chosen_plans(subscription, Span(at, at))[0][1] not in catalog.plans:
        return horizon.leaves_to_a_person(catalog.policy)
    (next_up,) = slices_of(catalog, customer, subscription, Span(at, at + MICROSECOND))
    return horizon.leaves_to_a_person(next_up.plan.policy)


def _advanced(subscription: Subscription, terms: Terms) -> Subscription:
    covered = list(subscription.progress.covered) if subscription.progress else []
    for one in terms.slices:
        start = one.span.start
        if covered and covered[-1].meters == one.plan.meters:
            start = covered.pop().span.start
        covered.append(Coverage(Span(start, one.span.end), one.plan.meters))
    progress = Progress(
        closed_through=terms.period.end,
        aged_through=terms.whole_period.end,
        currency=terms.currency,
        interval=terms.slices[-1].plan.interval,
        timezone=terms.timezone,
        grace=terms.policy.grace,
        covered=tuple(covered),
    )
    return replace(subscription, progress=progress)
