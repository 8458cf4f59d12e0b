"""Finds what the other biller must have missed, or counted twice, to come to its total.

It rates the period again under one scenario after another, the simplest first.
"""

from collections.abc import Generator, Iterator, Sequence
from decimal import Decimal
from typing import Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts.terms import Terms
from meterbook.catalog.model import Meter
from meterbook.core.decimals import ZERO, minus
from meterbook.core.instants import to_micros
from meterbook.metering.queries import Measurement
from meterbook.rating.advance import with_taxes
from meterbook.rating.lines import Line, total_of
from meterbook.rating.period import rate
from meterbook.rating.usage import Dimensions, MeterUsage, Usage
from meterbook.shadowing.as_seen import Repeats, Scenario
from meterbook.shadowing.pairing import Pair
from meterbook.shadowing.parts import tax_added, with_tax

_MOST_VALUES = 100  # of dimensions, that are each tried as the one that they have no price for
LineKind = Literal["fee", "discount", "minimum", "prepaid", "manual"]


class Omission(Struct, frozen=True):
    """What they may not bill at all: a meter, a dimension's value, a kind of line, or tax."""

    meter: str | None = None
    dimension: tuple[str, str | None] | None = None
    cell: tuple[str, Dimensions] | None = None  # a meter, and all its dimensions' values
    kind: LineKind | None = None
    tax: bool = False

    def takes(self, name: str, meter: Meter, values: Dimensions) -> bool:
        is_named = name == self.meter or (name, values) == self.cell
        return is_named or self.dimension in [*meter.named(values).items()]


class Fit(Struct, frozen=True):
    scenario: Scenario = Scenario()
    omission: Omission = Omission()


# It yields a scenario, and is sent the measurement of each period under it.
Search = Generator[Scenario, Sequence[Measurement], Fit]


class Fitting:
    def __init__(self, pair: Pair) -> None:
        self.pair, self.currency = pair, pair.periods[0].terms.currency
        self.measured: dict[Scenario, Sequence[Measurement]] = {}
        self._amounts: dict[Fit, Decimal] = {}

    @property
    def rounding(self) -> Decimal:
        """The most by which billers differ who round each line in their own way."""
        return self.currency.from_minor_units(max(len(self.pair.our_lines), 1))

    def rest(self, fit: Fit) -> Decimal:
        """What it leaves of the difference."""
        return minus(self.pair.difference, minus(self._amount(Fit()), self._amount(fit)))

    def search(self, arrivals: Sequence[int], repeats: Sequence[Repeats]) -> Search:
        """`arrivals` are the times, in order, at which events came after the period had ended."""
        ended = to_micros(self.pair.end)
        issued = [to_micros(its.issued_at) for its in self.pair.theirs if its.issued_at]
        cutoffs = [at for at in (*sorted(issued)[-1:], ended) if arrivals and at < arrivals[-1]]
        kinds = [Repeats.NONE, *repeats]
        known = [Scenario(repeats=kind) for kind in kinds]
        known += (Scenario(at, kind) for kind in kinds for at in cutoffs)
        for scenario in known:
            yield from self._measure(scenario)
            if not self.rest(Fit(scenario)):
                return Fit(scenario)
        simple = [*map(Fit, known), *(Fit(omission=its) for its in self._omissions())]
        if fit := self._best(simple):
            return fit
        for kind in kinds if arrivals else ():
            if fit := self._best([(yield from self._bisect(arrivals, kind))]):
                return fit
        mixed = [Fit(scenario, its) for its in self._omissions() for scenario in known]
        untaxed = (replace(its, omission=replace(its.omission, tax=True)) for its in simple)
        return self._best([*mixed, *untaxed]) or self._partial(known, issued)

    def _measure(self, scenario: Scenario) -> Generator[Scenario, Sequence[Measurement], None]:
        """Also without its repeats, so that their part can be told from the rest."""
        for its in (replace(scenario, repeats=Repeats.NONE), scenario):
            if its not in self.measured:
                self.measured[its] = yield its

    def _best(self, fits: Sequence[Fit]) -> Fit | None:
        """The first that is exact, or else the first that only rounding keeps from being so."""
        near = (fit for fit in fits if self.rest(fit).copy_abs() <= self.rounding)
        return next((fit for fit in fits if not self.rest(fit)), None) or next(near, None)

    def _bisect(self, arrivals: Sequence[int], repeats: Repeats) -> Search:
        """The more that they have missed, the more of the difference it explains."""
        low, high, tried = 0, len(arrivals) - 1, [Fit()]
        while low < high and self.rest(tried[-1]):
            middle = (low + high) // 2
            yield from self._measure(scenario := Scenario(arrivals[middle], repeats))
            tried.append(Fit(scenario))
            low, high = (middle + 1, high) if self.rest(tried[-1]) < 0 else (low, middle)
        return min(tried, key=lambda fit: self.rest(fit).copy_abs())

    def _partial(self, known: Sequence[Scenario], issued: Sequence[int]) -> Fit:
        """With no exact fit: whatever accounts for the most, and does not go beyond it."""
        # If all the events came late, they were loaded afterwards, and their arrivals say nothing.
        known = [
            its for its in known if its == Scenario() or any(m.events for m in self.measured[its])
        ]
        whole = self.pair.difference
        low, high = sorted([ZERO, whole])
        within = [fit for fit in map(Fit, known) if low <= self.rest(fit) <= high]
        sure = [fit for fit in map(Fit, known) if fit.scenario == Scenario(max(issued, default=0))]
        return min(within[1:] or sure or within, key=lambda fit: self.rest(fit).copy_abs())

    def _omissions(self) -> Iterator[Omission]:
        values, meters = dict[tuple[str, str | None], None](), dict[str, None]()
        for period, measured in zip(self.pair.periods, self.measured[Scenario()], strict=True):
            for name, usage in measured.usage.items():
                for _, its in usage.tallies:
                    meters[name] = None
                    values |= dict.fromkeys(period.terms.meters[name].named(its).items())
        lines = self.pair.our_lines
        yield from [Omission(tax=True)] * bool(tax_added(self.currency, lines))
        yield from (Omission(meter=name) for name in meters)
        yield from (Omission(dimension=value) for value in [*values][:_MOST_VALUES])
        kinds = get_args(LineKind)
        yield from (Omission(kind=its) for its in kinds if any(n.kind == its for n in lines))

    def _amount(self, fit: Fit) -> Decimal:
        if fit not in self._amounts:
            lines = [line for line in self.pair.our_lines if line.kind in ("prepaid", "manual")]
            for period, its in zip(self.pair.periods, self.measured[fit.scenario], strict=True):
                lines += _lines(period.terms, its.usage, fit.omission)
            lines = [line for line in lines if line.kind != fit.omission.kind]
            untaxed = fit.omission.tax
            self._amounts[fit] = total_of(lines) if untaxed else with_tax(self.currency, lines)
        return self._amounts[fit]


def _lines(terms: Terms, usage: Usage, omission: Omission) -> list[Line]:
    if omission.meter or omission.dimension:
        usage = {name: _without(its, name, terms, omission) for name, its in usage.items()}
    return with_taxes(terms, rate(terms, usage).lines)


def _without(usage: MeterUsage, name: str, terms: Terms, omission: Omission) -> MeterUsage:
    kept = {
        cell: tally
        for cell, tally in usage.tallies.items()
        if not omission.takes(name, terms.meters[name], cell[1])
    }
    return replace(usage, tallies=kept)
