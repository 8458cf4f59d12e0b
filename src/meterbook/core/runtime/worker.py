"""Another process, for work that would hold the interpreter's lock.

It is a plain subprocess: multiprocessing would import the caller's main module again, and its
workers can outlive a parent that is killed. This one ends as soon as its input does.
"""

import gc
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import LifoQueue, SimpleQueue
from subprocess import DEVNULL, PIPE, Popen
from threading import Lock, Thread
from traceback import format_exc
from typing import Any, BinaryIO, TypeVar

from meterbook.core.errors import Unavailable

T = TypeVar("T")


class WorkerDied(Unavailable):
    """The process ended before it answered."""


class Worker:
    """One call at a time. The process starts with the first, and again after it has ended."""

    def __init__(self) -> None:
        self._process: Any = None
        self._closed, self._lock = False, Lock()

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def call(self, work: Callable[[], T]) -> T:
        """`work` is pickled, and so is what it returns or raises."""
        with self._lock:
            if self._closed:
                raise Unavailable("the program is stopping")
            process = self._process = self._process or self._start()
        try:
            pickle.dump(work, process.stdin)
            process.stdin.flush()
            answer: tuple[T, Exception | None] = pickle.load(process.stdout)
        except (EOFError, ConnectionError, pickle.UnpicklingError) as error:
            self.end_process()
            raise WorkerDied("a helper process died; it may have run out of memory") from error
        except BaseException:
            self.end_process()  # or the next call would read what is left of this one
            raise
        result, failure = answer
        if failure:
            raise failure
        return result

    def _start(self) -> Any:
        return Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            pipesize=1 << 20,
        )

    def end_process(self) -> None:
        with self._lock:
            process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()

    def close(self) -> None:
        """Any thread may do this, and a call in progress then fails."""
        self._closed = True
        self.end_process()


class Workers:
    """Workers that threads share. The last one used is lent first, so that few processes start."""

    def __init__(self, count: int) -> None:
        self._all, self._idle = [Worker() for _ in range(count)], LifoQueue[Worker]()
        for worker in self._all:
            self._idle.put(worker)

    @contextmanager
    def lend(self) -> Iterator[Worker]:
        worker = self._idle.get()
        try:
            yield worker
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self._all:
            worker.close()


def serve(requests: BinaryIO, answers: BinaryIO) -> None:
    # Its parent says when it ends, although a terminal or a service manager signals both.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    gc.set_threshold(100_000)  # reading events makes many objects at once, and next to no cycles
    calls = SimpleQueue[Callable[[], object]]()
    Thread(target=_listen, args=[requests, calls], daemon=True).start()
    while True:
        pickle.dump(_outcome(calls.get()), answers, protocol=5)
        answers.flush()


def _listen(requests: BinaryIO, calls: SimpleQueue[Callable[[], object]]) -> None:
    """On a thread of its own, so that the process ends with its parent even while it works."""
    try:
        while True:
            calls.put(pickle.load(requests))
    finally:
        os._exit(0)


def _outcome(work: Callable[[], object]) -> tuple[object, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        error.add_note(format_exc())  # a traceback is not pickled
        return None, error


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "wb") as to_parent:
        os.dup2(2, 1)  # or whatever a library prints would be read as an answer
        serve(sys.stdin.buffer, to_parent)
