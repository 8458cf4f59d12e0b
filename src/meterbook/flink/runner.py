"""Hands jobs to a process in Flink's environment, which runs them here or on a cluster."""

import atexit
import json
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from threading import Lock
from urllib.parse import urlsplit

from meterbook.errors import Refused, Unavailable
from meterbook.flink import home
from meterbook.threads import CORES

_EVERYWHERE = {
    "table.local-time-zone": "UTC",
    # Or a view that several inserts read is planned, and run, once for each.
    "table.optimizer.reuse-optimize-block-with-digest-enabled": "true",
    "restart-strategy.type": "fixed-delay",
    "restart-strategy.fixed-delay.attempts": "10",
    "restart-strategy.fixed-delay.delay": "2 s",
}
# The mini-cluster reads no config.yaml, and would listen on every interface.
_HERE = {
    **dict.fromkeys(
        ["jobmanager.bind-host", "taskmanager.bind-host", "taskmanager.host", "rest.bind-address"],
        "127.0.0.1",
    ),
    "rest.address": "127.0.0.1",
    "restart-strategy.type": "none",
    "taskmanager.memory.managed.size": "1 gb",
    "taskmanager.memory.network.min": "256 mb",
    "taskmanager.memory.network.max": "256 mb",
}


def _configuration(settings: Mapping[str, str]) -> dict[str, str]:
    config = {
        **_EVERYWHERE,
        "parallelism.default": settings.get("METERBOOK_FLINK_PARALLELISM") or str(CORES),
    }
    if cluster := settings.get("METERBOOK_FLINK_CLUSTER"):
        try:
            address = urlsplit(f"//{cluster}")
            config |= {
                "rest.address": address.hostname or "",
                "rest.port": str(address.port or 8081),
            }
        except ValueError:
            raise Refused("METERBOOK_FLINK_CLUSTER must be the jobmanager's HOST:PORT") from None
        config["execution.target"] = "remote"
    else:
        config |= _HERE
    if jars := settings.get("METERBOOK_FLINK_JARS"):
        config["pipeline.jars"] = ";".join(
            one.absolute().as_uri() for one in sorted(Path(jars).glob("*.jar"))
        )
    return config


class Runner:
    """One job at a time."""

    def __init__(self) -> None:
        self._turn = Lock()
        self._process = subprocess.Popen(
            [home.python(), "-I", Path(__file__).with_name("submit.py")],
            env={**os.environ, "_python_worker_execution_mode": "process"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # so that Ctrl-C leaves it able to cancel its job
        )
        atexit.register(self.close)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def run(
        self, statements: Sequence[str], inserts: Sequence[str], config: Mapping[str, str]
    ) -> None:
        """Returns when the job has succeeded."""
        request = {
            "config": _configuration(os.environ) | dict(config),
            "statements": statements,
            "inserts": inserts,
        }
        with self._turn:
            try:
                print(json.dumps(request), file=self._process.stdin, flush=True)
                answer = self._process.stdout.readline() if self._process.stdout else ""
            except BaseException:
                self.close()  # or the next job would be given this one's answer
                raise
        if not answer:
            raise Unavailable("Flink's process has stopped")
        if failure := json.loads(answer):
            if "any factory for identifier 'kafka'" in failure:
                raise Refused(
                    "Flink needs its Kafka connector; name its folder in METERBOOK_FLINK_JARS"
                )
            causes = re.findall(r"^(?:Caused by)?: (.*)", failure, re.MULTILINE) or [failure]
            raise Unavailable(f"the Flink job failed: {causes[-1][:1_000]}")

    def close(self) -> None:
        if self._process.stdin:
            self._process.stdin.close()
        try:
            self._process.wait(30)
        except subprocess.TimeoutExpired:
            self._process.kill()
        if self._process.stdout:
            self._process.stdout.close()


_started = cache(Runner)


def shared() -> Runner:
    if not _started().is_alive:
        _started.cache_clear()
    return _started()
