"""What makes the SDK safe across threads and forks."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import RLock
from weakref import WeakSet

_links: "WeakSet[Link]" = WeakSet()
_registry = RLock()
_paused: list[tuple["Link", bool]] = []
_steps: "WeakSet[Step]" = WeakSet()
_held_back: list["Step"] = []
_LONGEST_WAIT_TO_FORK_SECONDS = 1


class Step:
    """A fork waits for work inside it, whose libraries may hold locks that a child could never get.

    It waits only briefly: work that takes longer is waiting for the network, and holds none.
    """

    def __init__(self) -> None:
        self._lock = RLock()
        with _registry:
            _steps.add(self)

    def __enter__(self) -> None:
        with _registry:  # so that a fork which is waiting goes first
            self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


class Link:
    """One connection, opened when it is needed with the `setup` script."""

    def __init__(self, path: Path, setup: str, wait_seconds: float) -> None:
        self._path, self._setup, self._wait_seconds = path, setup, wait_seconds
        self._lock = RLock()
        self._connection: sqlite3.Connection | None = None
        with _registry:
            _links.add(self)

    @contextmanager
    def use(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            yield self.open()

    def open(self) -> sqlite3.Connection:
        with self._lock:
            if self._connection is None:
                connection = sqlite3.connect(
                    self._path,
                    timeout=self._wait_seconds,
                    isolation_level=None,
                    check_same_thread=False,
                )
                try:
                    connection.executescript(self._setup)
                except BaseException:
                    connection.close()
                    raise
                self._connection = connection
            return self._connection

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
                self._connection = None


def _before_fork() -> None:
    _registry.acquire()
    wait = _LONGEST_WAIT_TO_FORK_SECONDS
    _held_back.extend(step for step in list(_steps) if step._lock.acquire(timeout=wait))
    # A connection that crosses a fork would claim locks that the child does not hold.
    for link in list(_links):
        link._lock.acquire()
        _paused.append((link, link._connection is not None))
        link.close()


def _after_fork(reopen: bool) -> None:
    paused, _paused[:] = list(_paused), []
    for link, _ in paused:
        link._lock.release()
    while _held_back:
        _held_back.pop()._lock.release()
    _registry.release()
    for link, was_open in paused:
        if reopen and was_open:
            link.open()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(reopen=True),
        after_in_child=lambda: _after_fork(reopen=False),
    )
