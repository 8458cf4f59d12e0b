"""What a person does with a topic, on Kafka or on Pulsar."""

from collections.abc import Callable, Collection
from contextlib import closing
from importlib.util import find_spec
from threading import Event

from meterbook.core.errors import Refused
from meterbook.core.instants import When
from meterbook.events import partitions
from meterbook.events.store.chain import Log
from meterbook.events.topics import Partition
from meterbook.ingest.deliveries.from_brokers import Consumed
from meterbook.integrations.brokers import Topic
from meterbook.integrations.brokers.consuming import Consumer
from meterbook.integrations.brokers.replaying import History, replay
from meterbook.integrations.brokers.subscription import Subscription


def need_client(topic: Topic) -> None:
    extra, module = ("pulsar", "pulsar") if topic.is_on_pulsar else ("kafka", "confluent_kafka")
    if not find_spec(module):
        raise Refused(f"{extra.title()} needs its client: install the extra '{extra}'")


def _subscription(topic: Topic, warn: Callable[[str], None]) -> Subscription:
    need_client(topic)
    if topic.is_on_pulsar:
        from meterbook.integrations.pulsar.subscription import PulsarSubscription

        return PulsarSubscription(topic, warn)
    from meterbook.integrations.kafka.subscription import KafkaSubscription

    return KafkaSubscription(topic, warn)


def _history(topic: Topic) -> History:
    need_client(topic)
    if topic.is_on_pulsar:
        from meterbook.integrations.pulsar.history import PulsarHistory

        return PulsarHistory(topic)
    from meterbook.integrations.kafka.history import KafkaHistory

    return KafkaHistory(topic)


class Brokers:
    def __init__(self, log: Log) -> None:
        self._log = log

    def consume(
        self,
        topic: Topic,
        *,
        until_end: bool = False,
        batch: int = 5_000,
        stop: Event | None = None,
        warn: Callable[[str], None] = lambda _: None,
    ) -> Consumed:
        """Until `stop`; or, with `until_end`, until the group has all that was there at first."""
        with (
            closing(_subscription(topic, warn)) as subscription,
            closing(Consumer(self._log, topic.known_as, subscription, warn)) as consumer,
        ):
            return consumer.run(until_end, batch, stop or Event())

    def replay(
        self,
        topic: Topic,
        *,
        offset: int | None = None,
        since: When | None = None,
        only: Collection[int] = (),
        backfill: str | None = None,
    ) -> Consumed:
        """Up to where each partition ends now. `since` is by the messages' own timestamps."""
        with closing(_history(topic)) as history:
            return replay(self._log, topic, history, offset, since, only, backfill)

    def accept_loss(self, partition: str, reason: str) -> Partition:
        return partitions.accept_loss(self._log, partition, reason)
