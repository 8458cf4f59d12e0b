"""A throwaway PostgreSQL on loopback, from the machine's own binaries."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psycopg


def find_binaries():
    on_path = shutil.which("initdb")
    folders = [Path(on_path).resolve().parent] if on_path else []
    for pattern in (
        "usr/lib/postgresql/*/bin",
        "usr/pgsql-*/bin",
        "opt/homebrew/opt/postgresql*/bin",
        "usr/local/opt/postgresql*/bin",
    ):
        folders += sorted(Path("/").glob(pattern), reverse=True)
    return next((folder for folder in folders if (folder / "postgres").exists()), None)


class Server:
    def __init__(self, binaries, port, password, start, crash, folder, user):
        self.binaries, self.start, self.crash = binaries, start, crash
        self._folder, self._user = folder, user
        self._base = f"postgresql://meterbook:{password}@127.0.0.1:{port}"

    def url(self, database="postgres"):
        return f"{self._base}/{database}"

    @contextmanager
    def down(self):
        self.crash()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def with_no_room(self):
        """No write to a file succeeds. It stops, as when its disk is full, and is restarted."""
        lock = Path(self._folder, "data/postmaster.pid")
        main = lock.read_text().split()[0]
        for pid in (main, *Path(f"/proc/{main}/task/{main}/children").read_text().split()):
            subprocess.run(["prlimit", "--fsize=0:", "--pid", pid], user=self._user, check=False)
        yield
        with suppress(subprocess.CalledProcessError):  # it may have stopped by itself
            self.crash()
        self.start()

    @contextmanager
    def database(self, template="template1", encoding="UTF8", more=""):
        name = f"books_{os.getpid()}_{secrets.token_hex(4)}"
        with psycopg.connect(self.url(), autocommit=True) as admin:
            made_as = f"TEMPLATE {template} ENCODING '{encoding}' {more}"
            admin.execute(f"CREATE DATABASE {name} {made_as}")
            try:
                yield self.url(name)
            finally:
                admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


def _run(binaries, user, folder, program, *arguments):
    command = [binaries / program, *arguments]
    subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)


@contextmanager
def running(binaries, **settings):
    with tempfile.TemporaryDirectory(prefix="meterbook-pg-") as folder:
        # PostgreSQL refuses to run as root.
        user = "nobody" if os.geteuid() == 0 else None
        if user:
            shutil.chown(folder, user)

        run = partial(_run, binaries, user, folder)  # which can be sent to another process
        Path(folder, "password").write_text(password := secrets.token_hex(16))
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        access = ["--username=meterbook", "--pwfile=password", "--auth=scram-sha-256"]
        run("initdb", "data", *access, "--encoding=UTF8", "--no-locale", "--no-sync")
        settings |= {"listen_addresses": "127.0.0.1", "port": port, "unix_socket_directories": ""}
        options = " ".join(f"-c {name}='{value}'" for name, value in settings.items())
        start = partial(run, "pg_ctl", "start", "-D", "data", "--wait", "--log=log", "-o", options)
        crash = partial(run, "pg_ctl", "stop", "-D", "data", "--wait", "--mode=immediate")
        start()
        try:
            yield Server(binaries, port, password, start, crash, folder, user)
        finally:
            crash()
