"""One member of a Pulsar subscription.

The subscription says who reads a partition, and keeps Pulsar from dropping what the books lack.
Messages come through a reader, which starts where the books say. Pulsar's ids have gaps, so a loss
cannot be counted. Instead the last message that was stored is left unacknowledged: while Pulsar has
that one, it has every later one.
"""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import pulsar

from meterbook.events.store.chain import Log
from meterbook.events.topics import Partition
from meterbook.ingest.deliveries.from_brokers import OffsetRange
from meterbook.integrations.brokers import Topic
from meterbook.integrations.brokers.subscription import Cursor, Finding, declared
from meterbook.integrations.pulsar.client import (
    Place,
    TopicClient,
    decoded,
    id_of,
    identity,
    place_of,
)

_BETWEEN_LOOKS = 0.02  # seconds


class PulsarSubscription:
    def __init__(self, topic: Topic, warn: Callable[[str], None]) -> None:
        self._client, self._warn = TopicClient(topic), warn
        self.own: set[int] = set()
        self.cursors: dict[int, Cursor] = {}
        self._consumers: dict[int, Any] = {}
        self._readers: dict[int, Any] = {}
        self._is_standing_by = False

    def close(self) -> None:
        for number in set(self.own):
            self._leave(number)
        self._client.close()

    def declare(self, log: Log) -> dict[int, Partition]:
        origin, numbers = self._client.layout()
        return declared(log, self._client.topic, origin, numbers, lambda _: 0)

    def join(self, numbers: Collection[int], before_revoking: Callable[[], object]) -> bool:
        for number in numbers:
            if number in self.own and not self._consumers[number].is_connected():
                self._leave(number)  # another member may have it by now
            self._claim(number)
        if not (self.own or self._is_standing_by):
            self._warn(f"another consumer has the subscription {self._client.topic.group}; waiting")
        self._is_standing_by = not self.own
        return True

    def _claim(self, number: int) -> None:
        if number not in self.own and (consumer := self._client.subscribe(number)):
            self._consumers[number] = consumer
            self.own.add(number)

    def _leave(self, number: int) -> None:
        self.pause([number])
        self.own.remove(number)
        with suppress(pulsar.PulsarException):
            self._consumers.pop(number).close()

    def goal(self, number: int) -> Callable[[Cursor], bool]:
        self._claim(number)
        end = self._newest(number)
        return lambda cursor: not end or (cursor.last is not None and cursor.last.place >= end)

    def _newest(self, number: int) -> Place | None:
        if number not in self.own:
            message = self._client.message_at(number, pulsar.MessageId.latest)
            return None if message is None else place_of(message.message_id())
        with self._client.asking():
            newest = self._consumers[number].get_last_message_id()
        return place_of(newest) if newest.entry_id() >= 0 else None

    def inspect(self, partition: Partition) -> Finding:
        number, last = partition.number, partition.last
        if partition.loss:
            return Finding(lost_to=partition.next)
        newest = self._newest(number)
        if not last:
            return Finding(at_end=not newest)
        # While a partition is being read and has more, `read` is what notices a loss.
        is_in_doubt = number not in self.cursors or not newest or newest < last.place
        if is_in_doubt and not self._client.has(number, last):
            return Finding(lost_to=partition.next)
        return Finding(at_end=newest == last.place)

    def start(self, stored: Collection[Partition]) -> None:
        for partition in stored:
            start = id_of(partition.last) if partition.last else pulsar.MessageId.earliest
            self._readers[partition.number] = self._client.reader(partition.number, start)
            self.cursors[partition.number] = Cursor(partition.next, partition.last)

    def pause(self, numbers: Collection[int]) -> None:
        for number in self.cursors.keys() & numbers:
            del self.cursors[number]
            with suppress(pulsar.PulsarException):
                self._readers.pop(number).close()

    def read(self, most: int, wait: float) -> list[OffsetRange]:
        deadline, moved = time.monotonic() + wait, list[OffsetRange]()
        while not moved and time.monotonic() < deadline:
            time.sleep(_BETWEEN_LOOKS)
            room = most
            for number in list(self.cursors):
                if room and (offset_range := self._read(number, room)):
                    moved.append(offset_range)
                    room -= len(offset_range.messages)
        return moved

    def _read(self, number: int, most: int) -> OffsetRange | None:
        # It goes to the back of the line, so that a busy partition cannot starve the others.
        cursor = self.cursors[number] = self.cursors.pop(number)
        reader, taken = self._readers[number], list[Any]()
        at = cursor.last.place if cursor.last else None
        with self._client.asking():
            while len(taken) < most:
                try:
                    message = reader.read_next(0)
                except pulsar.Timeout:
                    break
                place = place_of(message.message_id())
                if at and place <= at:
                    continue
                # Pulsar drops whole ledgers, and moves a reader past them without a word.
                if at and place[0] != at[0]:
                    last = identity(taken[-1]) if taken else cursor.last
                    if last and not self._client.has(number, last):
                        self.pause([number])
                        break
                taken.append(message)
                at = place
        if not taken:
            return None
        start, cursor.next, cursor.last = cursor.next, cursor.next + len(taken), identity(taken[-1])
        messages = [decoded(offset, message) for offset, message in enumerate(taken, start)]
        return OffsetRange(number, start, cursor.next, [*messages], cursor.last)

    def acknowledge(self, stored: Collection[Partition]) -> None:
        for partition in stored:
            if partition.last:
                ledger, entry, _ = partition.last.place
                with suppress(pulsar.PulsarException):
                    before = pulsar.MessageId(-1, ledger, entry - 1, -1)
                    self._consumers[partition.number].acknowledge_cumulative(before)
