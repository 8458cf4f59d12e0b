"""A bundle from which a customer can recompute one document, with no access to the books."""

import csv
import io
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from hashlib import file_digest
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, cast
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

import pyarrow as pa
from msgspec import Struct

from meterbook.audit.card_excerpts import with_excerpts
from meterbook.audit.child_evidence import check_share, inputs_for
from meterbook.audit.redaction import Redactor
from meterbook.audit.replay import Verification, periods_of, replayed
from meterbook.core import codec, reports
from meterbook.core.errors import Damaged, InvalidFile
from meterbook.core.instants import from_micros, in_zone, rfc3339, to_micros
from meterbook.core.periods import Span
from meterbook.core.runtime.duckdb_sessions import table_of
from meterbook.core.runtime.new_files import new_file
from meterbook.events import deletions
from meterbook.events.event import LARGEST_EVENT, STORED
from meterbook.events.store.integrity import Mismatch
from meterbook.events.store.scope import ALWAYS, Scope
from meterbook.events.store.view import View
from meterbook.ingest.files.input_files import FilePath
from meterbook.invoicing.documents import invoices
from meterbook.invoicing.documents.child_share import share_of
from meterbook.invoicing.documents.inputs import InvoiceInputs
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.stand_ins import StandInFor, by_payer, erased_values_in
from meterbook.metering import tables
from meterbook.metering.children import child_queries
from meterbook.metering.queries import UsageQuery
from meterbook.metering.readings import billable_events
from meterbook.storage.database import Database

_INVOICE, _TERMS, _EVENTS, _SUMS = "invoice.json", "terms.json", "events.csv", "SHA256SUMS"
_STAND_INS = "stand_ins.json"  # after an erasure: for the document's values, those of its events
_HEADER = [
    "seq",
    "id",
    "request_id",
    "type",
    "occurred_at",
    "ingested_at",
    "corrects",
    "backfill",
    "data",
]
_METERED = pa.schema(map(STORED.field, [*tables.COLUMNS, "data"]))
_LARGEST_JSON = 256 << 20
_MOST_NAMED = 10


class Bundle(Struct, frozen=True):
    number: str
    file: str
    events: int


def write_bundle(database: Database, number: str, path: Path, child: str | None = None) -> Bundle:
    """A child's bundle has only their share of the document, and their own events."""
    with database.read() as tx:
        document = invoices.find(tx, number)
        deletions.refuse_sealed(tx, periods_of(document.inputs))
        stand_in_for = by_payer(tx).get(document.invoice.customer)
    view, invoice, inputs = View(database, document.inputs.cut), document.invoice, document.inputs
    if child not in (None, invoice.customer):
        invoice, inputs = share_of(invoice, str(child)), inputs_for(inputs, str(child))
    events, redactor = 0, Redactor(inputs.with_each(partial(with_excerpts, view)))
    queries = _queries(inputs)
    header = [*_HEADER, *["customer"] * any(query.children for query in queries)]
    if invoice.paid_by:
        queries = [own.query for query in queries for own in child_queries(query)]
    with new_file(path) as unfinished, ZipFile(unfinished, "w", ZIP_DEFLATED) as bundle:
        bundle.writestr(_INVOICE, codec.encode(invoice))
        with io.TextIOWrapper(
            bundle.open(_EVENTS, "w", force_zip64=True), "utf-8", newline=""
        ) as file:
            (writer := csv.writer(file)).writerow([*header, "checksum"])
            for row in _rows(view, queries, header, redactor):
                writer.writerow([*row, _row_checksum(row)])
                events += 1
        bundle.writestr(_TERMS, codec.encode(redactor.terms()))
        if stand_in_for and not invoice.paid_by:
            bundle.writestr(
                _STAND_INS, codec.encode(erased_values_in((invoice, inputs), stand_in_for))
            )
        sums = [f"{_digest(bundle, name)}  {name}\n" for name in _summed(bundle)]
        bundle.writestr(_SUMS, "".join(sums))
    return Bundle(number, str(path), events)


def _summed(bundle: ZipFile) -> list[str]:
    return [_INVOICE, _TERMS, _EVENTS, *{_STAND_INS}.intersection(bundle.namelist())]


def _queries(inputs: InvoiceInputs) -> list[UsageQuery]:
    rated = (own for section in inputs.sections for own in section.rated_periods)
    seats = filter(None, (section.seats_ahead for section in inputs.sections))
    return [*(UsageQuery.of(own.terms, own.bounds) for own in rated), *map(UsageQuery.of, seats)]


def _rows(
    view: View, queries: Sequence[UsageQuery], header: Sequence[str], redactor: Redactor
) -> Iterator[list[str]]:
    # A carried level can be in several periods, and an event in several subscriptions' periods.
    spans = sorted(Span(query.slices[0].start, query.slices[-1].end) for query in queries)
    may_repeat = any(first.overlaps(second) for first, second in pairwise(spans))
    may_repeat |= any(meter.carries_over for query in queries for meter in query.meters.values())
    written = set[int]()
    for query in queries:
        for part in billable_events(view, query):
            metered = redactor.metered(part)
            for event in part.sort_by("seq").select(header).to_pylist():
                if event["seq"] in written:
                    continue
                if may_repeat:
                    written.add(event["seq"])
                for name in ("occurred_at", "ingested_at"):
                    event[name] = rfc3339(from_micros(event[name]))
                event["data"] = redactor.data(event["type"], event["data"], metered[event["seq"]])
                yield list(map(reports.cell, event.values()))


def _row_checksum(row: Sequence[str]) -> str:
    return codec.checksum(row)[:16]


def _digest(bundle: ZipFile, name: str) -> str:
    with bundle.open(name) as file:
        return file_digest(cast(io.BufferedIOBase, file), "sha256").hexdigest()


def verify_bundle(path: FilePath) -> Verification:
    try:
        with ZipFile(path) as bundle:
            return _verified(bundle)
    except (BadZipFile, zlib.error, EOFError, KeyError, UnicodeError, csv.Error, Damaged) as error:
        return Verification(0, 0, [Mismatch(str(path), f"it is not a whole bundle: {error}")])
    except OSError as error:
        raise InvalidFile(f"{path}: {error.strerror}") from error


def _verified(bundle: ZipFile) -> Verification:
    def text(name: str) -> str:
        with bundle.open(name) as file:
            return file.read(_LARGEST_JSON).decode()

    sums = text(_SUMS).splitlines()
    found = [
        Mismatch(name, f"it does not match {_SUMS}")
        for name in _summed(bundle)
        if f"{_digest(bundle, name)}  {name}" not in sums
    ]
    invoice, inputs = (
        codec.decode(text(_INVOICE), Invoice),
        codec.decode(text(_TERMS), InvoiceInputs),
    )
    if any(mismatch.where == _TERMS for mismatch in found):
        return Verification(0, 0, found)  # terms that have been edited may make no sense
    with io.TextIOWrapper(bundle.open(_EVENTS), "utf-8-sig", newline="") as file:
        events = _Events(list(_read(file, invoice.customer, found)))
    stand_ins: dict[str, StandInFor] = {}
    if _STAND_INS in bundle.namelist():
        listed = codec.decode(text(_STAND_INS), dict[str, dict[str, str]])
        stand_ins[invoice.customer] = lambda field, value: listed.get(field, {}).get(value)
    is_a_share = invoice.customer != inputs.heading.customer
    found += (
        check_share(events, invoice, inputs)
        if is_a_share
        else replayed(events, [(invoice, inputs)], stand_ins)
    )
    return Verification(1, sum(map(len, events.parts)), found)


def _read(file: IO[str], customer: str, found: list[Mismatch]) -> Iterator[pa.Table]:
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_EVENT))
    rows, bad, reader = [], 0, csv.reader(file)
    header = [*_HEADER, *["customer"] * ("customer" in next(reader, ()))]
    for number, cells in enumerate(reader, 2):
        event = dict(zip(header, map(reports.from_cell, cells), strict=False))
        try:
            sound = cells[-1] == _row_checksum(cells[:-1])
            codec.decode(event["data"], dict)
            seqs = int(event["seq"]), int(event["corrects"]) if event["corrects"] else None
            if any(abs(seq or 0) > ALWAYS[1] for seq in seqs):
                raise ValueError(seqs)
            at, whose = to_micros(in_zone(event["occurred_at"])), event.get("customer", customer)
            rows.append(
                (*seqs, event["backfill"] == "true", whose, event["type"], at, event["data"])
            )
        except (LookupError, ValueError, Damaged):
            sound = False
        if not sound and (bad := bad + 1) <= _MOST_NAMED:
            found.append(
                Mismatch(
                    f"{_EVENTS}, row {number} (event {event.get('id')})", "it has been changed"
                )
            )
        if len(rows) == 100_000:
            yield _table(rows)
            rows = []
    if rows:
        yield _table(rows)


def _table(rows: Sequence[tuple[Any, ...]]) -> pa.Table:
    return table_of(rows, *_METERED.names).cast(_METERED)


class _Events(Struct, frozen=True):
    """A bundle's events, where metering would read the log."""

    parts: Sequence[pa.Table]

    def standing(self, scope: Scope, columns: Sequence[str]) -> Iterator[pa.Table]:
        return iter(self.parts)
