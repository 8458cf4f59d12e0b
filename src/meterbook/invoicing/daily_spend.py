"""One customer's usage, and what it costs, day by day.

A day costs what it adds to its period's lines of usage. So an allowance makes the first days free,
and the days of a period add up to those lines.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

from msgspec import Struct

from meterbook.accounts.terms import Terms
from meterbook.core.decimals import ZERO, minus, total
from meterbook.core.instants import instant_of
from meterbook.core.periods import Span, split
from meterbook.events.store.chain import Log
from meterbook.invoicing.payer_periods import PayerPeriod, periods_in
from meterbook.invoicing.snapshot import Snapshot
from meterbook.metering.billability import Bounds
from meterbook.metering.live import measure_live
from meterbook.metering.measure import measure
from meterbook.metering.queries import UsageQuery
from meterbook.rating.lines import Line
from meterbook.rating.period import rate
from meterbook.rating.routing import router_of
from meterbook.rating.shares import as_seen_by
from meterbook.rating.usage import Cell, Usage

# Beside the meters' dimensions, which cannot have such names.
BY_METER, BY_CHILD = "(meter)", "(child)"


class DayUse(Struct, frozen=True):
    day: date
    meter: str
    group: str | None  # None if its events lack the dimension; the meter, if that lacks it
    quantity: Decimal
    amount: Decimal  # before any discount, credit or added tax
    currency: str


class DailySpend(Struct, frozen=True):
    days: Sequence[date]
    by: str
    choices: Sequence[str]  # all that it could be by
    uses: Sequence[DayUse]
    titles: Mapping[str, str]  # of the meters
    additive: frozenset[str]  # the meters whose days add up, unlike a peak's


def daily_spend(log: Log, customer: str, first: date, last: date, by: str | None) -> DailySpend:
    """The days are the customer's own. Time whose events have been deleted has no usage."""
    snapshot = Snapshot.with_payers(log, [customer])
    zone = snapshot.stored_account(customer).customer.zone
    whole = Span(*(instant_of(day, zone) for day in (first, last + timedelta(days=1))))
    days = [day for day in split(whole, "day", zone) if day.start <= snapshot.now]
    found = periods_in(snapshot, snapshot.accounts(), whole, lambda its: customer in its.customers)
    periods = [its for its in found if not its.is_sealed and its.terms.period.start <= snapshot.now]
    every = [period.terms for period in periods]
    choices = [BY_CHILD] * any(its.children and its.customer == customer for its in every)
    choices += (name for its in every for meter in its.meters.values() for name in meter.dimensions)
    choices = [*dict.fromkeys(choices), BY_METER]
    by = by if by in choices else choices[0]
    edges = [edge for day in days for edge in (day.start, day.end)]
    queries = [UsageQuery.of(its.terms, its.bounds, boundaries=edges) for its in periods]
    parts = defaultdict[tuple[date, str, str | None, str], list[DayUse]](list)
    for place, usage in _measured(snapshot, periods, queries):
        for use in _Period(every[place], queries[place], usage, customer, by).by_day(days, zone):
            parts[use.day, use.meter, use.group, use.currency].append(use)
    uses = [
        DayUse(
            day,
            meter,
            group,
            total(it.quantity for it in own),
            total(it.amount for it in own),
            code,
        )
        for (day, meter, group, code), own in parts.items()
    ]
    uses.sort(key=lambda use: (use.day, use.meter, use.group or ""))
    meters = {name: meter for terms in every for name, meter in terms.meters.items()}
    additive = (
        name for name, its in meters.items() if its.aggregator.is_additive and not its.carries_over
    )
    dates = [day.start.astimezone(zone).date() for day in days]
    titles = {name: meter.description or name for name, meter in meters.items()}
    return DailySpend(dates, by, choices, uses, titles, frozenset(additive))


def _measured(
    snapshot: Snapshot, periods: Sequence[PayerPeriod], queries: Sequence[UsageQuery]
) -> Iterator[tuple[int, Usage]]:
    """From the rollups, unless some of a period's events may not be billable."""
    plain = [place for place, period in enumerate(periods) if period.bounds == Bounds()]
    for number, usage in measure_live(snapshot.view.database, [queries[n] for n in plain]):
        yield plain[number], usage
    others = sorted({*range(len(periods))}.difference(plain))
    measured = measure(snapshot.view, [queries[n] for n in others])
    yield from zip(others, (its.finer for its in measured), strict=True)


class _Period:
    def __init__(self, terms: Terms, query: UsageQuery, usage: Usage, whose: str, by: str) -> None:
        self._terms, self._query, self._usage, self._by = terms, query, usage, by
        self._child = None if whose == terms.customer else whose
        self._cells = defaultdict[tuple[str, int], list[Cell]](list)  # by meter and slice
        for name, its in usage.items():
            own = its.by_child(its.tallies).get(whose, []) if self._child else its.tallies
            for cell in own:
                self._cells[name, cell[0]].append(cell)

    def by_day(self, days: Sequence[Span], zone: ZoneInfo) -> Iterator[DayUse]:
        earlier: Mapping[object, Line] | None = None
        for day in (day for day in days if day.overlaps(self._terms.period)):
            places = [n for n, part in enumerate(self._query.slices) if day.holds(part.start)]
            earlier = self._lines_before(places[0]) if earlier is None else earlier
            lines, amounts = self._lines_before(places[-1] + 1), defaultdict(list)
            for key, line in {**earlier, **lines}.items():
                now, then = (its[key].amount if key in its else ZERO for its in (lines, earlier))
                for group, part in self._divided(minus(now, then), line, places).items():
                    amounts[line.meter, group].append(part)
            earlier, currency = lines, self._terms.currency
            for name in self._terms.meters:
                used = self._quantities(name, self._cells_of(name, places), day)
                for group in {*used, *(group for meter, group in amounts if meter == name)}:
                    quantity, amount = used.get(group, ZERO), currency.total(amounts[name, group])
                    if quantity or amount:
                        on = day.start.astimezone(zone).date()
                        yield DayUse(on, name, group, quantity, amount, currency.code)

    def _lines_before(self, place: int) -> dict[object, Line]:
        so_far = {
            name: its.before(place).regrouped(self._query.places)
            for name, its in self._usage.items()
        }
        lines = rate(self._terms, so_far).lines
        lines = as_seen_by(self._child, lines) if self._child else lines
        return {line.identity: line for line in lines if line.kind == "usage"}

    def _cells_of(self, meter: str, places: Sequence[int]) -> list[Cell]:
        return [cell for place in places for cell in self._cells.get((meter, place), ())]

    def _divided(
        self, amount: Decimal, line: Line, places: Sequence[int]
    ) -> Mapping[str | None, Decimal]:
        """By the day's quantities of the usage that the line's price takes."""
        meter, router = line.meter or "", router_of(self._terms, line.slice or 0)
        priced = [
            cell
            for cell in (self._cells_of(meter, places) if amount else ())
            if (route := router.route(meter, cell[1], self._query.slices[cell[0]].start))
            and route.ref == line.ref
        ]
        weights = self._quantities(meter, priced, self._terms.whole_period)
        if total(weights.values()):
            return self._terms.currency.allocate(amount, weights)
        group = self._terms.meters[meter].description or meter if self._by == BY_METER else None
        return {group: amount} if amount else {}

    def _quantities(
        self, name: str, cells: Sequence[Cell], over: Span
    ) -> dict[str | None, Decimal]:
        usage, dimensions = self._usage[name], self._terms.meters[name].dimensions
        groups: dict[str | None, list[Cell]] = defaultdict(list)
        if self._by == BY_CHILD:
            groups = usage.by_child(cells)
        elif self._by in dimensions:
            for cell in cells:
                groups[cell[1][dimensions.index(self._by)]].append(cell)
        else:
            groups[self._terms.meters[name].description or name] += cells
        return {group: usage.quantity(own, over.micros) for group, own in groups.items()}
