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


class OffsetRange(Struct):
    """What was read of one partition. Offsets may have gaps, so `stop` can be past the last."""

    partition: int
    start: int
    stop: int
    messages: list[Message] = []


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
            if not partitions.advance(tx, topic, offset_range.partition, offsets, now, reach):
                stale.add(offset_range.partition)
            elif offset_range.messages:
                taken.append((imports.of_hour(tx, name, name, None, now), chunk))
        counts = _take(tx, taken, now)
    tally.count(counts)
    return stale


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
    messages = list(chain.from_iterable(offset_range.messages for offset_range in offset_ranges))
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
    starts = accumulate((len(offset_range.messages) for offset_range in offset_ranges), initial=0)
    for offset_range, (start, stop) in zip(offset_ranges, pairwise(starts), strict=True):
        own = events[bisect_left(places, start) : bisect_left(places, stop)]
        rejects = [
            replace(reject, row=offsets[reject.row])
            for reject in whole.rejects
            if start <= reject.row < stop
        ]
        batch.append((offset_range, Chunk(own, rejects)))
    return batch


def _chunk_of(values: Sequence[Any], headers: Sequence[Headers], now: datetime) -> Chunk:
    """A row's number is its place among the messages."""
    validator = Validator(FileOptions(), Wanted(), to_micros(now), live=True)
    if all(name != "ce_specversion" for name, _ in chain.from_iterable(headers)):
        with suppress(ValueError, TypeError, ArithmeticError, RecursionError):  # if all are plain
            shaped, places = list(map(_decode, values)), range(len(values))
            return validator.shaped_chunk(places, shaped, lambda n: codec.decode_exact(values[n]))
    return validator.chunk(enumerate(map(record_of, values, headers)))


def record_of(value: bytes | None, headers: Headers) -> Record | BadRow:
    """A message is one event: a JSON object, or a CloudEvent's data with its attributes beside."""
    said = {name: (value or b"").decode(errors="replace") for name, value in headers}
    attributes = {name[3:]: value for name, value in said.items() if name.startswith("ce_")}
    body = value or b""
    content = body[:LARGEST_EVENT].decode(errors="backslashreplace") or "(no value)"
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
