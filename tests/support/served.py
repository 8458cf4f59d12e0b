"""Servers on loopback for tests: the real command, or the same server on a thread."""

import gzip
import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

import httpx

import forked_workers
from meterbook import Refused
from meterbook.api.calls import Service
from meterbook.api.helpers import Whereabouts
from meterbook.server.serving import server_of
from scenario import start, use, write

_numbers = count()
_TLS = ssl.create_default_context()  # unused, but slow to make for each client


def eventually(found, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := found()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


@contextmanager
def frozen_with_the_lock(shop, folder, after="meterbook.events.store.chain.record_batch"):
    """An `ingest` of one unit that is suspended inside its transaction, once `after` has run."""
    module, _, function = after.rpartition(".")
    prelude = f"""
import os, signal, {module} as target
real = target.{function}
def freezing(*arguments):
    result = real(*arguments)
    os.kill(os.getpid(), signal.SIGSTOP)
    return result
target.{function} = freezing
"""
    file = write(folder / f"frozen{next(_numbers)}.jsonl", [use(1, "03-10")])
    with start(shop, "ingest", file, prelude=prelude) as process:
        try:
            assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
            yield process
        finally:
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@dataclass(frozen=True)
class FileClock:
    """A test clock that helper processes can read too."""

    path: Path

    def __call__(self):
        return datetime.fromisoformat(self.path.read_text())

    def set(self, now):
        (new := self.path.with_suffix(".new")).write_text(now.isoformat())
        new.replace(self.path)


class Site:
    def __init__(self, shop, url, stack, clock=None, service=None):
        self.shop, self.url, self.service = shop, url, service
        self._stack, self._clock, self._clients = stack, clock, {}

    def at(self, when):
        self._clock.set(self.shop.at(when).now)
        return self

    def key(self, scope, source=None):
        return self.shop.keys.create(f"{scope}{next(_numbers)}", scope, source).key

    def with_key(self, key):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        client = httpx.Client(
            base_url=self.url, headers=headers, timeout=60, trust_env=False, verify=_TLS
        )
        return self._stack.enter_context(client)

    def __getattr__(self, scope):
        """A client with a key of that scope, named for it. The ingest key's source is api."""
        if scope not in self._clients:
            made = self.shop.keys.create(scope, scope, "api" if scope == "ingest" else None)
            self._clients[scope] = self.with_key(made.key)
        return self._clients[scope]

    def send(self, *events, **how):
        return counted(self.ingest.post("/v1/events", json=events, **how))


def counted(response):
    assert response.status_code == 200, response.text
    return {name: count for name, count in response.json().items() if count and name != "problems"}


@contextmanager
def on_a_thread(shop, folder):
    (clock := FileClock(folder / "now")).set(shop.now)
    with forked_workers.instead():
        service = Service(Whereabouts(shop.location, clock))
    server = server_of(service)
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            yield Site(shop, url, stack, clock, service)
        finally:
            stack.close()
            server.should_exit = True
            thread.join()
            service.close()


class Process:
    """`meterbook serve`, on the shop's books, with the clock stopped where the shop's is."""

    def __init__(self, shop, folder, *arguments, port=0):
        self._path = folder / f"server{next(_numbers)}.log"
        env = {"METERBOOK_BOOKS": shop.location, "METERBOOK_NOW": shop.now.isoformat()}
        command = [sys.executable, "-m", "meterbook", "serve", "--port", str(port), *arguments]
        with self._path.open("w") as log:
            self.process = subprocess.Popen(command, env=os.environ | env, stderr=log)
        self._shop, self._stack = shop, ExitStack()

    def __enter__(self):
        try:
            eventually(lambda: self.process.poll() is not None or self.logged("listening"))
            self.site = Site(self._shop, self.logged("listening")[0]["address"], self._stack)
            self.site.with_key(None).get("/healthz").raise_for_status()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._stack.close()
        self.kill()
        print(self.log[-5_000:])

    def kill(self):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return self._path.read_text()

    def logged(self, event):
        whole = [line for line in self.log.split("\n")[:-1] if line.startswith("{")]
        return [one for one in map(json.loads, whole) if one["event"] == event]


@contextmanager
def stub(answer):
    """A small server. `answer(method, path, headers, body)` gives a status and a body, or None."""

    class Handler(BaseHTTPRequestHandler):
        def handle_any(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            if answered := answer(self.command, self.path, self.headers, body):
                status, content, *headers = answered
                self.send_response(status)
                for name, value in [("Content-Length", len(content)), *headers]:
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(content)

        do_GET = do_POST = do_DELETE = handle_any

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        (thread := threading.Thread(target=server.serve_forever, args=[0.02])).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


def passing_on(site, meddle):
    """A proxy. `meddle(path, events, forward)` answers each request."""

    def answer(method, path, headers, body):
        def forward():
            answered = site.ingest.post(path, content=body, headers=dict(headers))
            return answered.status_code, answered.content

        events = json.loads(gzip.decompress(body)) if path == "/v1/events" else []
        return meddle(path, events, forward)

    return stub(answer)


# Tasks that fail. They are here so that a helper process can import them.


def refusing(books):
    raise Refused("the printer is on fire")


def dying(books):
    os.kill(os.getpid(), signal.SIGKILL)
