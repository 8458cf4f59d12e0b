"""Topics for tests, on librdkafka's mock cluster or on real brokers; and a consumer of them."""

import json
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event
from uuid import uuid4

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from meterbook import Topic
from served import eventually

OWN = os.environ.get("METERBOOK_TEST_KAFKA")  # brokers to use in place of the tests' own
IDLE = '[sources.usage]\nidle_after = "1h"\nposition = "partitions"'
_QUIET = {"logger": logging.getLogger("kafka")}


def streaming(*case):
    return pytest.param(*case, marks=pytest.mark.streaming)


def offsets(shop):
    return [source.offset for source in shop.sources.list().sources if source.offset is not None]


def as_bytes(message):
    return json.dumps(message).encode() if isinstance(message, dict | list) else message


@contextmanager
def consuming(shop, broker, **how):
    """A consumer on a thread. Gives its warnings."""
    stop, warnings = Event(), []
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(
            shop.kafka.consume, broker.topic, stop=stop, warn=warnings.append, **how
        )
        try:
            yield warnings
        finally:
            stop.set()
            running.result()


class Kafka:
    """One new topic. With no address it is on a mock cluster, and has four partitions."""

    def __init__(self, settings=(), address=None, partitions=4, config=()):
        self._where = {"bootstrap.servers": address} if address else {"test.mock.num.brokers": 3}
        self._producer = Producer({**self._where, **dict(settings), **_QUIET})
        name = f"usage{uuid4().hex[:8]}" if address else "usage"
        self._new = NewTopic(name, partitions, 1, config=dict(config))
        if address:
            self.admin = AdminClient(self._where | _QUIET)
            self._create()
        cluster = self._producer.list_topics(name, timeout=60)
        brokers = address or ",".join(
            f"{broker.host}:{broker.port}" for broker in cluster.brokers.values()
        )
        # So that a test need not wait 45 s for a killed member to be missed.
        quick = {
            "session.timeout.ms": "6000" if address else "3000",
            "heartbeat.interval.ms": "300",
        }
        self.topic = Topic(brokers, name, "usage", f"group-{name}", quick)

    def _create(self):
        name = self._new.topic
        eventually(lambda: not self.admin.create_topics([self._new])[name].exception())
        self.wait_for_partitions(self._new.num_partitions)

    def wait_for_partitions(self, count):
        name = self._new.topic
        eventually(
            lambda: len(self._producer.list_topics(name, 60).topics[name].partitions) == count
        )

    def send(self, partition, *messages, **how):
        self._produce(self._producer, partition, messages, how)

    def _produce(self, producer, partition, messages, how):
        failures = []
        for message in messages:
            producer.produce(
                self.topic.name,
                as_bytes(message),
                partition=partition,
                on_delivery=lambda error, _: failures.append(error),
                **how,
            )
        assert (producer.flush(90), any(failures)) == (0, False)

    def begin(self, partition, *messages):
        """Gives a producer whose transaction has these messages, and is still open."""
        own = {"transactional.id": uuid4().hex, "transaction.timeout.ms": 600_000}
        producer = Producer(self._where | own | _QUIET)
        producer.init_transactions(90)
        producer.begin_transaction()
        self._produce(producer, partition, messages, {})
        return producer

    def make_again(self):
        self.admin.delete_topics([self.topic.name])[self.topic.name].result()
        self._create()

    @contextmanager
    def _member(self):
        group = Consumer({"bootstrap.servers": self.topic.brokers, "group.id": self.topic.group})
        yield group
        group.close()

    def committed(self):
        with self._member() as group:
            found = group.committed([TopicPartition(self.topic.name, n) for n in range(4)], 60)
        return [place.offset for place in found]

    def earliest(self, partition):
        with self._member() as group:
            return group.get_watermark_offsets(TopicPartition(self.topic.name, partition), 60)[0]

    def arguments(self, folder):
        return arguments(self.topic, folder)


def arguments(topic, folder):
    """Those of `meterbook consume`."""
    (settings := folder / "client.properties").write_text(
        "".join(f"{key} = {value}\n" for key, value in topic.settings.items())
    )
    return [
        *("--brokers", topic.brokers, "--topic", topic.name, "--group", topic.group),
        *("--source", "usage", "--settings", str(settings)),
    ]
