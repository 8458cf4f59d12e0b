"""What Kafka still has of a topic, for a replay."""

import time
from collections.abc import Collection, Iterator
from datetime import datetime

import confluent_kafka as kafka

from meterbook.core.errors import Unavailable
from meterbook.core.instants import to_micros
from meterbook.ingest.deliveries.from_brokers import OffsetRange
from meterbook.integrations.brokers import PATIENCE, Topic
from meterbook.integrations.brokers.replaying import BATCH
from meterbook.integrations.kafka.client import TopicClient


class KafkaHistory:
    def __init__(self, topic: Topic) -> None:
        self._client = TopicClient(topic)

    def close(self) -> None:
        self._client.close()

    def numbers(self) -> Collection[int]:
        return self._client.layout()[1]

    def read(self, number: int, start: int | datetime) -> Iterator[OffsetRange | str]:
        end, kept = self._client.end(number), self._client.kept(number)
        if isinstance(start, int):
            first = start
            if first < kept.start:
                yield f"Kafka has nothing before offset {kept.start:,}"
        else:
            found = self._client.offset_at(number, to_micros(start) // 1_000)
            first = found if found >= 0 else kept.stop
            # Only a message that is kept, and is older, shows that the dropped ones were older too.
            if kept.start > 0 and first <= kept.start:
                yield (
                    f"Kafka has nothing before offset {kept.start:,}, so the replay may lack"
                    " messages from that time on"
                )
        if wanted := range(max(first, kept.start), kept.stop):
            yield from self._read(number, wanted)
        if max(first, kept.stop) < end:
            yield (
                f"an open transaction hides the offsets from {kept.stop:,} on; replay them once it"
                " has ended"
            )

    def _read(self, number: int, offsets: range) -> Iterator[OffsetRange]:
        consumer = self._client.consumer
        consumer.assign([self._client.at(number, offsets.start)])
        at, deadline = offsets.start, time.monotonic() + PATIENCE
        while at < offsets.stop:
            offset_range = OffsetRange(number, at, at)
            for message in consumer.consume(BATCH, 0.2):
                if (error := message.error()) and error.code() != kafka.KafkaError._PARTITION_EOF:
                    raise Unavailable(f"the replay stopped at offset {at}: {error.str()}")
                if message.partition() == number:
                    offset = message.offset() or 0
                    offset_range.stop = offset if error else offset + 1
                    if not error and offset in offsets:
                        offset_range.messages.append(message)
            if offset_range.messages:
                offset_range.messages = self._client.decoded(offset_range.messages)
                yield offset_range
            if offset_range.stop > at:
                at, deadline = offset_range.stop, time.monotonic() + PATIENCE
            elif time.monotonic() > deadline:
                raise Unavailable(f"the replay stopped at offset {at}: Kafka sends nothing")
