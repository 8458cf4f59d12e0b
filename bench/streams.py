"""The Kafka consumer, and Flink."""

import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

import brokers
import usage
from meterbook import Books
from meterbook.intake import messages
from trials import timed

BATCH = 1_000


def consumer_rate(location, count):
    """From its first commit to its last, so that joining the group is left out."""
    kafka, commits, commit = brokers.Kafka({"compression.type": "zstd"}), [], messages.commit
    for number, batch in enumerate(usage.batches(usage.events(count, True), 5_000)):
        kafka.send(number % 4, *map(msgspec.json.encode, batch))

    def noted(log, topic, batch, tally):
        stale = commit(log, topic, batch, tally)
        if any(one.messages for one, _ in batch):
            commits.append((time.perf_counter(), tally.accepted + tally.duplicate))
        return stale

    messages.commit = noted
    Books(location).kafka.consume(kafka.topic, until_end=True, batch=BATCH)
    (began, first), *_, (ended, last) = commits
    assert last == count
    return (last - first) / (ended - began)


def on_flink(path, count, slots):
    os.environ["METERBOOK_FLINK_PARALLELISM"] = str(slots)
    with TemporaryDirectory(dir=path.parent) as folder:
        books, few = Books(Path(folder, "books.db")), Path(folder, "few.jsonl")
        rule = f'[flink]\ntypes = "llm.call"\narchive = "{folder}/archive"\nlocal_up_to = 0'
        books.apply_text(usage.catalog() + rule)
        usage.write(few, 100, False)
        starting = timed(books.flink.archive, few)
        empty = timed(books.flink.archive, few)
        archiving = timed(books.flink.archive, path)
        rescan = timed(books.flink.archive, few) - empty
        closing = timed(books.close, usage.MONTH[1])
        stored = sum(one.stat().st_size for one in Path(folder, "archive").glob("*/*/*"))
        lines = (line for one in books.invoices.list() for line in one.lines)
        requests = sum(one.quantity for one in lines if one.meter == "requests")
        assert requests == books.status().events
    return {
        "a batch of 100 lines, with the JVM to start": f"{starting:.0f} s",
        "the same, once it has": f"{empty:.0f} s",
        "archiving, lines a second": f"{count / archiving:,.0f}",
        "rescanning for repeats, archived events a second": f"{count / rescan:,.0f}",
        "a close, events a second": f"{count / closing:,.0f}",
        "bytes an event": f"{stored / count:.0f}",
    }
