"""The stand-in for a spool where there is no disk. What it holds ends with the process."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from threading import RLock

from meterbook.client.spool import SpoolFull, new_producer


class MemorySpool:
    """It has the methods of `Spool`, and belongs to one client in one process."""

    def __init__(self, most_bytes: int) -> None:
        self.producer = new_producer()
        self._room, self._sent = most_bytes, 0
        self._events: deque[tuple[int, bytes]] = deque()
        self._lock = RLock()

    @property
    def is_producer(self) -> bool:
        """Not before its first event, so that a client which only checks never holds a close."""
        return self.counts()[1] > 0

    def add(self, make: Callable[[int], tuple[int, bytes]]) -> int:
        with self._lock:
            at, json = make(number := self.counts()[1] + 1)
            if len(json) > self._room:
                raise SpoolFull("the queue in memory is full")
            self._room -= len(json)
            self._events.append((at, json))
            return number

    def oldest(self, most: int, most_bytes: int) -> tuple[int, list[bytes]]:
        events, size = list[bytes](), 0
        with self._lock:
            for _, json in islice(self._events, most):
                if (size := size + len(json)) > most_bytes and events:
                    break
                events.append(json)
            return self._sent + 1, events

    def undelivered(self) -> list[bytes]:
        with self._lock:
            return [json for _, json in self._events]

    def acknowledge(self, through: int) -> None:
        with self._lock:
            while self._sent < through:
                self._room += len(self._events.popleft()[1])
                self._sent += 1

    def counts(self) -> tuple[int, int]:
        with self._lock:
            return self._sent, self._sent + len(self._events)

    def vouchable(self, now: Callable[[], int]) -> int:
        with self._lock:
            return min([now(), *(at - 1 for at, _ in self._events)])

    def set_aside(self, event: bytes) -> str:
        return "there is no spool to keep it in"

    def leaving(self) -> AbstractContextManager[bool]:
        return nullcontext(True)

    def turn_to_send(self) -> AbstractContextManager[bool]:
        return nullcontext(True)

    def sync(self) -> None:
        """Nothing here can outlive a power cut."""

    def join(self) -> None:
        """No other client shares it."""

    def close(self) -> None:
        """It holds no file open."""
