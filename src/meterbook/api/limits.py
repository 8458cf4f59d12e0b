"""What keeps one sender, or one stuck writer, from stalling a server's other requests."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from msgspec import Struct

from meterbook.core.errors import MeterbookError, Unavailable

T = TypeVar("T")
P = ParamSpec("P")

# For the write lock: a request that changes the books, and a GET that only notes what it showed.
WRITE_WAIT_SECONDS, READ_WAIT_SECONDS = 20, 3
LONGEST_WAIT_SECONDS = 25
_THREADS = 8
_SHARE = 3  # a holder may have this many times what it leaves free

# Whether the request in hand changes the books.
writing = ContextVar("writing", default=False)


class Busy(MeterbookError):
    """The server has too much waiting. Nothing was stored."""


class Room:
    """A budget that requests draw on while they wait. Each holder must leave some for others."""

    def __init__(self, most: int) -> None:
        self.most, self.used, self._held = most, 0, Counter[str]()

    def taken(self, amount: int, holder: str) -> "_Taken":
        """It is given back when the block ends."""
        if self._held[holder] + amount > _SHARE * (self.most - self.used - amount):
            raise Busy("the server has too much waiting; send this again shortly")
        return _Taken(self, amount, holder)

    def add(self, amount: int, holder: str) -> None:
        self.used += amount
        self._held[holder] += amount


class _Taken(Struct, gc=False):
    room: Room
    amount: int
    holder: str

    def __enter__(self) -> None:
        self.room.add(self.amount, self.holder)

    def __exit__(self, *_: object) -> None:
        self.room.add(-self.amount, self.holder)


class Threads(ThreadPoolExecutor):
    """Requests that write get threads of their own, since they may all be waiting for the lock."""

    def __init__(self) -> None:
        super().__init__(_THREADS, "reader")
        self._writers = ThreadPoolExecutor(_THREADS, "writer")

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        if writing.get():
            return self._writers.submit(fn, *args, **kwargs)
        return super().submit(fn, *args, **kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._writers.shutdown(wait, cancel_futures=cancel_futures)
        super().shutdown(wait, cancel_futures=cancel_futures)


@asynccontextmanager
async def in_time() -> AsyncIterator[None]:
    """For work that is safe to repeat, since what is abandoned here may still be committed."""
    try:
        async with asyncio.timeout(LONGEST_WAIT_SECONDS):
            yield
    except TimeoutError:
        raise Unavailable(f"the database gave no answer in {LONGEST_WAIT_SECONDS} s") from None
