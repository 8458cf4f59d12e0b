"""From an event to the lines that billed it, and those that took it back."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, select

from meterbook.audit import history
from meterbook.audit.event_status import Outcome, outcomes
from meterbook.audit.reach import reach_of
from meterbook.core import names
from meterbook.core.periods import Span
from meterbook.events.corrections import StoredEvent, current_view, with_id
from meterbook.events.store.chain import Decision, Log
from meterbook.events.store.view import View
from meterbook.invoicing.documents.inputs import RatedPeriod
from meterbook.invoicing.documents.invoices import Document
from meterbook.invoicing.snapshot import Snapshot
from meterbook.metering.queries import UsageQuery
from meterbook.metering.readings import readings
from meterbook.rating.lines import Line
from meterbook.storage.schema import decisions, documents, revisions, voided_imports


class BilledOn(Struct, frozen=True):
    number: str
    # Each line's number and words. There are none if it changed no quantity, as in a peak.
    lines: Sequence[tuple[int, str]]
    late: bool
    subscription: int
    voided_by: str | None = None  # the credit note that cancelled that document


class Trace(Struct, frozen=True):
    event: StoredEvent
    billed: Sequence[BilledOn]  # the first document of each subscription to count it
    taken_back: Sequence[BilledOn]  # and the first after that not to, once it no longer stands
    outcomes: Sequence[Outcome]  # the first is its status, if it stands
    ended_by: Decision | None  # the void or the correction, if it does not


def trace(log: Log, event_id: str) -> list[Trace]:
    return [trace_of(log, event) for event in with_id(current_view(log), checked_id(event_id))]


def checked_id(event_id: str) -> str:
    return names.required(event_id, "event id", 2 * names.LONGEST_ID)


def trace_of(log: Log, event: StoredEvent) -> Trace:
    snapshot = Snapshot.with_payers(log, [event.customer])
    with log.database.read() as tx:
        query = select(documents).where(documents.c.customer.in_(snapshot.customers or ()))
        theirs = [
            Document.of(row).with_cards(tx) for row in tx.execute(query.order_by("cut", "id")).all()
        ]
        ended_by = None if event.standing else _ending(tx, event)
    cancelled = {document.inputs.cancels for document in theirs}
    voids = {its.inputs.voids: its.invoice.number for its in reversed(theirs) if its.inputs.voids}
    holding = (
        (document, rated_period)
        for whole in theirs
        if not whole.inputs.cancels and whole.invoice.number not in cancelled
        for document in whole.sections
        for rated_period in document.inputs.rated_periods
        if rated_period.terms.bills(event.customer, event.occurred_at)
        and document.inputs.cut >= event.seq
    )
    billed, taken_back, counted = dict[int, BilledOn](), dict[int, BilledOn](), dict[int, Any]()
    for document, rated_period in holding:
        subscription = document.subscription_id
        if subscription in (billed if event.standing else taken_back):
            continue
        view = View(log.database, document.inputs.cut)
        lines = {line.identity for line in _counting(view, rated_period, event)}
        if lines and subscription not in billed:
            counted[subscription] = lines
            first = _on(document, rated_period, lines)
            billed[subscription] = replace(first, voided_by=voids.get(first.number))
        elif not lines and subscription in billed:
            taken_back[subscription] = _on(document, rated_period, counted[subscription])
    found = outcomes(snapshot, event, billed if event.standing else taken_back)
    return Trace(event, [*billed.values()], [*taken_back.values()], found, ended_by)


def _on(document: Document, rated_period: RatedPeriod, identities: Collection[object]) -> BilledOn:
    late = rated_period.billed is not None
    lines = [
        (place, line.description)
        for place, line in enumerate(document.invoice.lines, 1)
        if line.adjustment_for_period == (rated_period.terms.period.start if late else None)
        and line.subscription in (None, document.subscription_id)
        and line.identity in identities
    ]
    return BilledOn(str(document.invoice.number), lines, late, document.subscription_id)


def _ending(tx: Connection, event: StoredEvent) -> Decision | None:
    """The void of its import; or else the first void or correction of the event to follow it."""
    seq = tx.scalar(select(voided_imports.c.seq).filter_by(import_id=event.import_id))
    if seq is None:
        in_force = revisions.c.import_id.is_(None) | revisions.c.import_id.not_in(
            select(voided_imports.c.import_id)
        )
        later = select(revisions).filter_by(origin=event.corrects or event.seq)
        revision = tx.execute(
            later.where(revisions.c.seq > event.seq, in_force).order_by("seq")
        ).first()
        if revision and revision.import_id:
            return history.of_correction(tx, revision.import_id)
        seq = revision.seq if revision else None
    return history.one(tx, decisions.c.seq == seq)


def _counting(view: View, rated_period: RatedPeriod, event: StoredEvent) -> Iterator[Line]:
    """The period's lines whose quantity the event is part of."""
    terms, instant = rated_period.terms, Span.at(event.occurred_at)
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
