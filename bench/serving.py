"""The server under load. The load is bytes made beforehand, so that it costs little itself."""

import asyncio
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

import httpx
import msgspec

import usage
from meterbook import Books
from trials import timed

CONNECTIONS, STEADY_RATE = 32, 100


def library_rate(location, count):
    books = Books(location)
    first, *batches = usage.batches(usage.events(count + 1_000, True), 1_000)
    books.record(first, source="api")
    return count / timed(lambda: [books.record(batch, source="api") for batch in batches])


@contextmanager
def running(location, scheduled=True):
    """Gives the server's process and its port, once it has done its first tasks."""
    command = [sys.executable, "-m", "meterbook", "serve", "--port", "0", "--books", location]
    command += [] if scheduled else ["--no-scheduler"]
    awaited = "reconcile" if scheduled else "listening"
    with tempfile.NamedTemporaryFile("r") as log, subprocess.Popen(command, stderr=log) as server:
        try:
            while awaited not in (text := Path(log.name).read_text()):
                assert server.poll() is None, text
                time.sleep(0.1)
            yield server, int(json.loads(text.partition("\n")[0])["address"].rpartition(":")[2])
        finally:
            server.terminate()


def resident_bytes(pid):
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def cpu_ticks(pid):
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]))


def helpers_of(pid):
    listed = Path(f"/proc/{pid}/task").glob("*/children")
    return [child for task in listed for child in task.read_text().split()]


def helpers_bytes(pid):
    return sum(map(resident_bytes, helpers_of(pid)))


class Load:
    def __init__(self, port, key, customers=1_000, span=lambda: usage.MONTH):
        self.port, self.key, self.seed = port, key, 0
        self.customers, self.span = customers, span

    def request(self, path, body):
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {self.key}"
        return f"{head}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body

    def requests(self, count, size):
        self.seed += 1
        events = usage.events(count * size, True, self.customers, self.seed, self.span())
        bodies = map(msgspec.json.encode, usage.batches(events, size))
        return [self.request("/v1/events", body) for body in bodies]

    async def _connection(self, requests, waits):
        """Each request comes with when it is due. Its wait counts from then, not from sending."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        for due, request in requests:
            if due:
                await asyncio.sleep(due - time.perf_counter())
            started = due or time.perf_counter()
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
            assert head.startswith(b"HTTP/1.1 200"), body
            waits.append(time.perf_counter() - started)
        writer.close()

    async def _send(self, requests, connections):
        waits = []
        await asyncio.gather(*(self._connection(requests, waits) for _ in range(connections)))
        return waits

    def as_fast_as_possible(self, requests, connections):
        return asyncio.run(self._send(((0, request) for request in requests), connections))

    def rate(self, count, size, connections):
        requests = self.requests(count // size, size)
        return count / timed(self.as_fast_as_possible, requests, connections)

    def p99_during(self, work):
        """Of requests for 10 events that come at a steady rate, whatever the server does."""
        requests = self.requests(STEADY_RATE * 120, 10)

        async def beside():
            working, start = asyncio.create_task(asyncio.to_thread(work)), time.perf_counter()
            paced = ((start + n / STEADY_RATE, request) for n, request in enumerate(requests))
            waits = await self._send(takewhile(lambda _: not working.done(), paced), 64)
            await working
            return statistics.quantiles(waits, n=100)[98], len(waits) / STEADY_RATE

        return asyncio.run(beside())


def over_http(location, count, library):
    key = Books(location).keys.create("bench", "admin", "api").key
    with running(location) as (server, port):
        load = Load(port, key)
        load.rate(5_000, 100, CONNECTIONS)
        batches = load.rate(count, 100, CONNECTIONS)
        memory = [(resident_bytes(server.pid), helpers_bytes(server.pid))]
        rates = []
        for _ in range(9):
            rates.append(load.rate(count, 100, CONNECTIONS))
            memory.append((resident_bytes(server.pid), helpers_bytes(server.pid)))
        at_rest, _ = load.p99_during(lambda: time.sleep(20))

        def close():
            said = {"through": usage.MONTH[1].isoformat(), "force": True, "reason": "bench"}
            url, auth = f"http://127.0.0.1:{port}/v1/close", {"Authorization": f"Bearer {key}"}
            answer = httpx.post(url, json=said, headers=auth, timeout=600)
            assert answer.content.count(b'"number":"INV-') == 1_000

        closing, seconds = load.p99_during(close)
    own, helpers = zip(*memory, strict=True)
    return {
        "the library, batches of 1,000, events a second": f"{library:,.0f}",
        "batches of 100 on 32 connections": f"{batches:,.0f} ({batches / library:.2f}x)",
        "the same, over nine more runs": f"{statistics.harmonic_mean(rates):,.0f}",
        "p99 at rest": f"{at_rest * 1000:.0f} ms",
        "p99 during a close": f"{closing * 1000:.0f} ms ({closing / at_rest:.1f}x)",
        "that close": f"{seconds:.0f} s",
        "the server's memory after runs 1, 5, 10": ", ".join(
            f"{own[n] >> 20} MB" for n in (0, 4, 9)
        ),
        "its helpers'": ", ".join(f"{helpers[n] >> 20} MB" for n in (0, 4, 9)),
    }
