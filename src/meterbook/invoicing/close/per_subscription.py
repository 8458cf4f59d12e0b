"""What one close run does for one subscription. It reads and writes nothing."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts.account import Coverage, Customer, Progress, Subscription
from meterbook.accounts.terms import Terms, calendar_of, open_periods, slices_of
from meterbook.core.instants import FOREVER
from meterbook.core.periods import Span
from meterbook.credits.grants import Limits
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
from meterbook.rating.seats import LevelHistory


class SubscriptionClose(Struct):
    subscription: Subscription  # as the run leaves it
    drafts: list[Draft] = []
    periods: dict[PeriodKey, ClosedPeriod] = {}  # earlier periods, as the run leaves them
    held: list[Rerating] = []


class SubscriptionCloser:
    def __init__(
        self,
        snapshot: Snapshot,
        cutoff: CloseCutoff,
        customer: Customer,
        limits: Limits,
        seats: LevelHistory | None,
    ) -> None:
        """`seats` is None while the charge for them is held for review."""
        self._seats = seats
        self._snapshot, self._cutoff, self._customer = snapshot, cutoff, customer
        self._cut, self._limits = snapshot.head.seq, limits

    def close(
        self,
        subscription: Subscription,
        closing: Sequence[RatedPeriod],
        rerated: Sequence[Rerating],
        aging: Sequence[ClosedPeriod],
        billed_ahead: Terms | None,
    ) -> SubscriptionClose:
        """Draft the subscription's documents, and work out the state that they leave it in.

        `closing` are the periods to invoice now. `rerated` are closed periods that have been rated
        again, and `aging` those that have yet to reach the age bound. `billed_ahead` are the fees
        that stand billed in advance.
        """
        outcome = SubscriptionClose(subscription)
        manual = is_manual(self._snapshot, self._cutoff, self._customer, subscription)
        adjustments = self._post_late_usage(outcome, rerated, bool(closing), manual)
        has_advance_fees = bool(billed_ahead) or self._snapshot.catalog.bills_ahead
        if has_advance_fees and not (self._customer.hold or manual):
            billed_ahead = self._bill_ahead(outcome, billed_ahead, bool(closing))
        for own in closing:
            billed_ahead = self._invoice(outcome, own, adjustments, billed_ahead, has_advance_fees)
            adjustments = []
        if passed := self._let_periods_pass(outcome):
            for period in aging:
                latest = outcome.periods.get(period.key, period)
                outcome.periods[period.key] = latest.aged(passed, self._cut)
        return outcome

    def _post_late_usage(
        self, outcome: SubscriptionClose, rerated: Sequence[Rerating], closes: bool, manual: bool
    ) -> list[RatedPeriod]:
        """Draft any amendments. Gives the adjustments for the invoice that this run issues."""
        adjustments, now = [], self._snapshot.now
        for rerating in sorted(rerated, key=lambda rerating: rerating.period.key):
            period = rerating.examined()
            if rerating.held:
                outcome.held.append(rerating)
            elif rerating.is_due and not self._customer.hold:
                amends = is_amended(outcome.subscription, period)
                if amends and period.amendable_from <= now and not manual:
                    outcome.drafts.append(self._amendment(rerating))
                    period = replace(rerating.posted(self._cut), amended_at=now)
                elif closes and not amends:
                    adjustments.append(rerating.rated_period())
                    period = rerating.posted(self._cut)
            outcome.periods[period.key] = period
        return adjustments

    def _amendment(self, rerating: Rerating) -> Draft:
        period = rerating.period
        parts = {"rated_periods": (rerating.rated_period(),), "amends": period.invoice}
        return self._draft("amendment", period.subscription_id, period.terms, **parts)

    def _invoice(
        self,
        outcome: SubscriptionClose,
        own: RatedPeriod,
        adjustments: Sequence[RatedPeriod],
        billed_ahead: Terms | None,
        has_advance_fees: bool,
    ) -> Terms | None:
        """Draft a period's invoice. Gives the next period's fees, which it bills in advance."""
        if billed_ahead and not billed_ahead.fees_apart:
            own = replace(own, terms=charged_as(own.terms, billed_ahead), fees={})
        outcome.subscription = subscription = _closed_through(outcome.subscription, own.terms)
        next_fees = (
            fees_ahead(self._first_open(subscription), self._seats) if has_advance_fees else None
        )
        outcome.drafts.append(
            self._draft(
                "period",
                subscription.key,
                own.terms,
                rated_periods=(own, *adjustments),
                advance_before=billed_ahead,
                advance_after=next_fees,
                closed_by=self._cutoff.closed_by,
            )
        )
        return next_fees

    def refund(self, subscription_id: int, advance_before: Terms) -> Draft:
        """Of fees that were billed ahead for a period that the terms no longer have."""
        # Before whatever takes its place, which may be for an earlier period.
        return replace(
            self._draft("advance", subscription_id, advance_before, advance_before=advance_before),
            comes_first=True,
        )

    def _first_open(self, subscription: Subscription) -> Terms | None:
        catalog = self._snapshot.catalog
        first = next(open_periods(catalog, self._customer, subscription, FOREVER), None)
        if first and any(part.plan.bills_ahead for part in first.slices):
            return self._snapshot.taxes.on(first, self._customer, self._snapshot.now)
        return first

    def _bill_ahead(
        self, outcome: SubscriptionClose, advance_before: Terms | None, closes: bool
    ) -> Terms | None:
        """Bill the first open period's fees, or a change in them. Gives what then stands billed."""
        subscription, cutoff = outcome.subscription, self._cutoff
        first = self._first_open(subscription)
        if advance_before and not (first and same_period(first, advance_before)):
            outcome.drafts.append(self.refund(subscription.key, advance_before))
            advance_before = None
        if first is None:
            return None
        start, now = first.period.start, cutoff.present(self._snapshot.now)
        # This document would fix where a default subscription begins, and events may yet move that.
        is_fixed = subscription.id or subscription.start == subscription.default_start
        if not (is_fixed or cutoff.allows(Span(start, start), first.policy.grace)):
            return None
        due = fees_ahead(charged_as(first, advance_before), self._seats)
        # Once the period has ended, its own invoice settles any difference.
        if advance_before and (closes or first.period.end <= now or self._seats is None):
            return advance_before
        if in_force(due, now) == in_force(advance_before, now):
            return advance_before
        change = self._draft(
            "advance", subscription.key, first, advance_before=advance_before, advance_after=due
        )
        if not change.invoice.lines:
            return advance_before
        outcome.drafts.append(change)
        return due

    def _draft(self, purpose: Purpose, subscription_id: int, terms: Terms, **parts: Any) -> Draft:
        snapshot, boundaries = self._snapshot, self._limits.boundaries(terms)
        ahead = filter(None, [parts.get("advance_before"), parts.get("advance_after")])
        skips = self._customer.skip_zero_invoices
        inputs = InvoiceInputs(
            purpose=purpose,
            heading=Heading.of(terms),
            subscription_id=subscription_id,
            seller=snapshot.catalog.seller,
            bill_to=BillTo.of(self._customer),
            issued_at=snapshot.now,
            cut=self._cut,
            log_checksum=snapshot.head.checksum,
            boundaries=tuple(sorted({at for fees in ahead for at in fees.inside(boundaries)})),
            keeps_tax=bool(parts.get("advance_before")),
            skips_zero=terms.policy.skip_zero_invoices if skips is None else skips,
            **parts,
        )
        return Draft(inputs)

    def _let_periods_pass(self, outcome: SubscriptionClose) -> int:
        """How many periods this run counts toward the age bound."""
        subscription = outcome.subscription
        if not (progress := subscription.progress):
            return 0
        closed = sum(draft.inputs.purpose == "period" for draft in outcome.drafts)
        ends = list(ends_after_finish(self._snapshot, self._cutoff, self._customer, subscription))
        if ends:
            outcome.subscription = replace(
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
    stands = customer.hold or is_manual(snapshot, cutoff, customer, subscription)
    if subscription.finished and (progress := subscription.progress) and not stands:
        calendar = calendar_of(snapshot.catalog, customer, subscription)
        period = calendar.period_at(progress.aged_through)
        while cutoff.allows(period, progress.grace):
            yield period.end
            period = calendar.period_at(period.end)


def is_manual(
    snapshot: Snapshot, cutoff: CloseCutoff, customer: Customer, subscription: Subscription
) -> bool:
    """By today's catalog: who issues documents is no part of a closed period's terms."""
    if not cutoff.scheduled:
        return False
    catalog, at = snapshot.catalog, subscription.open_span.start
    if subscription.plan_at(at) not in catalog.plans:
        return cutoff.leaves_to_a_person(catalog.policy)
    (next_up,) = slices_of(catalog, customer, subscription, Span.at(at))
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
