"""librdkafka's mock cluster on loopback; or the brokers that METERBOOK_TEST_KAFKA names."""

import json
import logging
import os
from uuid import uuid4

from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from meterbook import Topic
from served import eventually

REAL = os.environ.get("METERBOOK_TEST_KAFKA")
# So that a test need not wait 45 s for a killed member to be missed.
QUICK = {"session.timeout.ms": "6000" if REAL else "3000", "heartbeat.interval.ms": "300"}


class Kafka:
    """One new topic, of four partitions."""

    def __init__(self, settings=()):
        where = {"bootstrap.servers": REAL} if REAL else {"test.mock.num.brokers": 3}
        self._producer = Producer({**where, **dict(settings), "logger": logging.getLogger("kafka")})
        name = f"usage{uuid4().hex[:8]}" if REAL else "usage"
        if REAL:
            admin = AdminClient(where)
            admin.create_topics([NewTopic(name, 4, 1)])[name].result()
        cluster = self._producer.list_topics(name, timeout=20)
        brokers = REAL or ",".join(
            f"{broker.host}:{broker.port}" for broker in cluster.brokers.values()
        )
        self.topic = Topic(brokers, name, "usage", f"group-{name}", QUICK)

    def send(self, partition, *messages, **how):
        for message in messages:
            value = json.dumps(message) if isinstance(message, dict | list) else message
            self._producer.produce(self.topic.name, value, partition=partition, **how)
        assert self._producer.flush(30) == 0

    def make_again(self):
        admin, name = AdminClient({"bootstrap.servers": REAL}), self.topic.name
        admin.delete_topics([name])[name].result()
        eventually(lambda: not admin.create_topics([NewTopic(name, 4, 1)])[name].exception())

    def committed(self):
        group = Consumer({"bootstrap.servers": self.topic.brokers, "group.id": self.topic.group})
        found = group.committed([TopicPartition(self.topic.name, n) for n in range(4)], 20)
        group.close()
        return [one.offset for one in found]

    def arguments(self, folder):
        (settings := folder / "kafka.properties").write_text(
            "".join(f"{key} = {value}\n" for key, value in QUICK.items())
        )
        topic = self.topic
        return [
            *("--brokers", topic.brokers, "--topic", topic.name, "--group", topic.group),
            *("--source", "usage", "--settings", str(settings)),
        ]
