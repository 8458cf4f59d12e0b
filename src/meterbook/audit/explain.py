"""From a line of a document to its tiers, its days and its raw events."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import date, datetime
from decimal import Decimal
from fractions import Fraction
from typing import Any, Literal
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from msgspec.structs import astuple, replace

from meterbook.audit.by_field import Share, shares_by, summed
from meterbook.audit.reach import rated_period_of, reach_of
from meterbook.audit.replay import periods_of
from meterbook.catalog.model import Meter
from meterbook.core.decimals import plain, trimmed
from meterbook.core.errors import NotFound
from meterbook.core.instants import from_micros
from meterbook.core.periods import describe, split
from meterbook.credits.wallet import earned_by
from meterbook.events import deletions
from meterbook.events.store.view import View
from meterbook.invoicing.documents import invoices
from meterbook.invoicing.documents.inputs import InvoiceInputs, RatedPeriod
from meterbook.invoicing.documents.invoices import Document
from meterbook.metering.measure import measure
from meterbook.metering.queries import UsageQuery
from meterbook.metering.readings import READING, readings
from meterbook.rating.lines import Line
from meterbook.rating.usage import Usage
from meterbook.storage.database import Database

_SEALED = "The retention period has deleted its events."


class DayUse(Struct, frozen=True):
    day: date  # on the customer's clock
    dimensions: dict[str, str | None]
    quantity: Decimal  # the aggregate of that day alone
    events: int


class Reading(Struct, frozen=True):
    seq: int
    id: str
    occurred_at: datetime
    ingested_at: datetime
    source: str | None
    value: str | None  # a number, or what a unique count counts
    dimensions: dict[str, str | None]
    change: Literal["added", "removed"] | None  # on an adjustment


class LineStory(Struct, frozen=True, kw_only=True):
    number: int
    line: Line
    note: str | None = None  # how the line came about, where its figures do not show that
    # On an adjustment: the period's line as it had been billed, and as it now is.
    before: Line | None = None
    after: Line | None = None
    days: Sequence[DayUse] = ()
    shares: Sequence[Share] = ()  # by the field that was asked for
    # Given for a line that is asked for alone. On an adjustment, only those that changed it.
    event_count: int | None = None
    events: Sequence[Reading] = ()


class Explanation(Struct, frozen=True):
    number: str
    customer: str
    period: str
    currency: str
    lines: Sequence[LineStory]
    by_field: str | None = None
    shares: Sequence[Share] = ()  # of all those lines together


def explain(
    database: Database,
    number: str,
    line: int | None,
    skip: int,
    limit: int | None,
    by_field: str | None = None,
) -> Explanation:
    with database.read() as tx:
        document = invoices.find(tx, number)
        deleted = deletions.of_periods(tx, periods_of(document.inputs))
    invoice, view = document.invoice, View(database, document.inputs.cut)
    if line is not None and not 1 <= line <= len(invoice.lines):
        raise NotFound(f"{number} has lines 1 to {len(invoice.lines)}")
    chosen = {n: other for n, other in enumerate(invoice.lines, 1) if line in (None, n)}
    metered = {line.meter for line in chosen.values() if not line.adjustment_for_period}
    days = {
        section.subscription_id: _Days(view, rated, metered)
        for section in document.inputs.sections
        for rated in section.rated_periods
        if rated.billed is None and not deleted.seals(rated.terms)
    }
    stories, shares = [], shares_by(database, document, by_field) if by_field is not None else None
    for place, other in chosen.items():
        section = document.section_of(other.subscription)
        story = LineStory(number=place, line=other, note=_note(section.inputs, other))
        story = replace(story, shares=shares[place - 1]) if shares else story
        rated_period = rated_period_of(section.inputs, other)
        if rated_period and rated_period.billed is not None:
            story = replace(
                story,
                before=_same(other, rated_period.billed),
                after=_same(other, rated_period.rated),
            )
        elif section.subscription_id in days and other.meter and not other.advance_for_period:
            story = replace(story, days=days[section.subscription_id].of(other))
        if rated_period and other.meter and deleted.seals(rated_period.terms):
            story = replace(story, note=" ".join(filter(None, [story.note, _SEALED])))
        elif rated_period and other.meter and line:
            events = _events(database, section, rated_period, story)
            story = replace(
                story,
                event_count=len(events),
                events=_listed(events.slice(min(skip, len(events)), limit), other, rated_period),
            )
        stories.append(story)
    return Explanation(
        number,
        invoice.customer,
        invoice.period,
        invoice.currency,
        stories,
        by_field,
        summed(story.shares for story in stories),
    )


def _note(inputs: InvoiceInputs, line: Line) -> str | None:
    if line.reference.kind == "draw":
        return _how_it_paid(inputs, line)
    meters = (rated.terms.meters.get(line.meter or "") for rated in inputs.rated_periods)
    meter = next(filter(None, meters), None)
    if meter and (meter.carries_over or not meter.aggregator.is_additive):
        return f"The quantity is {meter.aggregator.description}."
    return None


def _how_it_paid(inputs: InvoiceInputs, line: Line) -> str:
    start = line.adjustment_for_period or line.advance_for_period or inputs.heading.period.start
    grant = next(draw.grant for draw in inputs.draws if draw.grant.id == line.grant)
    words = (
        f"Of the grant's {grant.in_words(grant.amount)}, this document leaves {grant.balance:,f}."
    )
    words += f" It pays only for {grant.scope}." * bool(grant.scope)
    if charges := [charge for charge in inputs.charges() if charge.period.start == start]:
        charge, zone = charges[0], ZoneInfo(inputs.heading.timezone)
        if (window := grant.window(charge.period)).micros and not grant.scope:
            low, high = (
                earned_by(at, charge.period, charge.after, charge.earned) for at in astuple(window)
            )
            earned = inputs.heading.currency.round(high - low)
            words += f" It pays for {describe(window, zone)}, whose charges come to {earned:,f}."
    return words


def _named(meter: Meter, values: Sequence[str | None]) -> dict[str, str | None]:
    child = meter.child_in(values)
    return ({"(customer)": child} if child else {}) | meter.named(values)


def _same(line: Line, among: Sequence[Line]) -> Line | None:
    return next((other for other in among if other.identity == line.identity), None)


class _Days:
    def __init__(self, view: View, rated_period: RatedPeriod, meters: set[str | None]) -> None:
        self._terms = terms = rated_period.terms
        self._zone = ZoneInfo(terms.timezone)
        self._spans = [day for _, span in terms.steps for day in split(span, "day", self._zone)]
        wanted = {name: meter for name, meter in terms.meters.items() if name in meters}
        self._usage: Usage = measure(
            view, [UsageQuery.over(terms, self._spans, wanted, rated_period.bounds)]
        )[0].usage

    def of(self, line: Line) -> list[DayUse]:
        usage, meter = self._usage[line.meter or ""], self._terms.meters[line.meter or ""]
        span, takes = reach_of(self._terms, line)
        days = defaultdict(list)
        for cell in usage.tallies:
            if span.holds(start := self._spans[cell[0]].start) and takes(cell[1], start):
                days[start.astimezone(self._zone).date(), cell[1]].append(cell)
        whole = self._terms.whole_period.micros
        return [
            DayUse(
                day, _named(meter, dimensions), usage.quantity(cells, whole), usage.events(cells)
            )
            for (day, dimensions), cells in sorted(
                days.items(), key=lambda pair: (pair[0][0], repr(pair[0][1]))
            )
        ]


def _events(
    database: Database, document: Document, rated_period: RatedPeriod, story: LineStory
) -> pa.Table:
    line = story.line
    if rated_period.billed is None:
        return _marked(_line_events(View(database, document.inputs.cut), rated_period, line), None)
    with database.read() as tx:
        cut, earlier = invoices.previous_rated_period(tx, document, rated_period)
    if earlier.terms != rated_period.terms and not story.after:
        return _marked(READING.empty_table(), None)  # it reverses a line of terms that have gone
    before = _line_events(View(database, cut), replace(rated_period, bounds=earlier.bounds), line)
    after = _line_events(View(database, document.inputs.cut), rated_period, line)
    added = after.filter(pc.invert(pc.is_in(after["seq"], before["seq"].combine_chunks())))
    removed = before.filter(pc.invert(pc.is_in(before["seq"], after["seq"].combine_chunks())))
    both = pa.concat_tables([_marked(removed, "removed"), _marked(added, "added")])
    return both.sort_by([("occurred_at", "ascending"), ("seq", "ascending")])


def _marked(events: pa.Table, change: str | None) -> pa.Table:
    return events.append_column("change", pa.repeat(pa.scalar(change, pa.string()), len(events)))


def _line_events(view: View, rated_period: RatedPeriod, line: Line) -> pa.Table:
    terms = rated_period.terms
    meter, (span, takes) = terms.meters[line.meter or ""], reach_of(terms, line)
    # An earlier slice's events can move a later one's tiers, so they explain its adjustments.
    spans = [terms.period if line.adjustment_for_period else span]
    events = readings(view, UsageQuery.over(terms, spans, {}, rated_period.bounds), meter)
    # A carried level goes on into later steps, whose lines it therefore explains too.
    times = events["occurred_at"].to_pylist() if not meter.carries_over else [0] * len(events)
    found = zip(events["dimensions"].to_pylist(), times, strict=True)
    taken = pa.array([takes(tuple(values), from_micros(at)) for values, at in found], pa.bool_())
    return events.filter(pc.and_(taken, pc.is_valid(events["value"])))


def _listed(events: pa.Table, line: Line, rated_period: RatedPeriod) -> list[Reading]:
    def reading(row: dict[str, Any]) -> Reading:
        meter = rated_period.terms.meters[line.meter or ""]
        times = from_micros(row["occurred_at"]), from_micros(row["ingested_at"])
        value = (
            row["value"]
            if meter.aggregator.reads_text
            else plain(trimmed(Fraction(row["value"]) / meter.aggregator.divisor))
        )
        named = _named(meter, row["dimensions"])
        return Reading(row["seq"], row["id"], *times, row["source"], value, named, row["change"])

    return list(map(reading, events.to_pylist()))
