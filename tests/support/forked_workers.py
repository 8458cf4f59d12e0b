"""Helper processes that start at once, for servers that run inside a test.

A real one takes a second to import everything. `meterbook serve` still starts those in tests.
"""

import multiprocessing
from unittest.mock import patch

from meterbook.core.runtime import worker

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["meterbook.server.serving", "served", "alembic.command"])


def instead():
    """The workers that are made inside this block fork their processes."""
    return patch.object(worker, "Worker", _ForkedWorker)


class _ForkedWorker(worker.Worker):
    def _start(self):
        return _Process()


class _Process:
    """As much of `Popen` as a worker uses."""

    def __init__(self):
        self._ours, theirs = _FORKS.Pipe()
        self._process = _FORKS.Process(target=_serve, args=[theirs])
        with theirs:
            self._process.start()
        self.stdout, self.stdin = _as_files(self._ours)

    def kill(self):
        self._process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.join()
        with self._ours, self.stdout, self.stdin:
            pass


def _as_files(connection):
    return [open(connection.fileno(), mode, closefd=False) for mode in ("rb", "wb")]


def _serve(connection):
    worker.serve(*_as_files(connection))
