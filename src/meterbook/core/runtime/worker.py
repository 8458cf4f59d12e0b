"""Another process, for work that would hold the interpreter's lock.

It is a plain subprocess: multiprocessing would import the caller's main module again, and its
workers can outlive a parent that is killed. This one ends as soon as its input does.
"""

import gc
import os
import pickle
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from subprocess import DEVNULL, PIPE, Popen
from typing import Any, TypeVar

from meterbook.core.errors import Unavailable

T = TypeVar("T")


class Worker:
    """One call at a time. The process starts with the first, and again after it has died."""

    def __init__(self) -> None:
        self._process: Any = None

    def call(self, work: Callable[[], T]) -> T:
        """`work` and its result are pickled."""
        self._process = self._process or Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            pipesize=1 << 20,
        )
        try:
            pickle.dump(work, self._process.stdin)
            self._process.stdin.flush()
            answer: T = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError) as error:
            self.close()
            raise Unavailable("a process that was helping to read events has died") from error
        return answer

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()


def _serve() -> None:
    # Its parent says when it ends, although a terminal or a service manager signals both.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    gc.set_threshold(100_000)  # reading events makes many objects at once, and next to no cycles
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        work = pickle.load(sys.stdin.buffer)
        pickle.dump(work(), sys.stdout.buffer, protocol=5)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
