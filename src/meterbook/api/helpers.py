"""Helper processes for heavy work. On a thread it would hold up every request that comes."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import cache
from threading import Lock, Thread
from typing import TypeVar
from weakref import WeakSet

from msgspec import Struct

from meterbook.books import Books
from meterbook.errors import Unavailable
from meterbook.instants import Clock

T = TypeVar("T")

_pools: WeakSet[ProcessPoolExecutor] = WeakSet()


class Whereabouts(Struct, frozen=True):
    """Enough for another process to open the same books."""

    location: str
    clock: Clock

    def open(self, actor: str) -> Books:
        return Books(self.location, clock=self.clock, actor=actor, create=False)


class Helpers:
    def __init__(self, where: Whereabouts, most: int) -> None:
        self._where, self._most, self._lock = where, most, Lock()
        self._pool = self._new_pool()

    def start(self, actor: str, work: Callable[[Books], T]) -> Future[T]:
        """`work` is pickled. If its process dies, the result is BrokenProcessPool."""
        with self._lock:
            with suppress(BrokenProcessPool):
                return self._pool.submit(_do, self._where, actor, work)
            self._pool = self._new_pool()
            return self._pool.submit(_do, self._where, actor, work)

    def _new_pool(self) -> ProcessPoolExecutor:
        pool = ProcessPoolExecutor(self._most, multiprocessing.get_context("spawn"), _begin)
        _pools.add(pool)
        return pool


def outcome(work: Future[T]) -> T:
    try:
        return work.result()
    except BrokenProcessPool:
        raise Unavailable("the helper process died; it may have run out of memory") from None


def end_all() -> None:
    """Any work on the books can be killed, and done again."""
    for helper in multiprocessing.active_children():
        helper.kill()
    for pool in list(_pools):
        pool.shutdown(cancel_futures=True)


def _begin() -> None:
    # The server says when a helper ends, although a service manager signals them all.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    if hasattr(os, "nice"):
        os.nice(10)  # taking events comes first
    Thread(target=_end_with_server, daemon=True).start()


def _end_with_server() -> None:
    if server := multiprocessing.parent_process():
        server.join()
        os._exit(1)


@cache
def _books(where: Whereabouts) -> Books:
    return where.open("server")


def _do(where: Whereabouts, actor: str, work: Callable[[Books], T]) -> T:
    return work(_books(where).acting_as(actor))
