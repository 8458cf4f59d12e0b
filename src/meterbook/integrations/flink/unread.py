"""Validates the messages that the job could not read, as the plain consumer would."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime

import msgspec
import pyarrow as pa
from msgspec import Struct

from meterbook.events.event import Chunk
from meterbook.ingest.deliveries import from_brokers
from meterbook.ingest.deliveries.from_brokers import Decoded, Message, OffsetRange

# Makes JSON of messages that name a schema in a registry.
Decode = Callable[[Sequence[Message]], list[Message]]

_headers = msgspec.json.Decoder(list[tuple[str, bytes | None]]).decode


class Validated(Struct, frozen=True):
    topic: str
    partition: int
    chunk: Chunk


def validated(unread: pa.Table, decode: Decode, now: datetime) -> list[Validated]:
    messages = defaultdict[tuple[str, int], list[Message]](list)
    columns = ["topic", "partition", "offset", "value", "headers"]
    for row in unread.select(columns).sort_by("offset").to_pylist():
        message = Decoded(row["offset"], row["value"], _headers(row["headers"]))
        messages[row["topic"], row["partition"]].append(message)
    ranges = [OffsetRange(number, 0, 0, decode(its)) for (_, number), its in messages.items()]
    chunks = from_brokers.validated(ranges, now) if ranges else ()
    return [Validated(*place, chunk) for place, (_, chunk) in zip(messages, chunks, strict=True)]


def rejections(chunk: Chunk | None, read: pa.ChunkedArray) -> Iterator[bool]:
    """Of a partition, in order. One False stands for a run of events; `read` has the job's."""
    rejected = sorted(reject.row for reject in chunk.rejects) if chunk else []
    events = pa.chunked_array(
        [*read.chunks, *(chunk.events["row"].chunks if chunk else ())], pa.int64()
    )
    ordered = events.sort().to_pylist() if rejected else events[:1].to_pylist()
    before = 0
    for offset in rejected:
        if (at := bisect_left(ordered, offset)) > before:
            yield False
        before = at
        yield True
    if before < len(ordered):
        yield False
