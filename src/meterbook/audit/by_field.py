"""Divides each line's amount by a field of the events, such as a workspace or an API key."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts.terms import Terms
from meterbook.audit.reach import rated_period_of, reach_of
from meterbook.catalog import values
from meterbook.catalog.model import Meter
from meterbook.core.decimals import ZERO, minus, total, trimmed
from meterbook.core.errors import Fields, Refused
from meterbook.core.instants import to_micros
from meterbook.core.money import Currency
from meterbook.core.tax import rates_of
from meterbook.events.store.view import View
from meterbook.invoicing.documents import invoices
from meterbook.invoicing.documents.invoices import Document
from meterbook.metering.aggregations.base import CarriedLevel
from meterbook.metering.billability import Bounds
from meterbook.metering.measure import measure
from meterbook.metering.queries import UsageQuery
from meterbook.metering.readings import readings
from meterbook.rating.advance import lines_of
from meterbook.rating.lines import Line
from meterbook.rating.usage import Cell, Usage
from meterbook.storage.database import Database

_MOST_VALUES = 250_000

# By the field's value. None is for events that lack it, and for amounts that no event caused.
_Parts = dict[str | None, Decimal]


class Share(Struct, frozen=True):
    value: str | None
    quantity: Decimal | None  # the aggregate of its own events, on a line of usage
    amount: Decimal


class _Rating(NamedTuple):
    """A period as one document rated it."""

    cut: int
    terms: Terms
    bounds: Bounds
    lines: Sequence[Line]


def shares_by(database: Database, document: Document, written: str) -> list[list[Share]]:
    """For each line, shares that add up to its amount."""
    try:
        divider = _Divider(database, document, values.field(written))
    except ValueError as error:
        raise Refused(Fields("by_field"), f": {error}") from None
    lines, currency = document.invoice.lines, document.inputs.heading.currency
    found = [divider.of_usage(line) if line.meter else [] for line in lines]
    # A discount, a minimum or a draw follows the lines of its period, and then tax follows all.
    own, following = (
        ("fee", "manual", "true_up", "interim", "usage", "rounding"),
        ("discount", "minimum", "prepaid", "overage"),
    )
    for kinds in (own, following, ("tax",)):
        earlier = [*zip(lines, found, strict=True)]
        for place, line in enumerate(lines):
            if line.kind in kinds and not found[place]:
                followed = summed(shares for other, shares in earlier if _follows(line, other))
                parts = _divided(currency, line.amount, {its.value: its.amount for its in followed})
                found[place] = [Share(value, None, amount) for value, amount in parts.items()]
    return found


def _follows(line: Line, other: Line) -> bool:
    if line.kind == "tax":
        return other.is_a_charge and rates_of(line.tax)[0] in rates_of(other.tax)
    periods = {
        (side.subscription, side.adjustment_for_period, side.advance_for_period)
        for side in (line, other)
    }
    is_derived = line.kind in ("discount", "minimum", "overage") or line.reference.kind == "draw"
    return is_derived and len(periods) == 1 and other.kind in ("fee", "usage")


def summed(every: Iterable[Sequence[Share]]) -> list[Share]:
    amounts: _Parts = defaultdict(lambda: ZERO)
    for shares in every:
        for share in shares:
            amounts[share.value] = total([share.amount], amounts[share.value])
    return [Share(value, None, amounts[value]) for value in _in_order(amounts)]


def _in_order(parts: Iterable[str | None]) -> list[str | None]:
    return sorted(parts, key=lambda value: (value is None, value))


def _divided(currency: Currency, amount: Decimal, weights: Mapping[str | None, Decimal]) -> _Parts:
    if not total(weights.values()):
        return {None: amount}
    return currency.allocate(amount, {value: weights[value] for value in _in_order(weights)})


class _Divider:
    def __init__(self, database: Database, document: Document, field: str) -> None:
        self._database, self._document, self._field = database, document, field
        self._measured: dict[tuple[object, ...], Usage] = {}

    def of_usage(self, line: Line) -> list[Share]:
        """A line that changes an earlier one has the change in each share."""
        inputs, amounts, quantities = self._document.inputs, list[_Parts](), list[_Parts]()
        sign = -1 if inputs.cancels else 1
        for side, rating, own in self._sides(line):
            weights = self._quantities(rating, own)
            parts = _divided(inputs.heading.currency, own.amount, weights)
            for found, listed in ((parts, amounts), (weights, quantities)):
                listed.append(found if side == sign else {k: minus(ZERO, found[k]) for k in found})
        shares = (
            Share(
                value,
                trimmed(total(its.get(value, ZERO) for its in quantities)),
                inputs.heading.currency.total(its.get(value, ZERO) for its in amounts),
            )
            for value in _in_order({value for its in amounts for value in its})
        )
        return [share for share in shares if share.amount or share.quantity]

    def _sides(self, line: Line) -> list[tuple[int, _Rating, Line]]:
        """The period's line as it now is, less as it had been billed; or whichever this shows."""
        sides = [
            (side, rating, own)
            for side, rating in self._ratings(line)
            for own in rating.lines
            if own.identity == line.identity
        ]
        shown = minus(ZERO, line.amount) if self._document.inputs.cancels else line.amount
        for chosen in (sides, sides[:1], sides[1:]):
            if sum(side * Fraction(own.amount) for side, _, own in chosen) == shown:
                return chosen
        return []

    def _ratings(self, line: Line) -> Iterator[tuple[int, _Rating]]:
        inputs = (document := self._document.section_of(line.subscription)).inputs
        rated, before = rated_period_of(inputs, line), inputs.advance_before
        if rated:
            lines = lines_of(rated.terms) if line.advance_for_period else rated.rated
            yield 1, _Rating(inputs.cut, rated.terms, rated.bounds, lines)
        with self._database.read() as tx:
            if rated and rated.billed is not None:
                cut, earlier = invoices.previous_rated_period(tx, document, rated)
                yield -1, _Rating(cut, earlier.terms, earlier.bounds, rated.billed)
            elif before and (not rated or rated.terms.period.start == before.period.start):
                billing = invoices.originals(tx, inputs.heading.customer)
                sections = (its for document in billing for its in document.inputs.sections)
                cut = max(its.cut for its in sections if its.advance_after == before)
                yield -1, _Rating(cut, before, Bounds(), lines_of(before))

    def _quantities(self, rating: _Rating, line: Line) -> _Parts:
        terms, meter = rating.terms, rating.terms.meters[name := line.meter or ""]
        aggregator, wider = meter.aggregator, self._with_field(meter)
        if isinstance(aggregator, CarriedLevel) and aggregator.event_replaces_level:
            return self._of_reports(rating, line)
        (span, takes), steps, usage = reach_of(terms, line), terms.steps, self._usage(rating)[name]
        cells, place = (
            defaultdict[str | None, list[Cell]](list),
            wider.dimensions.index(self._field),
        )
        for cell in usage.tallies:
            start = steps[cell[0]][1].start
            if span.holds(start) and takes(cell[1][: len(meter.dimensions)], start):
                cells[cell[1][place]].append(cell)
        return {
            value: usage.quantity(own, terms.whole_period.micros) for value, own in cells.items()
        }

    def _with_field(self, meter: Meter) -> Meter:
        return replace(meter, dimensions=tuple(dict.fromkeys([*meter.dimensions, self._field])))

    def _usage(self, rating: _Rating) -> Usage:
        terms = rating.terms
        if (key := (rating.cut, terms.period, *terms.meters)) not in self._measured:
            meters = {name: self._with_field(meter) for name, meter in terms.meters.items()}
            steps = [span for _, span in terms.steps]
            query = replace(
                UsageQuery.over(terms, steps, meters, rating.bounds), most_cells=_MOST_VALUES
            )
            (measured,) = measure(View(self._database, rating.cut), [query])
            if measured.gave_up:
                raise Refused(f"{self._field} has too many values; the most is {_MOST_VALUES:,}")
            self._measured[key] = measured.usage
        return self._measured[key]

    def _of_reports(self, rating: _Rating, line: Line) -> _Parts:
        """A level that events report belongs to the field of the report that stands at the time."""
        terms, meter = rating.terms, rating.terms.meters[line.meter or ""]
        wider, (span, takes) = self._with_field(meter), reach_of(terms, line)
        query = UsageQuery.over(terms, [terms.period], {}, rating.bounds)
        series = defaultdict(list)
        for row in readings(View(self._database, rating.cut), query, wider).to_pylist():
            if row["value"] is not None:
                value = row["dimensions"][wider.dimensions.index(self._field)]
                report = row["occurred_at"], Fraction(row["value"]), value
                own = tuple(row["dimensions"][: len(meter.dimensions)])
                series[own, wider.child_in(row["dimensions"])].append(report)
        areas = defaultdict[str | None, Fraction](Fraction)
        for (dimensions, child), reports in series.items():
            reports.sort(key=lambda report: report[:2])
            ends = [*(at for at, _, _ in reports[1:]), to_micros(terms.period.end)]
            theirs = [its.span for its in terms.children if its.child == child] or [terms.period]
            for step in (
                step.within(its) for _, step in terms.steps for its in theirs if its.overlaps(step)
            ):
                if span.holds(step.start) and takes(dimensions, step.start):
                    first, last = to_micros(step.start), to_micros(step.end)
                    for (at, level, value), end in zip(reports, ends, strict=True):
                        areas[value] += level * max(0, min(end, last) - max(at, first))
        return {value: trimmed(area / terms.whole_period.micros) for value, area in areas.items()}
