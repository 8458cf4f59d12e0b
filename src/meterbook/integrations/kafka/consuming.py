"""One member of a consumer group. The books say where to read; the group says only who reads."""

import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from threading import Event
from typing import Any

import confluent_kafka as kafka

from meterbook.core.errors import Refused, Unavailable
from meterbook.core.runtime.threads import CORES
from meterbook.core.runtime.worker import Worker
from meterbook.events import partitions
from meterbook.events.store.chain import Log
from meterbook.events.topics import Partition
from meterbook.ingest.deliveries import from_brokers
from meterbook.ingest.deliveries.from_brokers import Consumed, OffsetRange
from meterbook.integrations.kafka import Topic
from meterbook.integrations.kafka.client import TopicClient

_WAIT, _BETWEEN_ROUNDS, _AFTER_AN_OUTAGE = 0.2, 2, 2  # seconds
_WORTH_A_WORKER = 500  # messages in a batch
_Error = kafka.KafkaError


def consume(
    log: Log, topic: Topic, until_end: bool, batch: int, stop: Event, warn: Callable[[str], None]
) -> Consumed:
    with closing(TopicClient(topic)) as client, closing(_Member(log, client, warn)) as member:
        return member.run(until_end, batch, stop)


class _Member:
    def __init__(self, log: Log, client: TopicClient, warn: Callable[[str], None]) -> None:
        self._log, self._client, self._warn = log, client, warn
        self._known_as, self._consumer, self._tally = (
            client.topic.known_as,
            client.consumer,
            Consumed(),
        )
        # One batch is committed while the next is read. Its offsets are compared and swapped, so
        # none can be stored on top of one that failed.
        self._committer, self._worker = ThreadPoolExecutor(1), Worker()
        self._committing: Future[set[int]] | None = None
        self._own: set[int] = set()
        # Where each partition that is being read stands. One that is not here is paused.
        self._next: dict[int, int] = {}
        self._told: set[str] = set()
        self._joined = False

    def close(self) -> None:
        self._committer.shutdown()
        self._worker.close()

    def run(self, until_end: bool, batch: int, stop: Event) -> Consumed:
        known = self._client.declare(self._log)
        ends = {number: self._client.kept(number).stop for number in known}
        self._consumer.subscribe(
            [self._client.topic.name],
            on_assign=self._assigned,
            on_revoke=self._revoked,
            on_lost=self._revoked,
        )
        due = 0.0
        while not stop.is_set():
            try:
                self._take(self._consumer.consume(batch, _WAIT))
                has_all = all(at >= ends.get(number, 0) for number, at in self._next.items())
                if time.monotonic() >= due or (until_end and self._next and has_all):
                    known, due = self._round(), time.monotonic() + _BETWEEN_ROUNDS
                    if (
                        until_end
                        and self._joined
                        and all(_is_done(known[n], ends[n]) for n in ends)
                    ):
                        break
            except Unavailable as error:
                if until_end:
                    raise
                self._warn(f"{error}; trying again")
                self._pause(self._own)
                due = 0.0
                stop.wait(_AFTER_AN_OUTAGE)
        self._settle()
        if self._next:
            self._client.mirror(self._next)
        self._tally.lost = [partition.loss for partition in known.values() if partition.loss]
        return self._tally

    def _assigned(self, _: Any, given: list[kafka.TopicPartition]) -> None:
        self._own |= (numbers := {partition.partition for partition in given})
        self._joined = True
        with suppress(Unavailable):  # they are then not read, until a round starts them
            known = self._client.declare(self._log)
            self._next |= {number: known[number].next for number in numbers}
        self._start(numbers)

    def _start(self, numbers: Collection[int]) -> None:
        """Fetch from where `_next` says. After an error, a seek would not start fetching again."""
        settings = self._client.topic.settings
        is_incremental = settings.get("group.protocol") == "consumer" or (
            "cooperative" in settings.get("partition.assignment.strategy", "")
        )
        places = [
            self._client.at(number, self._next.get(number, kafka.OFFSET_END))
            for number in (numbers if is_incremental else self._own)
        ]
        if is_incremental:
            held = [
                partition
                for partition in self._consumer.assignment()
                if partition.partition in numbers
            ]
            self._consumer.incremental_unassign(held)
            self._consumer.incremental_assign(places)
        else:
            self._consumer.assign(places)
        self._consumer.resume(
            [partition for partition in places if partition.partition in self._next]
        )

    def _revoked(self, _: Any, taken: list[kafka.TopicPartition]) -> None:
        if self._committing:
            wait([self._committing])  # or the next owner would start from before it
        for partition in taken:
            self._own.discard(partition.partition)
            self._next.pop(partition.partition, None)

    def _pause(self, numbers: Collection[int]) -> None:
        for number in numbers:
            self._next.pop(number, None)
        self._consumer.pause([self._client.at(number) for number in numbers])

    def _take(self, arrived: Sequence[Any]) -> None:
        offset_ranges = {n: OffsetRange(n, at, at) for n, at in self._next.items()}
        broken = set()
        for message in arrived:
            offset_range, error = offset_ranges.get(number := message.partition()), message.error()
            if error and error.code() != _Error._PARTITION_EOF:
                self._tell(error)
                broken |= {number} & self._own
            elif (
                offset_range
                and number not in broken
                and (offset := message.offset()) >= offset_range.stop
            ):
                offset_range.stop = offset if error else offset + 1
                if not error:
                    offset_range.messages.append(message)
        moved = [
            offset_range
            for offset_range in offset_ranges.values()
            if offset_range.stop > offset_range.start
        ]
        worker = self._worker if len(arrived) >= _WORTH_A_WORKER and CORES > 1 else None
        batch = from_brokers.validated(moved, self._log.now(), worker) if moved else ()
        self._next |= {offset_range.partition: offset_range.stop for offset_range in moved}
        self._settle()
        if batch:
            self._committing = self._committer.submit(
                from_brokers.commit, self._log, self._known_as, batch, self._tally
            )
        if broken:
            self._pause(broken)

    def _settle(self) -> None:
        """Wait for the commit that is under way, and raise what it did."""
        committing, self._committing = self._committing, None
        if committing and (stale := committing.result() & self._own):
            self._pause(stale)

    def _tell(self, error: kafka.KafkaError) -> None:
        denied = _Error.TOPIC_AUTHORIZATION_FAILED, _Error.GROUP_AUTHORIZATION_FAILED
        if error.fatal() or error.code() in denied:
            raise Refused(f"Kafka will not go on: {error.str()}")
        if error.code() != _Error._AUTO_OFFSET_RESET:  # the next round says that in plain words
            self._warn(f"Kafka: {error.str()}")

    def _round(self) -> dict[int, Partition]:
        """Look for losses and ends, and read again from the books' offset where reading stopped."""
        self._settle()
        asked_at, known = self._log.now(), self._client.declare(self._log)
        kept = {number: self._client.kept(number) for number in self._own}
        for number, offsets in kept.items():
            at = self._next.get(number, known[number].next)
            is_whole = offsets.start <= at <= offsets.stop and not known[number].loss
            if not (is_whole or partitions.check_kept(self._log, self._known_as, number, offsets)):
                self._pause([number])
            elif number not in self._next:
                self._next[number] = known[number].next
                self._start([number])
        ends = {number: offsets.stop for number, offsets in kept.items()}
        partitions.found_ends(self._log, self._known_as, ends, asked_at)
        if self._next:
            self._client.mirror(self._next)
        with self._log.database.read() as tx:
            known = partitions.of_topic(tx, self._known_as)
        for loss in {known[number].loss or "" for number in self._own} - {"", *self._told}:
            self._told.add(loss)
            self._warn(loss)
        return known


def _is_done(partition: Partition, end: int) -> bool:
    return partition.next >= end or partition.lost_to is not None
