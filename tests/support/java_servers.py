"""Servers that Maven fetches, each in a JVM of its own."""

import hashlib
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from uuid import uuid4

_POMS = Path(__file__).parents[1] / "integrations"
_LIST_JARS = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:build-classpath"
# A small heap, and a JVM that starts quickly on few cores.
_SMALL = "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"


def classpath(name):
    """The jars of tests/integrations/NAME/pom.xml. Maven is asked once for each version of it."""
    pom = _POMS / name / "pom.xml"
    kept = pom.parent / "target" / hashlib.sha256(pom.read_bytes()).hexdigest()[:16]
    if not (kept.exists() and all(Path(jar).exists() for jar in kept.read_text().split(":"))):
        new = kept.with_name(uuid4().hex)
        fetch = ["mvn", "-B", "-q", "-f", pom, _LIST_JARS, f"-Dmdep.outputFile={new}"]
        subprocess.run(fetch, check=True)
        new.replace(kept)
    return kept.read_text()


def free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


class JavaServer:
    """A context manager. A subclass gives `start`, which may be called again after `kill`."""

    def __init__(self, folder, pom):
        self.folder, self.process = Path(folder), None
        self.folder.mkdir(parents=True, exist_ok=True)
        self.log = self.folder / "server.log"
        self._java = ["java", *_SMALL, "-Djava.net.preferIPv4Stack=true", "-cp", classpath(pom)]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def _run(self, *arguments):
        done = subprocess.run([*self._java, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def _launch(self, *arguments, is_ready):
        with self.log.open("w") as log:
            command = [*self._java, *arguments]
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        deadline = time.monotonic() + 300
        try:
            while not is_ready():
                is_starting = self.process.poll() is None and time.monotonic() < deadline
                assert is_starting, f"it did not start:\n{self.log.read_text()[-5_000:]}"
                time.sleep(0.1)
        except BaseException:
            self.kill()
            raise
