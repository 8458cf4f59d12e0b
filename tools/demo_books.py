"""Sandbox books with something on every page: the example's three months, and then an April."""

import random
from datetime import UTC, datetime, timedelta
from pathlib import Path

from meterbook import Books, bill
from meterbook.core.instants import StoppedClock

EXAMPLE = Path(__file__).parents[1] / "examples/ai-api"
APRIL, NOW = datetime(2026, 4, 1, 8, tzinfo=UTC), datetime(2026, 5, 1, 16, tzinfo=UTC)
NEWCOMERS = {"cobalt": "Cobalt Robotics", "delta": "Δέλτα Αναλυτική", "ember": "Ember Health"}


def make(location):
    usage, config = EXAMPLE / "usage.jsonl", EXAMPLE / "billing.toml"
    bill(usage, config=config, keep=location, clock=StoppedClock(APRIL))
    chance, now = random.Random(4), APRIL

    def call(name, customer, at):
        tokens = chance.randint(100, 900) * 1_000
        data = {"model": chance.choice(["large", "small"]), "user": f"user-{chance.randint(1, 9)}"}
        data |= {"input_tokens": tokens, "output_tokens": tokens // 5}
        return {
            "id": name,
            "customer": customer,
            "type": "llm.call",
            "occurred_at": at,
            "data": data,
        }

    with Books(location, clock=lambda: now, actor="demo") as books:
        for customer, name in NEWCOMERS.items():
            books.customers.add(customer, name=name)
            books.subscriptions.add(customer, "pro", start="2026-04-01")
        books.prepaid.add("cobalt", 500, "annual commitment", expires="2027-04-01")
        books.prepaid.add("acme", 25, "conference offer", expires="2026-07-01", free=True)
        books.one_offs.credit("acme", 10, "Outage of 3 March")
        (replayed,) = books.sources.list().sources
        books.sources.retire(replayed.name, "the example's file has ended")
        for hour in range(8, (NOW - APRIL) // timedelta(hours=1) + 1, 8):
            now = APRIL + timedelta(hours=hour)
            for source, typical in (("api", 2), ("batch-jobs", 900), ("mobile", 120)):
                if source != "mobile" or now < NOW - timedelta(hours=30):  # it has gone silent
                    events = [
                        call(
                            f"{source}-{hour}-{n}",
                            chance.choice(["acme", "acme", "borealis", *NEWCOMERS]),
                            now
                            - timedelta(seconds=min(typical * chance.paretovariate(1.5), 25_000)),
                        )
                        for n in range(3)
                    ]
                    books.record(events, source=source)
        revised = {**events[0], "data": {**events[0]["data"], "input_tokens": 1}}
        books.record([revised, {**events[1], "id": ""}, call("stray-1", "acne", now)])
        history = [call(f"old-{day}", "acme", f"2026-03-{day}T12:00:00Z") for day in (10, 11, 12)]
        books.record(history, backfill="march-gateway-logs")
        books.refresh()
        books.reconcile()
        books.keys.create("demo", "admin")
