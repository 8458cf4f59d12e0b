"""Helper processes for heavy work. On a thread it would hold up every request that comes.

These are pools from `multiprocessing`. The library cannot use them, because they import the
caller's main module again; it has `core.runtime.worker` instead.
"""

import asyncio
import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import cache, partial
from threading import RLock, Thread
from time import monotonic
from typing import Any, Concatenate, ParamSpec, TypeVar
from weakref import WeakSet

from msgspec import Struct

from meterbook.api.limits import WRITE_WAIT_SECONDS, Room
from meterbook.books import Books
from meterbook.core.errors import Unavailable
from meterbook.core.instants import Clock
from meterbook.core.runtime import temporary
from meterbook.storage.database import Database, Writer

T = TypeVar("T")
P = ParamSpec("P")

_MOST_WAITING = 64
_LONG_SECONDS = 8
_PROCESSES = multiprocessing.get_context("spawn")
_pools: WeakSet[ProcessPoolExecutor] = WeakSet()


class Whereabouts(Struct, frozen=True):
    """Enough for another process to open the same books."""

    location: str
    clock: Clock
    patience: float = WRITE_WAIT_SECONDS

    def open(self, actor: str) -> Books:
        database = Database(self.location, Writer("meterbook serve", self.patience))
        return Books(database, clock=self.clock, actor=actor, create=False)


class Helpers:
    def __init__(self, where: Whereabouts, most: int) -> None:
        self._where, self._most, self._lock = where, most, RLock()
        self._pool, self._waiting = self._new_pool(), Room(_MOST_WAITING)

    def start(self, actor: str, work: Callable[[Books], T]) -> Future[T]:
        """`work` is pickled. If its process dies, the result is BrokenProcessPool."""
        with self._lock:
            try:
                started = self._pool.submit(_do, self._where, actor, work)
            except BrokenProcessPool:
                self._pool = self._new_pool()
                started = self._pool.submit(_do, self._where, actor, work)
            started.add_done_callback(
                partial(self._retire_after_long_work, self._pool, monotonic())
            )
        return started

    def _retire_after_long_work(self, pool: ProcessPoolExecutor, since: float, _: object) -> None:
        """Only a process that ends gives back all the memory that a large job took."""
        with self._lock:
            if monotonic() - since > _LONG_SECONDS and pool is self._pool:
                self._pool = self._new_pool()
                pool.shutdown(wait=False)

    async def call(
        self,
        actor: str,
        work: Callable[Concatenate[Books, P], T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        with self._waiting.taken(1, actor):
            started = self.start(actor, partial(_on, work, args, kwargs))
            with suppress(Exception):
                await asyncio.wrap_future(started)
            return outcome(started)

    def _new_pool(self) -> ProcessPoolExecutor:
        pool = ProcessPoolExecutor(self._most, _PROCESSES, _begin)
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
    temporary.remove_abandoned()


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


def _on(work: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any], books: Books) -> T:
    return work(books, *args, **kwargs)
