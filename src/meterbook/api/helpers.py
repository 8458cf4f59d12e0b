"""Helper processes for heavy work. On a thread it would hold up every request that comes."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from time import monotonic, process_time
from typing import Any, Concatenate, ParamSpec, TypeVar

from msgspec import Struct

from meterbook.api.limits import WRITE_WAIT_SECONDS, Room, writing
from meterbook.books import Books
from meterbook.core.errors import Locked, Unavailable
from meterbook.core.instants import Clock
from meterbook.core.runtime import temporary
from meterbook.core.runtime.worker import Worker, Workers
from meterbook.storage.database import Database, Writer

T = TypeVar("T")
P = ParamSpec("P")

_MOST_WAITING = 64
_LONG_SECONDS = 8


class Whereabouts(Struct, frozen=True):
    """Enough for another process to open the same books."""

    location: str
    clock: Clock
    patience: float = WRITE_WAIT_SECONDS

    def open(self, actor: str) -> Books:
        database = Database(self.location, Writer("meterbook serve", self.patience))
        return Books(database, clock=self.clock, actor=actor, create=False)


class Helpers:
    def __init__(self, where: Whereabouts, most: int, keeps_state: bool = False) -> None:
        self._where, self._waiting, self._keeps_state = where, Room(_MOST_WAITING), keeps_state
        self._threads, self._workers = ThreadPoolExecutor(most, "helper"), Workers(most)
        self._last_locked_out = float("-inf"), ""  # when work last gave up on the lock, and why

    def start(self, actor: str, work: Callable[[Books], T]) -> Future[T]:
        """`work` is pickled."""
        task = partial(_do, self._where, actor, work)
        return self._threads.submit(self._run, task, monotonic(), writing.get())

    async def call(
        self,
        actor: str,
        work: Callable[Concatenate[Books, P], T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        with self._waiting.taken(1, actor):
            return await asyncio.wrap_future(self.start(actor, partial(_on, work, args, kwargs)))

    def _run(self, task: Callable[[], T], queued_at: float, writes: bool) -> T:
        locked_out_at, cause = self._last_locked_out
        if writes and locked_out_at > queued_at:  # writers in a queue share one wait
            raise Locked(cause)
        with self._workers.lend() as worker:
            started = monotonic()
            try:
                return worker.call(task)
            except Locked as error:
                self._last_locked_out = monotonic(), str(error)
                raise
            finally:
                # Only a process that ends gives back all the memory that a large job took.
                if monotonic() - started > _LONG_SECONDS and not self._keeps_state:
                    _end_unless_only_starved(worker)

    def close(self) -> None:
        """Any work on the books can be killed, and done again."""
        self._workers.close()
        self._threads.shutdown(cancel_futures=True)
        temporary.remove_abandoned()


def _end_unless_only_starved(worker: Worker) -> None:
    """On a busy machine a small job is slow too, and a new process would make the next one so."""
    with suppress(Unavailable):
        if worker.is_running and worker.call(process_time) > _LONG_SECONDS / 2:
            worker.end_process()


@cache
def _books(where: Whereabouts) -> Books:
    if hasattr(os, "nice"):
        os.nice(10)  # taking events comes first
    return where.open("server")


def _do(where: Whereabouts, actor: str, work: Callable[[Books], T]) -> T:
    return work(_books(where).acting_as(actor))


def _on(work: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any], books: Books) -> T:
    return work(books, *args, **kwargs)
