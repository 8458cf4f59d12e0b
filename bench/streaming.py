"""The stream, from Kafka to the books. It reads /proc, so it needs Linux."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import msgspec
import pyarrow as pa
from sqlalchemy import func, select

import usage
from meterbook import Books
from meterbook.integrations.flink import commits
from meterbook.integrations.flink.building import built
from meterbook.storage import schema
from served import eventually
from streams import Stream, progress
from trials import timed

SPAN = usage.MONTH[0] + timedelta(days=14), usage.MONTH[0] + timedelta(days=14, minutes=20)
PARTITIONS = 4
_NOT_AWAITED = '[sources.usage]\nposition = "ignored"\n'  # the events end long before their month


def write(path, count):
    encoder = msgspec.json.Encoder()
    with path.open("wb") as file:
        for batch in usage.batches(usage.events(count, False, span=SPAN), 10_000):
            file.write(encoder.encode_lines(batch))


def filled(broker, folder, path):
    stream = Stream(broker, folder, PARTITIONS)
    producer = stream.producer({"compression.type": "lz4", "linger.ms": 50})
    with path.open("rb") as lines:
        for number, batch in enumerate(usage.batches(lines, 2_000)):
            for line in batch:
                producer.produce(stream.topic, line, partition=number % PARTITIONS)
            producer.flush() if number % 40 == 39 else producer.poll(0)
    producer.flush()
    return stream


def cpu_of(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def java_of(pid):
    return subprocess.getoutput(f"pgrep -P {pid} java")


class Pipeline:
    def __init__(self, stream, location, process):
        self.stream, self.books, self._pid = stream, Books(location), process.pid
        self._java = eventually(lambda: java_of(process.pid), 600)
        self._commit, self._started = 0, time.perf_counter()
        self.marks = [(0, 0.0)]  # at each commit: the messages so far, and Flink's CPU

    def through(self, messages):
        """The seconds until the books have so many, and the CPU of their own process."""
        while self.marks[-1][0] < messages:
            commit = eventually(
                lambda: commits.numbered(str(self.stream.archive), self._commit + 1), 3_600
            )
            rows = sum(file.rows for file in commit.files)
            self.marks.append((self.marks[-1][0] + rows, cpu_of(self._java)))
            self._commit = commit.number
        eventually(lambda: progress(self.books).commit >= self._commit, 3_600)
        return time.perf_counter() - self._started, cpu_of(self._pid)

    def rate(self, low, high):
        """Events for each second of Flink's CPU, between the commits around two counts."""
        first = max(mark for mark in self.marks if mark[0] <= low)
        last = min(mark for mark in self.marks if mark[0] >= high)
        return (last[0] - first[0]) / (last[1] - first[1])

    def delay(self, number):
        """Seconds from a message to `usage`."""
        name = usage.customer_name(999)

        def requests():
            (found,) = self.books.usage(name, start=usage.MONTH[0], end=usage.MONTH[1])
            return next(meter.quantity for meter in found.meters if meter.meter == "requests")

        before, event = requests(), next(usage.events(1, False, seed=number + 2, span=SPAN))
        sent = time.perf_counter()
        self.stream.send(0, event | {"customer": name})
        eventually(lambda: time.sleep(0.2) or requests() > before, 600)
        return time.perf_counter() - sent, event | {"customer": name}


@contextmanager
def running(stream, location, archive, slots):
    stream.archive, _ = archive, built(os.environ, print)  # or Maven would be taken for the job
    Books(location).apply_text(usage.catalog() + _NOT_AWAITED + stream.table("llm.call"))
    command = [sys.executable, "-m", "meterbook", "flink", "run", "--books", location]
    with subprocess.Popen([*command, f"--parallelism={slots}"], stdout=sys.stderr) as process:
        try:
            yield Pipeline(stream, location, process)
        finally:
            process.send_signal(signal.SIGTERM)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def stored(location):
    """Rows; summaries, each of a batch, customer, type and quarter of an hour; and their cells."""
    table, summaries, cells = schema.batch_summaries.c, 0, 0
    with Books(location).log.database.read() as tx:
        for name, body in tx.execute(select(table.name, table.body).where(table.name != "sample")):
            rows = pa.ipc.open_stream(body).read_all().num_rows
            summaries, cells = summaries + rows * (name == "outline"), cells + rows
        rows = sum(
            tx.scalar(select(func.count()).select_from(its))
            for its in schema.metadata.tables.values()
        )
    return rows, summaries, cells


def from_the_archive(location, event):
    """Seconds for the work that reads every file."""
    books = Books(location)
    (invoice,) = (its for its in books.invoices.list() if its.customer == event["customer"])
    return {
        "`explain`, of one line's events": timed(books.explain, invoice.number, 2),
        "`verify`, of every invoice": timed(books.verify),
        "a void of one event": timed(
            books.events.void, event["customer"], event["type"], event["id"], "bench"
        ),
    }
