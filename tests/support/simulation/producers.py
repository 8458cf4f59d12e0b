"""What makes the usage, and the three ways by which it comes."""

import json
from dataclasses import dataclass, field, replace
from datetime import timedelta
from types import SimpleNamespace

from histories import as_record, new_event
from meterbook.events import partitions
from meterbook.ingest.deliveries import bodies, from_brokers, from_http
from scenario import write

SKEWS = [timedelta(minutes=one) for one in (0, 0, 2, -2, 40, -180)]


@dataclass
class Producer:
    source: str
    skew: timedelta
    outages: float  # the chance of one in a step
    retries: int = 1  # in a batch that has any
    back_at: object = None
    spool: list = field(default_factory=list)  # of customer and event
    sent: list = field(default_factory=list)

    def use(self, chance, name, customer, at):
        self.spool.append((customer, new_event(chance, name, at + self.skew)))

    def is_online(self, chance, now):
        if self.back_at is None and chance.random() < self.outages:
            self.back_at = now + timedelta(days=chance.choice([2, 2, 9, 9, 35, 100]))
        if self.back_at and self.back_at <= now:
            self.back_at = None
        return self.back_at is None

    def batch(self, chance):
        """Its spool, with retries from the application, from a queue, and from long ago."""
        batch = list(self.spool)
        retries = min(self.retries, len(batch)) if chance.random() < 0.3 else 0
        for customer, event in chance.sample(self.sent + batch, retries):
            if event.request_id:  # a queue gave it a fresh id
                event = replace(event, id=f"{event.id}-{chance.randint(1, 2)}")
            elif chance.random() < 0.3:  # the application gave it a fresh time
                event = replace(event, at=event.at + timedelta(seconds=1))
            batch.append((customer, event))
        chance.shuffle(batch)
        return batch

    def acknowledged(self):
        self.sent, self.spool = self.sent + self.spool, []


def records(batch):
    return [as_record(event, customer) for customer, event in batch]


def over_http(shop, key, batch):
    """All of a request's way but the socket."""
    body = json.dumps(records(batch)).encode()
    delivery = from_http.Delivery(from_http.Caller(key), bodies.records_of(body))
    (receipt,) = from_http.commit(shop.log, [delivery]).answers
    assert receipt.rejected == 0


def as_a_file(shop, folder, batch):
    shop.ingest(write(folder / "usage.jsonl", records(batch)), source="warehouse")


def offset_in(shop, number):
    with shop.log.database.read() as tx:
        return partitions.of_topic(tx, "usage")[number].next


def from_kafka(shop, number, partition, start):
    """All of a consumer's way but the broker. Gives whether it was fenced."""
    fetched = [
        SimpleNamespace(
            offset=lambda n=n: n, value=lambda one=record: json.dumps(one).encode(), headers=list
        )
        for n, record in enumerate(records(partition[start:]), start)
    ]
    stretch = from_brokers.OffsetRange(number, start, len(partition), fetched)
    batch = from_brokers.validated([stretch], shop.now)
    return bool(from_brokers.commit(shop.log, "usage", batch, from_brokers.Consumed()))
