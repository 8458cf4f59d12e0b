"""Overlaps work that releases the interpreter's lock: Arrow, hashing, and waiting on others."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

CORES = min(os.cpu_count() or 1, 6)


def in_order(work: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """Like `map`, on threads, and never more than a few items ahead."""
    running: deque[Future[R]] = deque()
    with ThreadPoolExecutor(CORES) as pool:
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) > 2 * CORES:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
