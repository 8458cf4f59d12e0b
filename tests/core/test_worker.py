import os
from contextlib import closing
from functools import partial

import pytest

from meterbook import InvalidTerms, Unavailable
from meterbook.core.runtime.worker import Worker, WorkerDied


def test_a_worker_outlasts_errors_stray_output_and_its_own_death():
    with closing(Worker()) as worker:
        first = worker.call(os.getpid)
        with pytest.raises(ValueError, match="invalid literal"):
            worker.call(partial(int, "ten"))
        assert worker.call(partial(InvalidTerms, ["a", "b"])).problems == ("a", "b")
        assert worker.call(partial(print, "progress: 50%", flush=True)) is None
        assert worker.call(os.getpid) == first
        with pytest.raises(WorkerDied):
            worker.call(partial(os._exit, 1))
        assert worker.call(os.getpid) != first
    with pytest.raises(Unavailable, match="stopping"):
        worker.call(os.getpid)
