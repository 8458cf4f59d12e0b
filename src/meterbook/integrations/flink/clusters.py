"""Where the job runs: in a mini-cluster that is a child of this process, or on a Flink cluster."""

import fcntl
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import IO, Any
from urllib.parse import urlsplit

import httpx
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from meterbook.core import codec
from meterbook.core.errors import Refused, Unavailable
from meterbook.integrations.flink import settings
from meterbook.integrations.flink.building import Built, program

_ENDED = {"FINISHED", "CANCELED", "FAILED"}
_LONGEST_WAIT_SECONDS, _LONGEST_STOP_SECONDS = 60, 600
_JAVA = [
    "-XX:+UseParallelGC",
    "-XX:+ExitOnOutOfMemoryError",
    "-XX:-UsePerfData",
    "--add-opens=java.base/java.util=ALL-UNNAMED",
    "--add-opens=java.base/java.lang=ALL-UNNAMED",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=error",
    # It says why a task has failed.
    "-Dorg.slf4j.simpleLogger.log.org.apache.flink.runtime.taskmanager.Task=warn",
]


class Spec(Struct, frozen=True, rename="camel"):
    """Spec.java explains it."""

    archive: str
    relay: str
    offsets: Mapping[str, Mapping[int, int]]
    commits: int
    keep_keys_micros: int
    flink: Mapping[str, str]
    kafka: Mapping[str, str] = {}

    def line(self, more: Mapping[str, str]) -> bytes:
        every, mark = {**more, **self.flink}, settings.KAFKA
        kafka = {k.removeprefix(mark): value for k, value in every.items() if k.startswith(mark)}
        flink = {key: value for key, value in every.items() if not key.startswith(mark)}
        return msgspec.json.encode(replace(self, flink=flink, kafka=kafka)) + b"\n"


def _java(built: Built, environment: Mapping[str, str], *options: str, **how: Any) -> Any:
    classes = os.pathsep.join([f"{built.lib}/*", built.jar])
    return subprocess.Popen(
        [program("java"), *_JAVA, *options, "-cp", classes, "meterbook.Job"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, **environment, "FLINK_PLUGINS_DIR": built.plugins},
        start_new_session=True,  # or Ctrl-C would end it before its savepoint
        **how,
    )


class MiniCluster:
    def __init__(self, built: Built, environment: Mapping[str, str], name: str) -> None:
        self._built, self._environment, self._process = built, environment, None
        self._folder = Path(built.lib).parents[1] / name  # RocksDB's files, while the job runs
        self._lock: IO[str] = self._folder.with_suffix(".lock").open("w")

    def claim(self, stop: Event, tell: Callable[[str], None]) -> None:
        """One whose parent was killed is taking its savepoint, so this waits for it."""
        for turn in range(_LONGEST_WAIT_SECONDS * 4):
            with suppress(BlockingIOError):
                return fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not turn:
                tell("Another mini-cluster has the job. Waiting a minute for it to stop.")
            if stop.wait(0.25):
                break
        raise Refused("another `meterbook flink run` on this machine is running the job")

    def start(self, spec: Spec, parallelism: int) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        options = f"-Xmx{512 + 256 * parallelism}m", f"-Djava.io.tmpdir={self._folder}"
        process = _java(self._built, self._environment, *options, pass_fds=[self._lock.fileno()])
        self._process = process
        process.stdin.write(spec.line(settings.for_mini_cluster(parallelism, self._environment)))
        process.stdin.flush()

    def check(self) -> None:
        if self._process and self._process.poll() is not None:
            cause = self._process.stdout.read().decode(errors="replace").strip()
            raise Refused(f"the Flink job has ended: {cause or 'its process was killed'}")

    def stop(self) -> None:
        """The job takes a savepoint when its input ends. If it cannot, its checkpoint stays."""
        process, self._process = self._process, None
        if process:
            with process, suppress(subprocess.TimeoutExpired):
                try:
                    process.communicate(timeout=_LONGEST_STOP_SECONDS)
                finally:
                    process.kill()
            shutil.rmtree(self._folder, ignore_errors=True)

    def close(self) -> None:
        with self._lock:
            self.stop()


class Cluster:
    """Of the user's own, by the address of its REST API."""

    def __init__(self, address: str, name: str) -> None:
        self._address, self._name = address if "://" in address else f"http://{address}", name
        try:
            parts = urlsplit(self._address)
            self._host, self._port = parts.hostname, parts.port or 8081
        except ValueError:
            self._host = None
        if not (self._host and parts.scheme == "http"):
            raise Refused("give the cluster's REST API as HOST:PORT, as in jobmanager:8081")

    def _call(self, method: str, path: str, body: object = None) -> Any:
        try:
            url = f"{self._address.rstrip('/')}/{path}"
            answer = httpx.request(method, url, json=body, timeout=30, trust_env=False)
            return answer.raise_for_status().json()
        except (httpx.HTTPError, ValueError) as error:
            raise Unavailable(f"Flink at {self._address} cannot be used: {error}") from None

    def _jobs(self) -> list[Any]:
        jobs = self._call("GET", "jobs/overview")["jobs"]
        return [job for job in jobs if job["name"] == self._name]

    def _running(self) -> str | None:
        return next((job["jid"] for job in self._jobs() if job["state"] not in _ENDED), None)

    def is_running(self) -> bool:
        return self._running() is not None

    def submit(
        self, spec: Spec, built: Built, environment: Mapping[str, str], latest_state: str | None
    ) -> None:
        jobs = self._jobs()
        if any(job["state"] not in _ENDED for job in jobs):
            return
        where = {
            # Two commands that start together then submit one job, and Flink takes it once.
            "$internal.pipeline.job-id": codec.checksum(self._name, latest_state, len(jobs))[:32],
            "execution.target": "remote",
            "rest.address": str(self._host),
            "rest.port": str(self._port),
            "pipeline.jars": Path(built.jar).as_uri(),
        }
        with _java(built, environment) as process:
            cause, _ = process.communicate(spec.line(where))
        if process.returncode and not self.is_running():
            raise Refused(
                f"Flink at {self._address} did not take the job: {cause.decode().strip()}"
            )

    def check(self) -> None:
        if not self._running():
            last = max(self._jobs(), key=lambda job: job["start-time"], default=None)
            failed = last and self._call("GET", f"jobs/{last['jid']}/exceptions")
            entries = failed["exceptionHistory"]["entries"] if failed else []
            causes = [line for its in entries[:1] for line in its["stacktrace"].splitlines()]
            cause = [line.partition(": ")[2] for line in causes if line.startswith("Caused by")]
            raise Refused(": ".join([f"the job no longer runs at {self._address}", *cause[-1:]]))

    def stop(self, savepoints: str) -> str:
        """Gives the savepoint's address."""
        if not (job := self._running()):
            raise Refused(f"the job does not run at {self._address}")
        asked = {"targetDirectory": savepoints, "formatType": "NATIVE", "drain": False}
        request = self._call("POST", f"jobs/{job}/stop", asked)["request-id"]
        while not (done := self._call("GET", f"jobs/{job}/savepoints/{request}").get("operation")):
            time.sleep(0.5)
        if "location" not in done:
            cause = done["failure-cause"]["stack-trace"].partition("\n")[0]
            raise Unavailable(f"Flink could not take a savepoint: {cause}")
        return str(done["location"])
