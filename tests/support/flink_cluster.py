"""A Flink cluster of one jobmanager and one taskmanager, each a process, on loopback."""

import subprocess
from pathlib import Path

import httpx

from java_servers import classpath, free_ports
from served import eventually

_RUNTIME = "org.apache.flink.runtime"
_MAINS = {
    "jobmanager": f"{_RUNTIME}.entrypoint.StandaloneSessionClusterEntrypoint",
    "taskmanager": f"{_RUNTIME}.taskexecutor.TaskManagerRunner",
}
_HOSTS = [
    *("rest.address", "rest.bind-address", "jobmanager.rpc.address", "jobmanager.bind-host"),
    *("taskmanager.host", "taskmanager.bind-host"),
]
# Flink's start scripts would work these out.
_MEMORY = {
    "task.heap.size": "256m",
    "task.off-heap.size": "64m",
    "framework.heap.size": "128m",
    "framework.off-heap.size": "128m",
    "managed.size": "256m",
    "network.min": "64m",
    "network.max": "64m",
    "jvm-metaspace.size": "256m",
    "jvm-overhead.min": "192m",
    "jvm-overhead.max": "192m",
}


class FlinkCluster:
    def __init__(self, folder):
        self._folder, self._processes = Path(folder), {}
        self._folder.mkdir()
        rest, rpc = free_ports(2)
        self.address = f"127.0.0.1:{rest}"
        settings = dict.fromkeys(_HOSTS, "127.0.0.1") | {
            "rest.port": rest,
            "jobmanager.rpc.port": rpc,
            "taskmanager.numberOfTaskSlots": 3,
            "taskmanager.cpu.cores": 1,
            "io.tmp.dirs": self._folder,
            "heartbeat.interval": "1s",
            **{f"taskmanager.memory.{key}": value for key, value in _MEMORY.items()},
        }
        lines = (f"{key}: {value}\n" for key, value in settings.items())
        (self._folder / "config.yaml").write_text("".join(lines))

    def __enter__(self):
        try:
            self.start(*_MAINS)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill(*self._processes)

    def start(self, *roles):
        java = ["java", "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]
        java += (f"--add-opens=java.base/java.{name}=ALL-UNNAMED" for name in ("util", "lang"))
        for role in roles:
            command = [*java, "-cp", classpath("flink_cluster"), _MAINS[role]]
            with (self._folder / f"{role}.log").open("a") as log:
                self._processes[role] = subprocess.Popen(
                    [*command, "--configDir", self._folder], stdout=log, stderr=log
                )

        def has_slots():
            for role in roles:
                assert self._processes[role].poll() is None, (
                    self._folder / f"{role}.log"
                ).read_text()
            return self.get("overview").get("slots-total")

        eventually(has_slots, 300)

    def kill(self, *roles):
        for role in roles:
            self._processes[role].kill()
            self._processes[role].wait()

    def get(self, path):
        try:
            return httpx.get(f"http://{self.address}/{path}", trust_env=False, timeout=30).json()
        except httpx.TransportError:
            return {}

    def slots_in_use(self):
        overview = self.get("overview")
        return overview["slots-total"] - overview["slots-available"]
