"""A stream on real Kafka and Flink."""

import json
import signal
from contextlib import contextmanager
from uuid import uuid4

import pyarrow.dataset
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic

from meterbook.events import stream_progress
from scenario import start, write
from served import eventually

PATIENCE = 400  # seconds; several JVMs share the cores
QUICK = """
    execution.checkpointing.interval = 1s
    restart-strategy.exponential-delay.max-backoff = 2s
    restart-strategy.exponential-delay.attempts-before-reset-backoff = 500
"""


def progress(books):
    with books.log.database.read() as tx:
        return stream_progress.load(tx)


class Stream:
    def __init__(self, broker, folder, partitions=3, archive=None):
        self.broker, self.topic, self.folder = broker, f"usage{uuid4().hex[:8]}", folder
        self.archive = archive or folder / "archive"
        self._where = {"bootstrap.servers": broker.address, "log_level": 0}
        self.admin = AdminClient(self._where)
        self.admin.create_topics([NewTopic(self.topic, partitions, 1)])[self.topic].result()
        self._producer = self.producer({"enable.idempotence": True})
        self.ends = dict.fromkeys(range(partitions), 0)

    def producer(self, settings):
        return Producer(self._where | settings)

    def table(self, *types, brokers=None, more=""):
        return f"""
            [streaming]
            types = {json.dumps(types)}
            brokers = "{brokers or self.broker.address}"
            archive = "{self.archive}"
            topic = "{self.topic}"
            source = "usage"
            {more}
        """

    def send(self, partition, *messages, **how):
        for message in messages:
            value = json.dumps(message) if isinstance(message, dict | list) else message
            self._producer.produce(self.topic, value, partition=partition, **how)
        assert self._producer.flush(PATIENCE) == 0
        self.ends[partition] += len(messages)

    def start(self, shop, *arguments):
        settings = write(self.folder / "flink.properties", QUICK)
        return start(shop, "flink", "run", "--flink-settings", settings, "--json", *arguments)

    @contextmanager
    def running(self, shop, *arguments):
        with self.start(shop, *arguments) as process:
            self._process = process
            try:
                yield process
            finally:
                process.send_signal(signal.SIGTERM)
                process.communicate()

    def run_to_end(self, shop, *arguments):
        with self.start(shop, "--until-end", *arguments) as process:
            try:
                said = process.communicate(timeout=PATIENCE)[0]
            finally:
                process.kill()
        assert process.returncode in (0, 1), said
        return {name: count for name, count in json.loads(said).items() if count}

    def wait(self, shop):
        """Until all that was sent is in the books."""

        def has_all():
            assert self._process.poll() is None
            offsets = [its.offset for its in shop.sources.list().sources if its.offset is not None]
            return offsets == [*self.ends.values()] and not progress(shop).in_transit

        eventually(has_all, PATIENCE)

    def archived(self):
        """As a warehouse would read it."""
        return pyarrow.dataset.dataset(self.archive / "messages").to_table()
