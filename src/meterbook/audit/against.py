"""Compares the events of a document's period with the customer's own log."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

from meterbook.accounts.external_ids import Directory
from meterbook.accounts.terms import Terms
from meterbook.audit.replay import periods_of
from meterbook.core import codec
from meterbook.core.formula import field_value
from meterbook.core.instants import from_micros, rfc3339, to_micros
from meterbook.events import deletions
from meterbook.events.corrections import current_view, with_standing
from meterbook.events.event import canonical_form, request_identity
from meterbook.events.store.chain import Log
from meterbook.events.store.scope import Scope
from meterbook.events.store.view import View
from meterbook.ingest.files.input_files import FilePath
from meterbook.ingest.files.reading import Reader
from meterbook.ingest.files.spool import ImportSpool
from meterbook.ingest.importing import RowProblem
from meterbook.ingest.options import FileOptions, Wanted, no_progress
from meterbook.invoicing.documents import invoices
from meterbook.invoicing.documents.invoices import Document
from meterbook.metering.queries import UsageQuery
from meterbook.metering.readings import billable_events, readings
from meterbook.storage.database import Database

_Event = dict[str, Any]
_IDENTITY = ["type", "id", "request_id", "occurred_at"]
_COLUMNS = [*_IDENTITY, "data"]


_Key = tuple[str, str, str]  # a customer, a type, and an id or a request id


class Disagreement(Struct, frozen=True):
    kind: Literal["missing_here", "missing_there", "different"]
    type: str
    id: str
    occurred_at: datetime
    row: int | None  # in their file
    detail: str


class Comparison(Struct, frozen=True):
    number: str
    same: int
    disagreements: Sequence[Disagreement]
    # Their rows that are for another customer, period or type, or that repeat an earlier row.
    ignored: int
    rejected: int
    problems: Sequence[RowProblem]


def compare(log: Log, number: str, path: FilePath, options: FileOptions) -> Comparison:
    with log.database.read() as tx:
        document = invoices.find(tx, number)
        deletions.refuse_sealed(tx, periods_of(document.inputs))
    own_terms = [section.own_rated_period().terms for section in document.sections]
    rated = (own for section in document.inputs.sections for own in section.rated_periods)
    meters = [meter for own in rated for meter in own.terms.meters.values()]
    types, wanted = {meter.event for meter in meters}, Wanted.by(meters)
    billed = (event for section in document.sections for event in _billed(log.database, section))
    ours = _Index(list({event["seq"]: event for event in billed}.values()))
    found, strays, same, seen = [], [], 0, set[_Key]()
    with closing(ImportSpool()) as spool:
        import_file = Reader(
            spool, options, lambda: wanted, to_micros(log.now()), no_progress
        ).file(path)
        theirs = [
            event
            for chunk in import_file.chunks()
            for event in chunk.events.select(
                [*_COLUMNS, "customer", "row", "by_content"]
            ).to_pylist()
            if event["type"] in types
        ]
    with log.database.read() as tx:
        directory = Directory(tx, names := {event["customer"] for event in theirs})
    billed_here = {name for terms in own_terms for name in terms.customers}
    owners = {
        name: name
        if name in billed_here
        else min(billed_here & {*directory.owners(name, None)}, default=None)
        for name in names
    }
    theirs = [event | {"customer": own} for event in theirs if (own := owners[event["customer"]])]
    # Rows that match exactly go first, so that a row with no id cannot take another's partner.
    for event in sorted(theirs, key=lambda delivered: not ours.has_twin(delivered, wanted.fields)):
        if not seen.isdisjoint(_keys(event)):
            continue
        seen.update(_keys(event))
        if partner := ours.take(event, wanted.fields):
            if detail := _difference(partner, event, wanted.fields):
                found.append(_disagreement("different", event, detail))
            same += not detail
        elif any(_is_in(terms, event) for terms in own_terms):
            strays.append(event)
    found += _missing_here(log, own_terms, document.inputs.cut, strays)
    compared = same + len(found)
    found += (
        _disagreement("missing_there", event, "billed, but not in the file")
        for event in ours.left()
    )
    problems = [
        RowProblem(import_file.name, reject.row, reject.reason)
        for reject in import_file.first_rejects
    ]
    found.sort(key=lambda disagreement: (disagreement.occurred_at, disagreement.id))
    return Comparison(
        number, same, found, import_file.events - compared, import_file.rejects, problems
    )


def _billed(database: Database, document: Document) -> Iterator[_Event]:
    """All of its own period, the levels that carry in, and what it adds to other periods."""
    view = View(database, document.inputs.cut)
    for place, rated_period in enumerate(document.inputs.rated_periods):
        query, since = UsageQuery.of(rated_period.terms, rated_period.bounds), 0
        if place:
            with database.read() as tx:
                since, _ = invoices.previous_rated_period(tx, document, rated_period)
        levels = (
            readings(view, query, meter) for meter in query.meters.values() if meter.carries_over
        )
        carried = {seq for level in levels for seq in level["seq"].to_pylist()}
        for part in billable_events(view, query):
            for event in part.select([*_COLUMNS, "customer", "seq"]).to_pylist():
                if event["seq"] > since and (
                    event["occurred_at"] >= query.edges[0] or event["seq"] in carried
                ):
                    yield event


def _keys(event: _Event) -> list[_Key]:
    request = event["request_id"] and request_identity(event["request_id"], event["occurred_at"])
    return [(event["customer"], event["type"], key) for key in (event["id"], request) if key]


def _is_in(terms: Terms, event: _Event) -> bool:
    """With several subscriptions, the period that counts is that of one which meters it."""
    is_metered = any(meter.event == event["type"] for meter in terms.meters.values())
    return is_metered and terms.bills(event["customer"], from_micros(event["occurred_at"]))


def _moment(event: _Event) -> tuple[str, str, int]:
    return event["customer"], event["type"], event["occurred_at"]


class _Index:
    def __init__(self, events: Sequence[_Event]) -> None:
        self._events = dict(enumerate(events))
        self._by_key = {key: place for place, event in self._events.items() for key in _keys(event)}
        self._by_moment = defaultdict(list)
        for place, event in self._events.items():
            self._by_moment[_moment(event)].append(place)

    def _partners(self, event: _Event, fields: frozenset[str]) -> list[int]:
        places = [self._by_key[key] for key in _keys(event) if key in self._by_key]
        if event["by_content"]:
            places += self._by_moment.get(_moment(event), ())
        free = [place for place in places if place in self._events]
        return sorted(free, key=lambda place: bool(_difference(self._events[place], event, fields)))

    def has_twin(self, event: _Event, fields: frozenset[str]) -> bool:
        best = self._partners(event, fields)[:1] if event["by_content"] else []
        return any(not _difference(self._events[place], event, fields) for place in best)

    def take(self, event: _Event, fields: frozenset[str]) -> _Event | None:
        return next(map(self._events.pop, self._partners(event, fields)), None)

    def left(self) -> Sequence[_Event]:
        return list(self._events.values())


def _difference(ours: _Event, theirs: _Event, fields: frozenset[str]) -> str:
    """How they differ in time, and in the metered fields that the customer's log has."""
    found = []
    if ours["occurred_at"] != theirs["occurred_at"]:
        here, there = (rfc3339(from_micros(event["occurred_at"])) for event in (ours, theirs))
        found.append(f"occurred_at: {here} here, {there} there")
    if ours["data"] != theirs["data"]:
        mine, other = (
            codec.decode_exact(canonical_form(event["data"])) for event in (ours, theirs)
        )
        for name in sorted(fields):
            here, there = field_value(mine, name), field_value(other, name)
            if there is not None and here != there:
                found.append(f"{name}: {here} here, {there} there")
    return "; ".join(found)


def _missing_here(
    log: Log, periods: Sequence[Terms], cut: int, strays: Sequence[_Event]
) -> Iterator[Disagreement]:
    whole = to_micros(min(its.period.start for its in periods)), to_micros(periods[0].period.end)
    times = {event["customer"]: whole for event in strays}
    view, scope = current_view(log), Scope(times)
    known: dict[_Key, tuple[bool, bool]] = {}
    for part in view.versions(scope, [*_IDENTITY, "corrects", "import_id"]) if strays else ():
        for row in (
            with_standing(view, part)
            .select([*_IDENTITY, "customer", "standing", "seq"])
            .to_pylist()
        ):
            for key in _keys(row):
                known[key] = max(
                    known.get(key, (False, False)), (row["standing"], row["seq"] <= cut)
                )
    for event in strays:
        match next((known[key] for key in _keys(event) if key in known), None):
            case None:
                why = "not in the log"
            case (False, _):
                why = "voided"
            case (_, False):
                why = "received, but not in time for this document"
            case _:
                why = "received, but not billable: filtered out, too old or waived"
        yield _disagreement("missing_here", event, why)


def _disagreement(kind: Any, event: _Event, detail: str) -> Disagreement:
    at = from_micros(event["occurred_at"])
    return Disagreement(kind, event["type"], event["id"], at, event.get("row"), detail)
