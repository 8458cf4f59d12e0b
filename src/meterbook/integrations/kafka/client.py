"""One topic on one cluster: how to reach it, and what the brokers say of it."""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import confluent_kafka as kafka
from confluent_kafka.admin import AdminClient

from meterbook.core.errors import NotFound, Refused, Unavailable, quoted
from meterbook.events import partitions
from meterbook.events.store.chain import Log
from meterbook.events.topics import Origin, Partition
from meterbook.integrations.kafka import Topic

PATIENCE = 15  # seconds
# Any other value for one of these could skip a message, or bill one that was aborted.
_FIXED = {
    "enable.auto.commit": "false",
    "enable.auto.offset.store": "false",
    "enable.partition.eof": "true",
    "auto.offset.reset": "error",
    "isolation.level": "read_committed",
    "allow.auto.create.topics": "false",
}


class TopicClient:
    """A consumer, with errors in Meterbook's own terms."""

    def __init__(self, topic: Topic) -> None:
        if fixed := [key for key in _FIXED if topic.settings.get(key, _FIXED[key]) != _FIXED[key]]:
            raise Refused(f"{fixed[0]} cannot be set: it must be {_FIXED[fixed[0]]}")
        self.topic, self._trouble = topic, ""
        settings: dict[str, Any] = {
            "client.id": "meterbook",
            "group.id": topic.group,
            "fetch.queue.backoff.ms": 20,  # by default it rests for a second once its queue is full
            **topic.settings,
            **_FIXED,
            "bootstrap.servers": topic.brokers,
            "error_cb": self._note,
            "logger": logging.getLogger(__name__),
        }
        try:
            self.consumer = kafka.Consumer(settings)
            # On the reader's own connections, a question would wait behind each idle fetch.
            self._asker = kafka.Consumer(settings)
            self._admin = AdminClient(settings | {"log_level": 3})
        except kafka.KafkaException as error:
            raise Refused(f"the Kafka settings are wrong: {error.args[0].str()}") from None

    def _note(self, error: kafka.KafkaError) -> None:
        if error.code() != kafka.KafkaError._ALL_BROKERS_DOWN:
            self._trouble = error.str()

    def close(self) -> None:
        self._asker.close()
        self.consumer.close()

    @contextmanager
    def asking(self) -> Iterator[None]:
        self._asker.poll(0)  # or its notices would pile up
        try:
            yield
        except kafka.KafkaException as error:
            self._asker.poll(0)  # which gives the cause, such as a failed sign-in
            cause = self._trouble or error.args[0].str()
            raise Unavailable(f"Kafka at {self.topic.brokers} cannot be used: {cause}") from None

    def at(self, number: int, offset: int = kafka.OFFSET_INVALID) -> kafka.TopicPartition:
        return kafka.TopicPartition(self.topic.name, number, offset)

    def layout(self) -> tuple[Origin, Collection[int]]:
        with self.asking():
            cluster = self._asker.list_topics(self.topic.name, timeout=PATIENCE)
        found = cluster.topics[self.topic.name]
        if found.error and not found.partitions:
            raise NotFound(f"the topic {quoted(self.topic.name)}: {found.error.str()}")
        name = f"{self.topic.name} on the cluster {cluster.cluster_id}"
        topic_id = self._topic_id() if cluster.controller_id in cluster.brokers else None
        return Origin(name, topic_id), sorted(found.partitions)

    def _topic_id(self) -> str | None:
        """It takes a controller to ask. Brokers before Kafka 2.8 give zeros."""
        wanted = kafka.TopicCollection([self.topic.name])
        with self.asking():
            (answer,) = self._admin.describe_topics(wanted, request_timeout=PATIENCE).values()
            self._admin.poll(0)
            found = answer.result().topic_id
        return str(found) if found and found.get_most_significant_bits() else None

    def kept(self, number: int) -> range:
        """The offsets that the brokers have now."""
        with self.asking():
            ends = self._asker.get_watermark_offsets(self.at(number), timeout=PATIENCE)
        if not ends:
            raise Unavailable(f"Kafka at {self.topic.brokers} does not answer")
        return range(*ends)

    def offset_at(self, number: int, millis: int) -> int:
        """Of the first message from this time on; negative if there is none."""
        with self.asking():
            return self._asker.offsets_for_times([self.at(number, millis)], PATIENCE)[0].offset

    def declare(self, log: Log) -> dict[int, Partition]:
        """Every partition, each a source by the time that this returns."""
        origin, numbers = self.layout()
        with log.database.read() as tx:
            known = partitions.of_topic(tx, self.topic.known_as)
        new = {number: self.kept(number).start for number in numbers if number not in known}
        if new or any(partition.origin != origin for partition in known.values()):
            return partitions.declare(log, self.topic.known_as, origin, new)
        return known

    def mirror(self, offsets: Mapping[int, int]) -> None:
        """For lag monitors. Nothing reads these back, so a failure does not matter."""
        try:
            self.consumer.commit(
                offsets=[self.at(*offset) for offset in offsets.items()], asynchronous=False
            )
        except kafka.KafkaException:
            return
