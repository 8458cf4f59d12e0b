"""One member of a Kafka consumer group.

An unclean election can put other messages at offsets that were read. So a partition is always
fetched from the last message that was read, and goes on only if that is still the same message.
"""

from collections.abc import Callable, Collection
from typing import Any

import confluent_kafka as kafka

from meterbook.core.errors import Refused
from meterbook.events.store.chain import Log
from meterbook.events.topics import LastMessage, Partition
from meterbook.ingest.deliveries.from_brokers import OffsetRange
from meterbook.integrations.brokers import Topic
from meterbook.integrations.brokers.subscription import Cursor, Finding
from meterbook.integrations.kafka.client import TopicClient

_Error = kafka.KafkaError


class KafkaSubscription:
    def __init__(self, topic: Topic, warn: Callable[[str], None]) -> None:
        self._client, self._warn = TopicClient(topic), warn
        self._consumer = self._client.consumer
        self._is_incremental = topic.settings.get("group.protocol") == "consumer" or (
            "cooperative" in topic.settings.get("partition.assignment.strategy", "")
        )
        self.own: set[int] = set()
        self.cursors: dict[int, Cursor] = {}
        self._replaced: dict[int, LastMessage | None] = {}  # what was not found where it had been
        self._earliest: dict[int, int] = {}  # as of the last inspection
        self._has_subscribed = self._has_joined = False

    def close(self) -> None:
        self._client.close()

    def declare(self, log: Log) -> dict[int, Partition]:
        return self._client.declare(log)

    def join(self, numbers: Collection[int], before_revoking: Callable[[], object]) -> bool:
        def revoked(_: Any, taken: list[kafka.TopicPartition]) -> None:
            before_revoking()
            for number in (numbers := {place.partition for place in taken}):
                self.own.discard(number)
                self.cursors.pop(number, None)
            if self._is_incremental:  # by default it would fail on any that are paused
                self._consumer.incremental_unassign(self._held(numbers))

        if not self._has_subscribed:
            topics = [self._client.topic.name]
            self._consumer.subscribe(topics, self._assigned, revoked, revoked)
            self._has_subscribed = True
        return self._has_joined

    def _assigned(self, _: Any, given: list[kafka.TopicPartition]) -> None:
        """They are paused until the consumer has inspected them."""
        self.own |= {place.partition for place in given}
        self._has_joined = True
        (self._consumer.incremental_assign if self._is_incremental else self._consumer.assign)([])

    def _held(self, numbers: Collection[int]) -> list[kafka.TopicPartition]:
        return [place for place in self._consumer.assignment() if place.partition in numbers]

    def goal(self, number: int) -> Callable[[Cursor], bool]:
        end = self._client.end(number)
        return lambda cursor: cursor.next >= end

    def inspect(self, partition: Partition) -> Finding:
        offsets = self._client.written(partition.number)
        self._earliest[partition.number] = offsets.start
        is_replaced = (
            partition.last and self._replaced.pop(partition.number, None) == partition.last
        )
        if partition.loss or is_replaced or not offsets.start <= partition.next <= offsets.stop:
            return Finding(lost_to=offsets.start)
        return Finding(at_end=partition.next == offsets.stop)

    def start(self, stored: Collection[Partition]) -> None:
        self.cursors |= {each.number: Cursor(each.next, each.last) for each in stored}
        self._fetch_anew({partition.number for partition in stored})

    def pause(self, numbers: Collection[int]) -> None:
        if stopped := {number for number in numbers if self.cursors.pop(number, None)}:
            self._fetch_anew(stopped)

    def _fetch_anew(self, numbers: Collection[int]) -> None:
        """librdkafka is assigned only what has a cursor.

        Its own pause will not do: it can drop a resume that comes just after an assignment. Nor
        will a seek, which does not start fetching again after an error.
        """
        if not self._is_incremental:
            self._consumer.assign([self._rewound(number) for number in self.cursors])
            return
        if held := self._held(numbers):
            self._consumer.incremental_unassign(held)
        if places := [self._rewound(number) for number in self.cursors.keys() & numbers]:
            self._consumer.incremental_assign(places)

    def _rewound(self, number: int) -> kafka.TopicPartition:
        """Where to fetch from: the last message that was read, unless retention has dropped it."""
        cursor = self.cursors[number]
        if cursor.last and (offset := cursor.last.place[0]) >= self._earliest[number]:
            cursor.is_confirmed = False
            return self._client.at(number, offset)
        cursor.is_confirmed = True
        return self._client.at(number, cursor.next)

    def read(self, most: int, wait: float) -> list[OffsetRange]:
        arrived: list[Any] = self._consumer.consume(most, wait)  # which may revoke partitions
        ranges = {n: OffsetRange(n, at.next, at.next) for n, at in self.cursors.items()}
        broken = set()
        for message in arrived:
            number, error = message.partition(), message.error()
            if error and error.code() != _Error._PARTITION_EOF:
                self._tell(error)
                broken |= {number} & self.own
            elif number in ranges and number not in broken:
                offset_range, cursor, offset = (
                    ranges[number],
                    self.cursors[number],
                    message.offset(),
                )
                if cursor.is_confirmed and offset >= offset_range.stop:
                    offset_range.stop = offset if error else offset + 1
                    if not error:
                        offset_range.messages.append(message)
                elif not _confirms(message, cursor):
                    self._replaced[number] = cursor.last
                    broken.add(number)
        moved = [each for each in ranges.values() if each.stop > each.start]
        for offset_range in moved:
            cursor, messages = self.cursors[offset_range.partition], offset_range.messages
            cursor.next = offset_range.stop
            cursor.last = offset_range.last = _identity(messages[-1]) if messages else cursor.last
            offset_range.messages = self._client.decoded(messages)
        self.pause(broken)
        return moved

    def _tell(self, error: kafka.KafkaError) -> None:
        denied = _Error.TOPIC_AUTHORIZATION_FAILED, _Error.GROUP_AUTHORIZATION_FAILED
        if error.fatal() or error.code() in denied:
            raise Refused(f"Kafka will not go on: {error.str()}")
        # Retention and truncation both come as this. Starting again finds each, and words it.
        if error.code() != _Error._AUTO_OFFSET_RESET:
            self._warn(f"Kafka: {error.str()}")

    def acknowledge(self, stored: Collection[Partition]) -> None:
        self._client.mirror({partition.number: partition.next for partition in stored})


def _identity(message: Any) -> LastMessage:
    return LastMessage.of((message.offset(),), message.timestamp()[1], message.value())


def _confirms(message: Any, cursor: Cursor) -> bool:
    """Whether what comes at an offset that has been read, or in its stead, is as it was."""
    if not cursor.last:
        return True
    (offset,) = cursor.last.place
    if message.error():  # the end. A replica that lags may put it early.
        return cursor.is_confirmed or bool(message.offset() <= offset)
    if message.offset() < offset:
        return True
    cursor.is_confirmed = _identity(message) == cursor.last
    return cursor.is_confirmed
