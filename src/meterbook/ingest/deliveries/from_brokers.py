"""Takes a topic's messages into the log, each partition's offset with its events."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import Any, Protocol

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.core import codec
from meterbook.core.errors import InvalidFile
from meterbook.core.instants import from_micros, to_micros
from meterbook.core.runtime.worker import Worker
from meterbook.events import imports, partitions, sources, staging
from meterbook.events.append import append, arrived
from meterbook.events.deduplication.deduplicator import Counts, Mode
from meterbook.events.event import INCOMING, LARGEST_EVENT, Chunk, with_column
from meterbook.events.store.chain import Log
from meterbook.events.topics import LastMessage
from meterbook.ingest.deliveries import bodies
from meterbook.ingest.faults import BadRow
from meterbook.ingest.options import FileOptions, Wanted
from meterbook.ingest.scalars import too_large
from meterbook.ingest.shapes import EventFields, Record
from meterbook.ingest.validation import Validator

Headers = Sequence[tuple[str, bytes | None]]

_decode = msgspec.json.Decoder(EventFields, float_hook=Decimal).decode


class Message(Protocol):
    def offset(self) -> Any: ...
    def value(self) -> Any: ...
    def headers(self) -> Any: ...


class Decoded:
    """A message whose value has been made JSON, or has been found not to be an event."""

    __slots__ = ("_headers", "_offset", "_value")

    def __init__(self, offset: int, value: bytes | BadRow | None, headers: Headers) -> None:
        self._offset, self._value, self._headers = offset, value, headers

    def offset(self) -> int:
        return self._offset

    def value(self) -> bytes | BadRow | None:
        return self._value

    def headers(self) -> Headers:
        return self._headers


class OffsetRange(Struct):
    """What was read of one partition. Offsets may have gaps, so `stop` can be past the last."""

    partition: int
    start: int
    stop: int
    messages: list[Message] = []
    last: LastMessage | None = None  # of all that has been read of the partition


Batch = Sequence[tuple[OffsetRange, Chunk]]


class Consumed(Counts, kw_only=True):
    staged: int = 0
    lost: Sequence[str] = ()  # what is wrong with each partition that has stopped

    def count(self, more: Counts) -> None:
        for name in Counts.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(more, name))

    @property
    def needs_a_person(self) -> bool:
        return bool(self.rejected or self.conflict or self.lost)


def commit(log: Log, topic: str, batch: Batch, tally: Consumed) -> set[int]:
    """Gives the partitions on which this reader was stale. Nothing of theirs is stored."""
    stale = set()
    with log.database.write() as tx:
        now, taken = log.now(), []
        for offset_range, chunk in batch:
            name = partitions.name_of(topic, offset_range.partition)
            reach = pc.max(sources.reaches(arrived(chunk.events, to_micros(now), name, 0))).as_py()
            offsets, reach = (
                range(offset_range.start, offset_range.stop),
                reach and from_micros(reach),
            )
            number, last = offset_range.partition, offset_range.last
            if not partitions.advance(
                tx, topic, number, offsets, now, reach, last, _rejections(chunk)
            ):
                stale.add(number)
            elif chunk.events.num_rows or chunk.rejects:
                taken.append((imports.of_hour(tx, name, name, None, now), chunk))
        counts = _take(tx, taken, now)
    tally.count(counts)
    return stale


def _rejections(chunk: Chunk) -> list[bool]:
    """Whether each message was rejected, in order. Where none was, one stands for all."""
    rejected = {reject.row for reject in chunk.rejects}
    accepted = chunk.events["row"] if rejected else chunk.events["row"][:1]
    return [row in rejected for row in sorted([*rejected, *accepted.to_pylist()])]


def replay(
    log: Log, topic: str, offset_range: OffsetRange, backfill: str | None, tally: Consumed
) -> None:
    """It moves no offset and no source."""
    ((_, chunk),) = validated([offset_range], log.now())
    with log.database.write() as tx:
        name = f"{partitions.name_of(topic, offset_range.partition)}, replayed"
        record = imports.of_hour(tx, name, None, backfill, now := log.now())
        counts = _take(tx, [(record, chunk)], now)
    tally.count(counts)
    tally.staged += chunk.events.num_rows if backfill else 0


def _take(tx: Connection, taken: Sequence[tuple[imports.Import, Chunk]], now: datetime) -> Counts:
    parts, counts = [], Counts()
    for record, chunk in taken:
        counts.rejected += len(chunk.rejects)
        events = imports.receive(tx, record, chunk, now)
        if record.backfill:
            staging.stage(tx, record.backfill, events, now)
        else:
            parts.append(events)
    appended = append([tx], pa.concat_tables(parts or [INCOMING.empty_table()]), now, Mode())
    imports.save_outcomes(tx, (record for record, _ in taken), appended)
    return counts + appended.counts


def validated(
    offset_ranges: Sequence[OffsetRange], now: datetime, worker: Worker | None = None
) -> Batch:
    """All at once, since a batch may span many partitions. A row's number is its offset."""
    of_each = [
        [message for message in offset_range.messages if not _is_tombstone(message)]
        for offset_range in offset_ranges
    ]
    messages = list(chain.from_iterable(of_each))
    values, headers = (
        [message.value() for message in messages],
        [message.headers() or () for message in messages],
    )
    read = partial(_chunk_of, values, headers, now)
    whole, offsets = (
        worker.call(read) if worker else read(),
        [message.offset() for message in messages],
    )
    rows = pa.array(offsets, pa.int64()).take(whole.events["row"])
    places, events = whole.events["row"].to_pylist(), with_column(whole.events, "row", rows)
    batch = []
    starts = accumulate(map(len, of_each), initial=0)
    for offset_range, (start, stop) in zip(offset_ranges, pairwise(starts), strict=True):
        own = events[bisect_left(places, start) : bisect_left(places, stop)]
        rejects = [
            replace(reject, row=offsets[reject.row])
            for reject in whole.rejects
            if start <= reject.row < stop
        ]
        batch.append((offset_range, Chunk(own, rejects)))
    return batch


def _is_tombstone(message: Message) -> bool:
    """A CloudEvent with no data has no value either, and is an event."""
    return message.value() is None and "ce_specversion" not in dict(message.headers() or ())


def _chunk_of(values: Sequence[Any], headers: Sequence[Headers], now: datetime) -> Chunk:
    """A row's number is its place among the messages."""
    validator = Validator(FileOptions(), Wanted(), to_micros(now), live=True)
    if all(name != "ce_specversion" for name, _ in chain.from_iterable(headers)):
        with suppress(ValueError, TypeError, ArithmeticError, RecursionError):  # if all are plain
            shaped, places = list(map(_decode, values)), range(len(values))
            return validator.shaped_chunk(places, shaped, lambda n: codec.decode_exact(values[n]))
    return validator.chunk(enumerate(map(record_of, values, headers)))


def content_of(value: bytes) -> str:
    """What is kept of a rejected message."""
    return value[:LARGEST_EVENT].decode(errors="backslashreplace") or "(no value)"


def record_of(value: bytes | BadRow | None, headers: Headers) -> Record | BadRow:
    """A message is one event: a JSON object, or a CloudEvent's data with its attributes beside."""
    if isinstance(value, BadRow):
        return value
    said = {name: (value or b"").decode(errors="replace") for name, value in headers}
    attributes = {name[3:]: value for name, value in said.items() if name.startswith("ce_")}
    body = value or b""
    content = content_of(body)
    if len(body) > LARGEST_EVENT:
        return too_large(content)
    try:
        if event := bodies.binary_cloud_event(attributes, said.get("content-type"), body):
            return event
        record = bodies.json_of(bodies.text_of(body))
    except InvalidFile as error:
        return BadRow(str(error).replace("the body", "the message"), content=content)
    if isinstance(record, dict):
        return record
    return BadRow("a message must hold one event, as a JSON object", content=content)
