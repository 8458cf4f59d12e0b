"""From an event to the lines that billed it."""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from sqlalchemy import select

from meterbook.accounts import account_store
from meterbook.audit.reach import reach_of
from meterbook.core import names
from meterbook.core.instants import MICROSECOND
from meterbook.core.periods import Span
from meterbook.events.corrections import StoredEvent, current_view, with_id
from meterbook.events.store.chain import Log
from meterbook.events.store.view import View
from meterbook.invoicing.documents.inputs import RatedPeriod
from meterbook.invoicing.documents.invoices import Document
from meterbook.metering.queries import UsageQuery
from meterbook.metering.readings import readings
from meterbook.rating.lines import Line
from meterbook.storage.schema import documents

_MOST_WITH_ONE_ID = 20


class BilledOn(Struct, frozen=True):
    number: str
    # Each line's number and words. There are none if it changed no quantity, as in a peak.
    lines: Sequence[tuple[int, str]]
    late: bool


class Trace(Struct, frozen=True):
    event: StoredEvent
    billed: Sequence[BilledOn]  # the first document of each subscription to count it
    closed: bool  # whether a period that holds it has been invoiced


def trace(log: Log, event_id: str) -> list[Trace]:
    view, wanted = current_view(log), names.required(event_id, "event id", 2 * names.LONGEST_ID)
    return [_trace(view, event) for event in with_id(view, wanted, _MOST_WITH_ONE_ID)]


def _trace(view: View, event: StoredEvent) -> Trace:
    with view.database.read() as tx:
        parents = account_store.parents_by_child(tx, [event.customer]).get(event.customer, [])
        query = select(documents).where(documents.c.customer.in_([event.customer, *parents]))
        theirs = [
            Document.of(row).with_cards(tx) for row in tx.execute(query.order_by("cut", "id")).all()
        ]
    cancelled = {document.inputs.cancels for document in theirs}
    holding = [
        (document, rated_period)
        for whole in theirs
        if not whole.inputs.cancels and whole.invoice.number not in cancelled
        for document in whole.sections
        for rated_period in document.inputs.rated_periods
        if rated_period.terms.bills(event.customer, event.occurred_at)
    ]
    billed: dict[int, BilledOn] = {}
    for document, rated_period in holding:
        if document.subscription_id not in billed and document.inputs.cut >= event.seq:
            counting = list(
                _counting(View(view.database, document.inputs.cut), rated_period, event)
            )
            late = rated_period.billed is not None
            period = rated_period.terms.period.start if late else None
            lines = [
                (place, line.description)
                for place, line in enumerate(document.invoice.lines, 1)
                if line.adjustment_for_period == period
                and line.subscription in (None, document.subscription_id)
                and line.identity in {line.identity for line in counting}
            ]
            if counting:
                billed[document.subscription_id] = BilledOn(
                    str(document.invoice.number), lines, late
                )
    return Trace(event, list(billed.values()), bool(holding))


def _counting(view: View, rated_period: RatedPeriod, event: StoredEvent) -> Iterator[Line]:
    """The period's lines whose quantity the event is part of."""
    terms, instant = rated_period.terms, Span(event.occurred_at, event.occurred_at + MICROSECOND)
    for name, meter in terms.meters.items():
        if meter.event != event.type:
            continue
        found = readings(
            view, UsageQuery(event.customer, [instant], {}, rated_period.bounds), meter
        )
        for row in found.to_pylist():
            if row["seq"] == event.seq and row["value"] is not None:
                for line in (line for line in rated_period.rated if line.meter == name):
                    span, takes = reach_of(terms, line)
                    if span.holds(event.occurred_at) and takes(
                        tuple(row["dimensions"]), event.occurred_at
                    ):
                        yield line
