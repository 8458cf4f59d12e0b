"""What one close run does for one subscription. It reads and writes nothing."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts.account import Coverage, Customer, Progress, Subscription
from meterbook.accounts.terms import Terms, calendar_of, open_periods, slices_of
from meterbook.core.instants import FOREVER, MICROSECOND
from meterbook.core.periods import Span
from meterbook.credits.grants import Cuts, holder_of
from meterbook.invoicing.close.cutoff import CloseCutoff
from meterbook.invoicing.closed_periods import ClosedPeriod, PeriodKey
from meterbook.invoicing.documents.inputs import (
    BillTo,
    Heading,
    InvoiceInputs,
    Purpose,
    RatedPeriod,
)
from meterbook.invoicing.documents.invoice import Draft
from meterbook.invoicing.late_usage.rerating import Rerating
from meterbook.invoicing.snapshot import Snapshot
from meterbook.rating.advance import charged_as, fees_ahead, in_force


class SubscriptionClose(Struct):
    subscription: Subscription  # as the run leaves it
    drafts: list[Draft] = []
    periods: dict[PeriodKey, ClosedPeriod] = {}  # earlier periods, as the run leaves them
    held: list[Rerating] = []


class SubscriptionCloser:
    def __init__(
        self, snapshot: Snapshot, cutoff: CloseCutoff, customer: Customer, cuts: Cuts
    ) -> None:
        self._snapshot, self._cutoff, self._customer = snapshot, cutoff, customer
        self._cut, self._grant_cuts = snapshot.head.seq, cuts

    def settle(
        self,
        subscription: Subscription,
        closing: Sequence[RatedPeriod],
        rerated: Sequence[Rerating],
        aging: Sequence[ClosedPeriod],
        advanced: Terms | None,
    ) -> SubscriptionClose:
        settled = SubscriptionClose(subscription)
        adjustments = []
        manual = _is_manual(self._snapshot, self._cutoff, self._customer, subscription)
        for rerating in sorted(rerated, key=lambda rerating: rerating.period.key):
            period = rerating.examined()
            if rerating.held:
                settled.held.append(rerating)
            elif rerating.is_due and not self._customer.hold:
                if is_amended(subscription, period):
                    if period.amendable_from <= self._snapshot.now and not manual:
                        amendment = {
                            "rated_periods": (rerating.rated_period(),),
                            "amends": period.invoice,
                        }
                        settled.drafts.append(
                            self._draft("amendment", subscription.id, period.terms, **amendment)
                        )
                        period = replace(rerating.posted(self._cut), amended_at=self._snapshot.now)
                elif closing:
                    adjustments.append(rerating.rated_period())
                    period = rerating.posted(self._cut)
            settled.periods[period.key] = period

        any_ahead = advanced or self._snapshot.catalog.bills_ahead
        if any_ahead and not (self._customer.hold or manual):
            advanced = self._bill_ahead(settled, advanced, bool(closing))
        for own in closing:
            if advanced and not advanced.fees_apart:
                own = replace(own, terms=charged_as(own.terms, advanced), fees={})
            settled.subscription = _closed_through(settled.subscription, own.terms)
            advance = fees_ahead(self._first_open(settled.subscription)) if any_ahead else None
            settled.drafts.append(
                self._draft(
                    "period",
                    subscription.id,
                    own.terms,
                    rated_periods=(own, *adjustments),
                    advanced=advanced,
                    advance=advance,
                    closed_by=self._cutoff.closed_by,
                )
            )
            adjustments, advanced = [], advance

        if passed := self._let_periods_pass(settled):
            for period in aging:
                settled.periods[period.key] = settled.periods.get(period.key, period).aged(
                    passed, self._cut
                )
        return settled

    def refund(self, subscription_id: int | None, advanced: Terms) -> Draft:
        """Of fees that were billed ahead for a period that the terms no longer have."""
        # Before whatever takes its place, which may be for an earlier period.
        return replace(
            self._draft("advance", subscription_id, advanced, advanced=advanced), comes_first=True
        )

    def _first_open(self, subscription: Subscription) -> Terms | None:
        catalog = self._snapshot.catalog
        return next(open_periods(catalog, self._customer, subscription, FOREVER), None)

    def _bill_ahead(
        self, settled: SubscriptionClose, advanced: Terms | None, closes: bool
    ) -> Terms | None:
        """Bill the first open period's fees, or a change in them. Gives what then stands billed."""
        subscription, cutoff = settled.subscription, self._cutoff
        first = self._first_open(subscription)
        if advanced and not (first and same_period(first, advanced)):
            settled.drafts.append(self.refund(subscription.id, advanced))
            advanced = None
        if first is None:
            return None
        start, now = first.period.start, cutoff.present(self._snapshot.now)
        # This document would fix where a default subscription begins, and events may yet move that.
        if not (subscription.id or cutoff.allows(Span(start, start), first.policy.grace)):
            return None
        due = fees_ahead(charged_as(first, advanced))
        # Once the period has ended, its own invoice settles any difference.
        if advanced and (closes or first.period.end <= now):
            return advanced
        if in_force(due, now) == in_force(advanced, now):
            return advanced
        change = self._draft("advance", subscription.id, first, advanced=advanced, advance=due)
        if not change.invoice.lines:
            return advanced
        settled.drafts.append(change)
        return due

    def _draft(
        self, purpose: Purpose, subscription_id: int | None, terms: Terms, **parts: Any
    ) -> Draft:
        snapshot, cuts = self._snapshot, self._grant_cuts[holder_of(terms)]
        ahead = filter(None, [parts.get("advanced"), parts.get("advance")])
        inputs = InvoiceInputs(
            purpose=purpose,
            heading=Heading.of(terms),
            subscription_id=subscription_id or 0,
            seller=snapshot.catalog.seller,
            bill_to=BillTo.of(self._customer),
            issued_at=snapshot.now,
            cut=self._cut,
            log_checksum=snapshot.head.checksum,
            cuts=tuple(sorted({cut for fees in ahead for cut in fees.inside(cuts)})),
            keeps_tax=bool(parts.get("advanced")),
            **parts,
        )
        return Draft(inputs)

    def _let_periods_pass(self, settled: SubscriptionClose) -> int:
        """How many periods this run counts toward the age bound."""
        subscription = settled.subscription
        if not (progress := subscription.progress):
            return 0
        closed = sum(draft.inputs.purpose == "period" for draft in settled.drafts)
        ends = list(ends_after_finish(self._snapshot, self._cutoff, self._customer, subscription))
        if ends:
            settled.subscription = replace(
                subscription, progress=replace(progress, aged_through=ends[-1])
            )
        return closed + len(ends)


def is_amended(subscription: Subscription, period: ClosedPeriod) -> bool:
    """Whether its late usage gets a document of its own, and not a line on the next invoice."""
    return subscription.finished or period.terms.policy.adjustments == "amendment"


def same_period(terms: Terms, other: Terms) -> bool:
    return (terms.period.start, terms.currency) == (other.period.start, other.currency)


def ends_after_finish(
    snapshot: Snapshot, cutoff: CloseCutoff, customer: Customer, subscription: Subscription
) -> Iterator[datetime]:
    """Once a subscription has finished, its calendar goes on for the age bound alone."""
    stands = customer.hold or _is_manual(snapshot, cutoff, customer, subscription)
    if subscription.finished and (progress := subscription.progress) and not stands:
        calendar = calendar_of(snapshot.catalog, customer, subscription)
        period = calendar.period_at(progress.aged_through)
        while cutoff.allows(period, progress.grace):
            yield period.end
            period = calendar.period_at(period.end)


def _is_manual(
    snapshot: Snapshot, cutoff: CloseCutoff, customer: Customer, subscription: Subscription
) -> bool:
    """By today's catalog: who issues documents is no part of a closed period's terms."""
    if not cutoff.scheduled:
        return False
    catalog, at = snapshot.catalog, subscription.open_span.start
    if subscription.plan_at(at) not in catalog.plans:
        return cutoff.leaves_to_a_person(catalog.policy)
    (next_up,) = slices_of(catalog, customer, subscription, Span(at, at + MICROSECOND))
    return cutoff.leaves_to_a_person(next_up.plan.policy)


def _closed_through(subscription: Subscription, terms: Terms) -> Subscription:
    covered = list(subscription.progress.covered) if subscription.progress else []
    for part in terms.slices:
        start = part.span.start
        if covered and covered[-1].meters == part.plan.meters:
            start = covered.pop().span.start
        covered.append(Coverage(Span(start, part.span.end), part.plan.meters))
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
