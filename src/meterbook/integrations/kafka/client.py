"""One topic on one cluster: how to reach it, and what the brokers say of it."""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import confluent_kafka as kafka
from confluent_kafka.admin import AdminClient, ConfigResource, ResourceType  # type: ignore[attr-defined]

from meterbook.core.errors import NotFound, Refused, Unavailable, quoted
from meterbook.events.store.chain import Log
from meterbook.events.topics import Origin, Partition
from meterbook.integrations.brokers import PATIENCE as PATIENCE
from meterbook.integrations.brokers import Topic
from meterbook.integrations.brokers.subscription import declared
from meterbook.integrations.kafka.registry.decoder import Decoder, split_settings

_Error = kafka.KafkaError
# Any other value for one of these could skip a message, or bill one that was aborted.
_FIXED = {
    "enable.auto.commit": "false",
    "enable.auto.offset.store": "false",
    "enable.partition.eof": "true",
    "auto.offset.reset": "error",
    "isolation.level": "read_committed",
    "allow.auto.create.topics": "false",
}
# The group shares out a new partition only once its leader has seen it, by default in five minutes.
_WATCHFUL = {"topic.metadata.refresh.interval.ms": 2_000, "metadata.max.age.ms": 900_000}


class TopicClient:
    """A consumer, with errors in Meterbook's own terms."""

    def __init__(self, topic: Topic) -> None:
        if fixed := [key for key in _FIXED if topic.settings.get(key, _FIXED[key]) != _FIXED[key]]:
            raise Refused(f"{fixed[0]} cannot be set: it must be {_FIXED[fixed[0]]}")
        self.topic, self._trouble = topic, ""
        own, of_registry = split_settings(topic.settings)
        self.decoded = Decoder(of_registry)
        settings: dict[str, Any] = {
            "client.id": "meterbook",
            "group.id": topic.group,
            "fetch.queue.backoff.ms": 20,  # by default it rests for a second once its queue is full
            **own,
            **_FIXED,
            "bootstrap.servers": topic.brokers,
            "error_cb": self._note,
            "logger": logging.getLogger(__name__),
        }
        try:
            self.consumer = kafka.Consumer(_WATCHFUL | settings)
            # On the reader's own connections, a question would wait behind each idle fetch.
            self._asker = kafka.Consumer(settings)
            # To any other, a partition seems to end where an open transaction begins.
            self._end_asker = kafka.Consumer(settings | {"isolation.level": "read_uncommitted"})
            self._admin = AdminClient(settings | {"log_level": 3})
        except kafka.KafkaException as error:
            raise Refused(f"the Kafka settings are wrong: {error.args[0].str()}") from None

    def _note(self, error: kafka.KafkaError) -> None:
        if error.code() != _Error._ALL_BROKERS_DOWN:
            self._trouble = error.str()

    def close(self) -> None:
        self._asker.close()
        self._end_asker.close()
        self.consumer.close()

    @contextmanager
    def asking(self) -> Iterator[None]:
        for asker in (self._asker, self._end_asker, self._admin):
            asker.poll(0)  # or its notices would pile up
        try:
            yield
        except kafka.KafkaException as error:
            self._asker.poll(0)  # which gives the cause, such as a failed sign-in
            cause = self._trouble or error.args[0].str()
            raise Unavailable(f"Kafka at {self.topic.brokers} cannot be used: {cause}") from None

    def at(self, number: int, offset: int = kafka.OFFSET_INVALID) -> kafka.TopicPartition:
        return kafka.TopicPartition(self.topic.name, number, offset)

    def layout(self) -> tuple[Origin, Collection[int]]:
        """A topic that cannot be billed from is refused."""
        with self.asking():
            cluster = self._asker.list_topics(self.topic.name, timeout=PATIENCE)
            self._end_asker.list_topics(self.topic.name, timeout=PATIENCE)  # for new partitions
        found = cluster.topics[self.topic.name]
        if found.error and not found.partitions:
            fault = Unavailable if found.error.code() == _Error.LEADER_NOT_AVAILABLE else NotFound
            raise fault(f"the topic {quoted(self.topic.name)}: {found.error.str()}")
        name = f"{self.topic.name} on the cluster {cluster.cluster_id}"
        if cluster.controller_id not in cluster.brokers:  # it takes a controller to ask for more
            return Origin(name), sorted(found.partitions)
        self._refuse_compaction()
        return Origin(name, self._topic_id()), sorted(found.partitions)

    def _refuse_compaction(self) -> None:
        """Its gaps in the offsets look like those of transactions, so no loss would be seen."""
        name, wanted = quoted(self.topic.name), ConfigResource(ResourceType.TOPIC, self.topic.name)
        with self.asking():
            (answer,) = self._admin.describe_configs([wanted], request_timeout=PATIENCE).values()
            failure = answer.exception()
            code = failure.args[0].code() if isinstance(failure, kafka.KafkaException) else None
            if code == _Error._UNSUPPORTED_FEATURE:
                return
            if code == _Error.TOPIC_AUTHORIZATION_FAILED:
                raise Refused(
                    f"Kafka will not say whether the topic {name} is compacted; allow this user"
                    " DescribeConfigs on it"
                )
            policy = answer.result().get("cleanup.policy")
        if policy and "compact" in (policy.value or ""):
            raise Refused(
                f"the topic {name} is compacted, so Kafka may drop an event for a later one with"
                " the same key; set its cleanup.policy to delete"
            )

    def _topic_id(self) -> str | None:
        """Brokers before Kafka 2.8 give zeros."""
        wanted = kafka.TopicCollection([self.topic.name])
        with self.asking():
            (answer,) = self._admin.describe_topics(wanted, request_timeout=PATIENCE).values()
            found = answer.result().topic_id
        return str(found) if found and found.get_most_significant_bits() else None

    def kept(self, number: int) -> range:
        """The offsets that can be read now, which stop at the first open transaction."""
        return self._offsets(self._asker, number)

    def written(self, number: int) -> range:
        """All the offsets that the brokers have now, with those of open transactions."""
        return self._offsets(self._end_asker, number)

    def end(self, number: int) -> int:
        """A partition can be idle only once it has been read up to here."""
        return self.written(number).stop

    def _offsets(self, asker: kafka.Consumer, number: int) -> range:
        with self.asking():
            ends = asker.get_watermark_offsets(self.at(number), timeout=PATIENCE)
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
        return declared(log, self.topic, origin, numbers, lambda number: self.kept(number).start)

    def mirror(self, offsets: Mapping[int, int]) -> None:
        """For lag monitors. Nothing reads these back, so a failure does not matter."""
        try:
            self.consumer.commit(
                offsets=[self.at(*offset) for offset in offsets.items()], asynchronous=False
            )
        except kafka.KafkaException:
            return
