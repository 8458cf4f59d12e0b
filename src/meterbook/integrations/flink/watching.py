"""Asks Kafka how far behind the books are, and whether a partition is idle or has lost messages."""

import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any

import confluent_kafka as kafka
from msgspec.structs import replace

from meterbook.catalog.model import Streaming
from meterbook.core.errors import Unavailable
from meterbook.events import partitions, stream_progress
from meterbook.events.store.chain import Log
from meterbook.events.topics import Partition
from meterbook.integrations.brokers import PATIENCE, Topic
from meterbook.integrations.flink import commits
from meterbook.integrations.flink.taking import progress_of
from meterbook.integrations.kafka.client import TopicClient

# By Kafka's topic, and partition.
Places = dict[str, dict[int, int]]

_ONLY_PEEKING = {"log_level": "2", "fetch.message.max.bytes": "1024", "fetch.wait.max.ms": "10"}


class Watcher:
    def __init__(
        self, log: Log, streaming: Streaming, relay: str, settings: Mapping[str, str]
    ) -> None:
        self._log, self._clients = log, ExitStack()

        def client(name: str, source: str | None) -> TopicClient:
            topic = Topic(streaming.brokers, name, source, settings={**_ONLY_PEEKING, **settings})
            return self._clients.enter_context(closing(TopicClient(topic)))

        self._relay = client(relay, None)
        self._topic = client(streaming.topic, streaming.source) if streaming.topic else None
        self._unread_at: dict[int, int] = {}  # offsets from which a message is known to follow

    def close(self) -> None:
        self._clients.close()

    def declare(self) -> dict[int, Partition]:
        return self._topic.declare(self._log) if self._topic else {}

    def inspect(self) -> None:
        """Make new partitions sources, and stop one whose last message is no longer the same.

        After an unclean election the job goes on from its offsets, whatever they now hold.
        """
        if not (client := self._topic):
            return
        known = self.declare()
        with self._log.database.read() as tx:
            lasts = progress_of(tx).last_messages
        kept = {number: client.kept(number) for number in lasts.keys() & known.keys()}
        offsets = {
            number: offset
            for number, (offset, _) in lasts.items()
            if offset in kept.get(number, ()) and offset < known[number].next
        }
        for number, message in _first_messages(client, offsets).items():
            if message.error() or (message.offset(), message.timestamp()[1]) != lasts[number]:
                partitions.record_loss(self._log, known[number], kept[number].start)

    def skipped(self) -> str | None:
        """A partition that has dropped the offset at which the job's state would go on."""
        if not (client := self._topic):
            return None
        with self._log.database.read() as tx:
            lasts = progress_of(tx).last_messages
        for number, partition in self.declare().items():
            offsets, job_next = client.written(number), lasts.get(number, (-1,))[0] + 1
            if job_next and not offsets.start <= job_next <= offsets.stop:
                return partition.name
        return None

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
            with self._log.database.read() as tx:
                losses = [its.loss for its in partitions.of_topic(tx, name).values() if its.loss]
        self._note(lag)
        return lag, losses

    def _past_markers(self, client: TopicClient, number: int, at: int) -> int:
        """The job never sees the offsets of transactions' markers, or of aborted messages."""
        if self._unread_at.get(number) == at:
            return at
        if not (message := _first_messages(client, {number: at})[number]).error():
            self._unread_at[number] = at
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


def _first_messages(client: TopicClient, offsets: Mapping[int, int]) -> dict[int, Any]:
    """Of each partition, the first from an offset on; or else the notice of its end."""
    found, deadline = dict[int, Any](), time.monotonic() + PATIENCE
    client.consumer.assign([client.at(*place) for place in offsets.items()])
    try:
        while len(found) < len(offsets):
            if time.monotonic() > deadline:
                raise Unavailable(f"Kafka at {client.topic.brokers} sends nothing")
            if (message := client.consumer.poll(0.2)) is None:
                continue
            if (error := message.error()) and error.code() != kafka.KafkaError._PARTITION_EOF:
                raise Unavailable(f"Kafka at {client.topic.brokers} cannot be read: {error.str()}")
            found.setdefault(message.partition() or 0, message)
    finally:
        client.consumer.unassign()
    return found
