"""What Pulsar still has of a topic, for a replay."""

from collections.abc import Collection, Iterator
from contextlib import closing
from datetime import datetime

import pulsar

from meterbook.core.errors import Refused
from meterbook.core.instants import from_micros, rfc3339, to_micros
from meterbook.ingest.deliveries.from_brokers import OffsetRange
from meterbook.integrations.brokers import PATIENCE, Topic
from meterbook.integrations.brokers.replaying import BATCH
from meterbook.integrations.pulsar.client import Place, TopicClient, decoded, identity, place_of


class PulsarHistory:
    def __init__(self, topic: Topic) -> None:
        self._client = TopicClient(topic)

    def close(self) -> None:
        self._client.close()

    def numbers(self) -> Collection[int]:
        return self._client.layout()[1]

    def read(self, number: int, start: int | datetime) -> Iterator[OffsetRange | str]:
        if isinstance(start, int):
            raise Refused("Pulsar has no offsets to replay from; use --from-time")
        millis = max(to_micros(start) // 1_000, 0)
        newest = self._client.message_at(number, pulsar.MessageId.latest)
        oldest = self._client.message_at(number, pulsar.MessageId.earliest)
        if newest is None or oldest is None:
            yield "Pulsar has no messages, so the replay lacks any that it has dropped"
            return
        if (since := oldest.publish_timestamp()) >= millis:
            yield (
                f"Pulsar has nothing before {rfc3339(from_micros(since * 1_000))}, so the replay"
                " lacks any earlier messages that it has dropped"
            )
        yield from self._read(number, millis, place_of(newest.message_id()))
        if not self._client.has(number, identity(oldest)):
            yield "Pulsar dropped messages during the replay, which may lack some of them"

    def _read(self, number: int, millis: int, end: Place) -> Iterator[OffsetRange]:
        """It does not seek: producers' clocks differ, so a search by time could pass some over."""
        reader = self._client.reader(number, pulsar.MessageId.earliest)
        with self._client.asking(), closing(reader):
            offset_range, at = OffsetRange(number, 0, 0), Place()
            while at < end:
                message = reader.read_next(PATIENCE * 1_000)
                at = place_of(message.message_id())
                if at <= end and message.publish_timestamp() >= millis:
                    offset_range.messages.append(decoded(offset_range.stop, message))
                offset_range.stop += 1
                if len(offset_range.messages) >= (BATCH if at < end else 1):
                    yield offset_range
                    offset_range = OffsetRange(number, offset_range.stop, offset_range.stop)
