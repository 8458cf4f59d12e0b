"""Takes what senders deliver into the log: many deliveries in one transaction."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from itertools import accumulate, groupby
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.access import keys
from meterbook.access.keys import Key
from meterbook.catalog import catalog_store
from meterbook.core.errors import Refused, Unauthorized
from meterbook.core.instants import from_micros, to_micros
from meterbook.events import imports, sources, staging
from meterbook.events.append import Appended, append
from meterbook.events.deduplication.attribution import VENDOR
from meterbook.events.deduplication.deduplicator import Mode
from meterbook.events.deduplication.keys import across_types
from meterbook.events.event import Chunk, with_column
from meterbook.events.imports import Import
from meterbook.events.store.chain import Log
from meterbook.events.stream_progress import Offsets
from meterbook.ingest.deliveries.passing_on import Relay, relayed
from meterbook.ingest.deliveries.stripe_payloads import with_customer
from meterbook.ingest.faults import BadRow
from meterbook.ingest.files.reading import of_records
from meterbook.ingest.options import FileOptions, Wanted
from meterbook.ingest.shapes import Record
from meterbook.ingest.validation import Validator

# It does not say how they differ: a key that sends may read nothing.
_CONFLICT = "an event with this id was stored with another time or other data; the first stands"


class Caller(Struct, frozen=True):
    key: Key
    backfill: str | None = None
    vendor: str | None = None  # whose ids name the customers


class Delivery(Struct, frozen=True):
    sender: Caller
    records: Sequence[Record | BadRow]
    producer: str | None = None
    first_number: int = 1  # in the producer's own count
    stamped: Collection[int] = ()  # the places of records that came with no time


class EventProblem(Struct, frozen=True):
    index: int
    outcome: Literal["conflict", "rejected"]
    reason: str


class Receipt(Struct):
    accepted: int = 0
    duplicate: int = 0
    conflict: int = 0
    corrected: int = 0
    rejected: int = 0
    staged: int = 0
    problems: list[EventProblem] = []


class Committed(Struct, frozen=True):
    answers: list[Receipt | Refused]  # one for each delivery
    stored: pa.Table


def commit(log: Log, deliveries: Sequence[Delivery], relay: Relay | None = None) -> Committed:
    """All is durable when this returns. One delivery's faults never touch another's events."""
    deliveries = _with_stripes_customers(log, deliveries)
    order = sorted(range(len(deliveries)), key=lambda at: _lane(deliveries[at]))
    batch = _Batch([deliveries[at] for at in order], log.now())
    offsets = batch.pass_on(log, relay, types) if relay and (types := relay.types()) else {}
    with log.database.write() as tx:
        if offsets:
            sources.wait_for_stream(tx, offsets, log.now())
        appended = batch.write(log, tx)
    answers = dict(zip(order, batch.answers, strict=True))
    return Committed([answers[at] for at in range(len(deliveries))], appended.stored)


def _with_stripes_customers(log: Log, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
    if all(delivery.sender.vendor != "stripe" for delivery in deliveries):
        return deliveries
    with log.database.read() as tx:
        named = catalog_store.current_catalog(tx).stripe_customer_keys
    return [
        replace(delivery, records=[with_customer(record, named) for record in delivery.records])
        if delivery.sender.vendor == "stripe"
        else delivery
        for delivery in deliveries
    ]


def _lane(delivery: Delivery) -> tuple[int, str, str, bool]:
    """Deliveries in one lane are handled as one."""
    sender = delivery.sender
    return sender.key.id, sender.backfill or "", sender.vendor or "", bool(delivery.producer)


class _Batch:
    """Deliveries, lane by lane. A row is a record's number among them all, from 1."""

    def __init__(self, deliveries: Sequence[Delivery], now: datetime) -> None:
        self._deliveries = deliveries
        self._before = [0, *accumulate(len(delivery.records) for delivery in deliveries)]
        self._receipts = [Receipt() for _ in deliveries]
        self.answers: list[Receipt | Refused] = list(self._receipts)
        records = [record for delivery in deliveries for record in delivery.records]
        validator = Validator(FileOptions(), Wanted(), to_micros(now), live=True)
        checked = of_records(records, validator)
        stamped = [
            before + at + 1
            for before, delivery in zip(self._before, deliveries, strict=False)
            for at in delivery.stamped
        ]
        marks = pc.is_in(checked.events["row"], pa.array(stamped, pa.int64()))
        self._events, self._rejects = with_column(checked.events, "stamped", marks), checked.rejects
        self._rows: list[int] = self._events["row"].to_pylist()
        self._passed_on: pa.ChunkedArray | None = None  # for each of the events

    def _lanes(self) -> Iterator[tuple[Caller, list[int]]]:
        for _, lane in groupby(range(len(self.answers)), lambda at: _lane(self._deliveries[at])):
            places = list(lane)
            yield self._deliveries[places[0]].sender, places

    def _span(self, places: Sequence[int]) -> slice:
        """Of a lane, among the events."""
        ends = self._before[places[0]], self._before[places[-1] + 1]
        return slice(*(bisect_right(self._rows, row) for row in ends))

    def pass_on(self, log: Log, relay: Relay, types: Collection[str]) -> Offsets:
        """The events of streamed types. The stream, and no receipt, says which are repeats."""
        is_streamed = pc.is_in(self._events["type"], pa.array([*types], pa.string()))
        # Orb's ids hold among all types, so the job must see every event that has one.
        by_orb = any(delivery.sender.vendor == "orb" for delivery in self._deliveries)
        if not (by_orb or pc.any(is_streamed).as_py()):
            return {}
        with log.database.read() as tx:
            revoked = keys.revoked(tx)
        parts, marks = [], []
        for sender, places in self._lanes():
            key, span = sender.key, self._span(places)
            goes = pc.or_(is_streamed[span], sender.vendor == "orb")
            marks.append(pc.and_(goes, not (sender.backfill or key.id in revoked)))
            events = self._events[span].filter(marks[-1])
            parts.append(relayed(events, sender=key.name, source=key.source, vendor=sender.vendor))
        self._passed_on = pa.chunked_array(
            [chunk for its in marks for chunk in its.chunks], pa.bool_()
        )
        return relay.send(pa.concat_tables(parts))

    def write(self, log: Log, tx: Connection) -> Appended:
        now, revoked = log.now(), keys.revoked(tx)
        records: dict[tuple[int, str | None], Import] = {}
        parts, rows = [], list[int]()
        moves: dict[str, list[int]] = defaultdict(list)
        for sender, places in self._lanes():
            if refusal := _refusal(tx, sender, revoked):
                self.answers[places[0] : places[-1] + 1] = [refusal] * len(places)
                continue
            key = sender.key
            if (which := (key.id, sender.backfill)) not in records:
                records[which] = imports.of_hour(tx, key.name, key.source, sender.backfill, now)
            events, own_rows = self._take(tx, places, records[which], now)
            vendor = pa.repeat(pa.scalar(sender.vendor, pa.string()), events.num_rows)
            events = events.append_column(VENDOR, vendor)
            events = across_types(events) if sender.vendor == "orb" else events
            if sender.backfill:
                staging.stage(tx, sender.backfill, events, now)
                continue
            parts.append(events)
            rows += own_rows
            if key.source:
                moves[key.source] += self._heard(tx, key.source, places, now)
        appended = append([tx], pa.concat_tables(parts or [self._events[:0]]), now, Mode())
        for source, reaches in moves.items():
            sources.record_delivery(tx, source, now, from_micros(max(reaches)) if reaches else None)
        imports.save_outcomes(tx, records.values(), appended)
        self._count(appended, rows)
        return appended

    def _take(
        self, tx: Connection, places: Sequence[int], record: Import, now: datetime
    ) -> tuple[pa.Table, list[int]]:
        """Add a lane to its import. Gives its events, and their rows in the batch."""
        before, last = self._before[places[0]], self._before[places[-1] + 1]
        span, shift = self._span(places), record.received - before
        events, rows = self._events[span], self._rows[span]
        if self._passed_on is not None:
            events = events.filter(pc.invert(self._passed_on[span]))
            rows = events["row"].to_pylist()
        chunk = Chunk(
            with_column(events, "row", pc.add(events["row"], shift)),
            [
                replace(reject, row=reject.row + shift)
                for reject in self._rejects
                if before < reject.row <= last
            ],
        )
        return imports.receive(tx, record, chunk, now), rows

    def _heard(
        self, tx: Connection, source: str, places: Sequence[int], now: datetime
    ) -> list[int]:
        """How far a lane's events move their source. A producer's move nothing: it may lag."""
        lane = [self._deliveries[at] for at in places]
        for delivery in lane:
            if delivery.producer:
                count = len(delivery.records)
                sources.record_producer(
                    tx, source, delivery.producer, now, delivery.first_number, count
                )
        if lane[0].producer:
            return []
        events = self._events[self._span(places)].select(["occurred_at"])
        arrival = pa.repeat(to_micros(now), len(events))
        reach = pc.max(sources.reaches(events.append_column("ingested_at", arrival))).as_py()
        return [reach] if reach else []

    def _count(self, appended: Appended, rows: Sequence[int]) -> None:
        def place_of(row: int) -> tuple[Receipt, int]:
            at = bisect_right(self._before, row - 1) - 1
            return self._receipts[at], row - 1 - self._before[at]

        for reject in self._rejects:
            receipt, index = place_of(reject.row)
            receipt.rejected += 1
            receipt.problems.append(EventProblem(index, "rejected", reject.reason))
        for at, reason in appended.rejected:
            receipt, index = place_of(rows[at])
            receipt.rejected += 1
            receipt.problems.append(EventProblem(index, "rejected", reason))
        for at in appended.conflicts:
            receipt, index = place_of(rows[at])
            receipt.conflict += 1
            receipt.problems.append(EventProblem(index, "conflict", _CONFLICT))
        for at in appended.duplicates:
            place_of(rows[at])[0].duplicate += 1
        for delivery, receipt in zip(self._deliveries, self._receipts, strict=True):
            new = len(delivery.records) - receipt.rejected - receipt.conflict - receipt.duplicate
            receipt.staged, receipt.accepted = (new, 0) if delivery.sender.backfill else (0, new)
            receipt.problems.sort(key=lambda problem: problem.index)


def _refusal(tx: Connection, sender: Caller, revoked: Collection[int]) -> Refused | None:
    if sender.key.id in revoked:
        return Unauthorized("this key has been revoked")
    try:
        if sender.backfill:
            staging.check_open(tx, sender.backfill)
    except Refused as refusal:
        return refusal
    return None
