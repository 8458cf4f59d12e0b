"""Reads a topic again from an offset or a time, outside the group."""

import time
from collections.abc import Collection, Iterator
from contextlib import closing

import confluent_kafka as kafka

from meterbook.core import names
from meterbook.core.errors import NotFound, Refused, Unavailable
from meterbook.core.instants import When, instant_of, to_micros
from meterbook.events import partitions, staging
from meterbook.events.store.chain import Log
from meterbook.ingest.deliveries import from_brokers
from meterbook.ingest.deliveries.from_brokers import Consumed, OffsetRange
from meterbook.integrations.kafka import Topic
from meterbook.integrations.kafka.client import PATIENCE, TopicClient

_BATCH = 5_000


def replay(
    log: Log,
    topic: Topic,
    offset: int | None,
    since: When | None,
    only: Collection[int],
    backfill: str | None,
) -> Consumed:
    if (offset is None) == (since is None):
        raise Refused("a replay needs one of --from-offset and --from-time")
    if backfill is not None:
        with log.database.read() as tx:
            staging.check_open(tx, backfill := names.required(backfill, "backfill name"))
    tally, millis = Consumed(), since and to_micros(instant_of(since)) // 1_000
    with closing(TopicClient(topic)) as client:
        _, numbers = client.layout()
        if missing := set(only) - set(numbers):
            raise NotFound(f"the topic {topic.name} has no partition {min(missing)}")
        for number in sorted(only or numbers):
            kept = client.kept(number)
            start = client.offset_at(number, millis or 0) if offset is None else offset
            if 0 <= start < kept.start:
                name = partitions.name_of(topic.known_as, number)
                tally.lost = [*tally.lost, f"Kafka has nothing of {name} before {kept.start:,}"]
            wanted = range(max(start, kept.start) if start >= 0 else kept.stop, kept.stop)
            for offset_range in _read(client, number, wanted) if wanted else ():
                from_brokers.replay(log, topic.known_as, offset_range, backfill, tally)
    return tally


def _read(client: TopicClient, number: int, offsets: range) -> Iterator[OffsetRange]:
    client.consumer.assign([client.at(number, offsets.start)])
    at, deadline = offsets.start, time.monotonic() + PATIENCE
    while at < offsets.stop:
        offset_range = OffsetRange(number, at, at)
        for message in client.consumer.consume(_BATCH, 0.2):
            if (error := message.error()) and error.code() != kafka.KafkaError._PARTITION_EOF:
                raise Unavailable(f"the replay stopped at offset {at}: {error.str()}")
            if message.partition() == number:
                place = offsets.stop if error else message.offset() or 0
                offset_range.stop = place + 1
                offset_range.messages += [message] * (place in offsets)
        if offset_range.messages:
            yield offset_range
        if offset_range.stop > at:
            at, deadline = offset_range.stop, time.monotonic() + PATIENCE
        elif time.monotonic() > deadline:
            raise Unavailable(f"the replay stopped at offset {at}: Kafka sends nothing")
