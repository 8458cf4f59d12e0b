"""The Kafka consumer."""

import time

import msgspec

import brokers
import usage
from meterbook import Books
from meterbook.ingest.deliveries import from_brokers

BATCH = 1_000


def consumer_rate(location, count):
    """From its first commit to its last, so that joining the group is left out."""
    kafka, commits, commit = brokers.Kafka({"compression.type": "zstd"}), [], from_brokers.commit
    for number, batch in enumerate(usage.batches(usage.events(count, True), 5_000)):
        kafka.send(number % 4, *map(msgspec.json.encode, batch))

    def noted(log, topic, batch, tally):
        stale = commit(log, topic, batch, tally)
        if any(one.messages for one, _ in batch):
            commits.append((time.perf_counter(), tally.accepted + tally.duplicate))
        return stale

    from_brokers.commit = noted
    Books(location).kafka.consume(kafka.topic, until_end=True, batch=BATCH)
    (began, first), *_, (ended, last) = commits
    assert last == count
    return (last - first) / (ended - began)
