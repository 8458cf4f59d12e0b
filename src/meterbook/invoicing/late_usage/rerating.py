"""Late usage: what a closed period is due, and whether the size bound holds it for review."""

from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from meterbook.core import codec
from meterbook.core.decimals import EXACT, ZERO, minus
from meterbook.core.money import percent_of
from meterbook.events.store.view import View
from meterbook.invoicing.closed_periods import ClosedPeriod, bounds_of
from meterbook.invoicing.documents.inputs import RatedPeriod
from meterbook.metering.billability import Billability, Bounds
from meterbook.metering.measure import measure
from meterbook.metering.queries import Measurement, UsageQuery
from meterbook.rating.adjustments import differences, repriced
from meterbook.rating.lines import Line, in_categories
from meterbook.rating.months import Billed
from meterbook.rating.period import Rating, rate
from meterbook.rating.recurring_credit import credits_of
from meterbook.rating.scopes import billed
from meterbook.rating.shares import amounts_by_child


class Rerating(Struct, frozen=True, dict=True):
    """A closed period, rated again on its billable events at a later cut."""

    period: ClosedPeriod
    bounds: Bounds
    measured: Measurement
    rating: Rating

    @property
    def due(self) -> Decimal:
        return minus(self.rating.amount, self.period.billed_amount)

    @cached_property
    def rated(self) -> Billed:
        measured = self.measured
        return billed(
            self.period.terms, measured.usage, measured.finer, self.rating, measured.boundaries
        )

    @property
    def is_due(self) -> bool:
        """Usage that moves between children, or grants, changes who pays, if not the amount."""
        period = self.period
        return (
            bool(self.due)
            or (self.rated.earned, self.rated.scoped)
            != (period.billed_earned, period.billed_scoped)
            or self.rated.categories != in_categories(period.billed)
            or credits_of(period.terms) != credits_of(period.billed_terms)
            or amounts_by_child(self.rating.lines) != amounts_by_child(period.billed)
        )

    @property
    def unreviewed(self) -> Decimal:
        """The part of what is due that does not lie between 0 and the amount approved."""
        low, high = sorted([ZERO, self.period.approved or ZERO])
        return minus(self.due, min(max(self.due, low), high))

    @property
    def limit(self) -> Fraction:
        terms = self.period.terms
        share = percent_of(self.period.first_amount, terms.policy.review_above)
        return max(abs(share), Fraction(terms.review_floor))

    @property
    def held(self) -> bool:
        # What was posted without review counts too, or a large change could drip through.
        since_decision = Fraction(self.unreviewed) + Fraction(self.period.unreviewed)
        return bool(self.unreviewed) and abs(since_decision) > self.limit

    @property
    def signature(self) -> str:
        """Changes when the billable events do."""
        figures = [(line.ref, line.quantity, line.amount) for line in self.rating.lines]
        return codec.checksum(self.measured.signature, figures, self.due)

    @property
    def _afresh(self) -> tuple[str, ...]:
        return repriced(self.period.billed_terms, self.period.terms)

    @property
    def changes(self) -> list[Line]:
        """The lines that posting it would give."""
        return differences(self.period.billed, self.rating.lines, self._afresh)

    def rated_period(self) -> RatedPeriod:
        now = RatedPeriod.of(self.period.terms, self.bounds, self.measured, self.rating)
        period = self.period
        return replace(
            now,
            billed=period.billed,
            billed_months=period.billed_months,
            billed_fees=period.billed_fees,
            afresh=self._afresh,
        )

    def examined(self) -> ClosedPeriod:
        """The period after a run that posts nothing to it."""
        period, measured = self.period, self.measured
        leftovers = (
            any(standing != Billability.BILLABLE for standing in measured.events)
            or any(usage.unreadable for usage in measured.usage.values())
            or bool(self.rating.unpriced)
            # A level that is too old or waived may lie before the period, where nothing counts it.
            or (period.terms.carries_over and self.bounds != Bounds())
        )
        approved = period.approved if self.due else None
        return replace(period, pending=self.is_due, leftovers=leftovers, approved=approved)

    def posted(self, cut: int) -> ClosedPeriod:
        return replace(
            self.examined(),
            billed=self.rating.lines,
            billed_months=self.rated_period().months,
            billed_earned=self.rated.earned,
            billed_scoped=self.rated.scoped,
            billed_fees=self.rated.fees,
            adjustments=self.period.adjustments + 1,
            posted_cut=cut,
            settled_cut=cut,
            approved=None,
            unreviewed=EXACT.add(self.period.unreviewed, self.unreviewed),
            pending=False,
        )


def queries_for(view: View, closed: Sequence[ClosedPeriod]) -> list[UsageQuery]:
    if not closed:
        return []
    # No grant that came after a period closed pays for it, so its boundaries stay as they were.
    return [
        UsageQuery.of(period.terms, bounds, period.posted_cut, period.billed_earned)
        for period, bounds in zip(closed, bounds_of(view, closed), strict=True)
    ]


def reratings(
    closed: Sequence[ClosedPeriod], queries: Sequence[UsageQuery], measured: Sequence[Measurement]
) -> list[Rerating]:
    return [
        Rerating(period, query.bounds, measurement, rate(period.terms, measurement.usage))
        for period, query, measurement in zip(closed, queries, measured, strict=True)
    ]


def rerate(view: View, closed: Sequence[ClosedPeriod]) -> list[Rerating]:
    queries = queries_for(view, closed)
    return reratings(closed, queries, measure(view, queries))
