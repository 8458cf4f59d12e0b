"""Asks Kafka how far behind the books are, and whether a partition is idle or has lost messages."""

from collections.abc import Mapping
from contextlib import ExitStack, closing

import confluent_kafka as kafka
from msgspec.structs import replace

from meterbook.catalog.model import Streaming
from meterbook.events import partitions, stream_progress
from meterbook.events.store.chain import Log
from meterbook.events.topics import Partition
from meterbook.integrations.brokers import PATIENCE, Topic
from meterbook.integrations.flink import commits
from meterbook.integrations.flink.taking import progress_of
from meterbook.integrations.kafka.client import TopicClient

# By Kafka's topic, and partition.
Places = dict[str, dict[int, int]]


class Watcher:
    def __init__(
        self, log: Log, streaming: Streaming, relay: str, settings: Mapping[str, str]
    ) -> None:
        self._log, self._clients = log, ExitStack()

        def client(name: str, source: str | None) -> TopicClient:
            topic = Topic(streaming.brokers, name, source, settings={"log_level": "2", **settings})
            return self._clients.enter_context(closing(TopicClient(topic)))

        self._relay = client(relay, None)
        self._topic = client(streaming.topic, streaming.source) if streaming.topic else None
        self._unread_at: dict[int, int] = {}  # offsets from which a message is known to follow

    def close(self) -> None:
        self._clients.close()

    def declare(self) -> dict[int, Partition]:
        return self._topic.declare(self._log) if self._topic else {}

    def taken(self) -> Places:
        """Where the books stand."""
        with self._log.database.read() as tx:
            taken = progress_of(tx).taken
        _, numbers = self._relay.layout()
        places = {self._relay.topic.name: {number: taken.get(number, 0) for number in numbers}}
        if self._topic:
            places[self._topic.topic.name] = {n: its.next for n, its in self.declare().items()}
        return places

    def look(self, is_caught_up: bool) -> tuple[int, list[str]]:
        """Gives the lag in messages, and any losses. `is_caught_up` is with the archive."""
        asked_at, taken = self._log.now(), self.taken()
        own = taken[self._relay.topic.name]
        lag = sum(max(self._relay.kept(number).stop - at, 0) for number, at in own.items())
        losses = []
        if client := self._topic:
            name, offsets = client.topic.known_as, taken[client.topic.name]
            ends = {number: client.end(number) for number in offsets}
            for number, at in offsets.items():
                kept = client.kept(number)
                if is_caught_up and not kept.start <= at <= kept.stop:
                    partitions.check_kept(self._log, name, number, kept)
                elif is_caught_up and at < kept.stop:
                    at = self._past_markers(client, number, at)
                lag += max(ends[number] - at, 0)
            partitions.found_ends(self._log, name, ends, asked_at)
            losses = [its.loss for its in self.declare().values() if its.loss]
        self._note(lag)
        return lag, losses

    def _past_markers(self, client: TopicClient, number: int, at: int) -> int:
        """The job never sees the offsets of transactions' markers, or of aborted messages."""
        if self._unread_at.get(number) == at:
            return at
        client.consumer.assign([client.at(number, at)])
        message = client.consumer.poll(PATIENCE)
        client.consumer.unassign()
        if message and not message.error():
            self._unread_at[number] = at
        error = message.error() if message else None
        if not (message and error and error.code() == kafka.KafkaError._PARTITION_EOF):
            return at
        if (end := message.offset() or 0) > at:
            with self._log.database.write() as tx:
                name, now = client.topic.known_as, self._log.now()
                partitions.advance(tx, name, number, range(at, end), now, None)
        return max(at, end)

    def _note(self, lag: int) -> None:
        with self._log.database.read() as tx:
            root = progress_of(tx).archive
        checkpoint = commits.last_checkpoint(root)
        with self._log.database.write() as tx:
            seen = replace(progress_of(tx), seen_at=self._log.now(), lag=lag)
            stream_progress.save(tx, replace(seen, checkpoint_at=checkpoint and checkpoint.at))
