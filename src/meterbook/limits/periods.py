"""An open period, with its usage so far kept in memory."""

from decimal import Decimal
from fractions import Fraction
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts.terms import Terms
from meterbook.credits.projection import OpenPeriod, UnbilledPeriod
from meterbook.metering.live import RunningUsage
from meterbook.rating.discounts import after_discount
from meterbook.rating.lines import top_up_in
from meterbook.rating.period import Rating, rate
from meterbook.rating.usage import Usage


class RunningPeriod(Struct, frozen=True, dict=True):
    """An open period. After more usage, a new one takes its place."""

    open: OpenPeriod
    running: RunningUsage

    @property
    def terms(self) -> Terms:
        return self.open.terms

    @cached_property
    def finer(self) -> Usage:
        return self.running.usage

    @cached_property
    def usage(self) -> Usage:
        """Also of the meters that have only a quota."""
        places = self.running.query.places
        if len(set(places)) == len(places):
            return self.finer
        return {name: its.regrouped(places) for name, its in self.finer.items()}

    @cached_property
    def rating(self) -> Rating:
        return rate(self.terms, self._priced(self.usage))

    def _priced(self, usage: Usage) -> Usage:
        return {name: usage[name] for name in self.terms.meters}

    def unbilled(self, is_current: bool) -> UnbilledPeriod:
        """While a period runs, a top-up to its minimum is room for usage, and so draws nothing."""
        period, rating, usage = self.open, self.rating, self._priced(self.usage)
        if is_current and top_up_in(rating.lines):
            slices = (replace(s, plan=replace(s.plan, minimum=None)) for s in self.terms.slices)
            period = replace(period, terms=replace(self.terms, slices=tuple(slices)))
            rating = rate(period.terms, usage)
        finer, boundaries = self._priced(self.finer), self.running.query.boundaries
        return UnbilledPeriod.of(period, usage, finer, rating, boundaries)

    @property
    def problem(self) -> str | None:
        """Why some of its usage cannot be priced."""
        whose = f"usage of {self.terms.customer} in {self.terms.label}"
        for name in self.rating.unpriced:
            return f"some {whose} has no price for {name}"
        unread = (name for name, its in self.usage.items() if its.unreadable)
        return next((f"some {whose} cannot be read by the meter {name}" for name in unread), None)

    @property
    def has_usage(self) -> bool:
        meters = self.running.query.meters
        return any(its.tallies for name, its in self.usage.items() if not meters[name].carries_over)

    @property
    def used(self) -> Decimal:
        """What has been used up, after any discount. A fee or a level may yet be prorated."""
        terms, amounts = self.terms, list[Fraction]()
        for line in self.rating.lines:
            if line.meter and line.slice is not None and not terms.meters[line.meter].carries_over:
                amounts.append(after_discount(terms, terms.slices[line.slice], line.amount))
        return terms.currency.round(sum(amounts, Fraction()))

    def quantity(self, meter: str, child: str | None) -> Decimal:
        usage = self.usage[meter]
        cells = usage.by_child(usage.tallies).get(child, []) if child else list(usage.tallies)
        return usage.quantity(cells, self.terms.whole_period.micros)
