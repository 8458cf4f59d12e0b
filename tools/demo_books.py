"""Sandbox books with something on every page: the example's three months, and then an April."""

import random
from datetime import UTC, datetime, timedelta
from pathlib import Path

from meterbook import Books, Manner, bill
from meterbook.core.instants import StoppedClock
from meterbook.operations.finance import ShadowUpload
from meterbook.shadowing.uploads import Upload

EXAMPLE = Path(__file__).parents[1] / "examples/ai-api"
APRIL, NOW = datetime(2026, 4, 1, 8, tzinfo=UTC), datetime(2026, 5, 1, 16, tzinfo=UTC)
NEWCOMERS = {"cobalt": "Cobalt Robotics", "delta": "Δέλτα Αναλυτική", "ember": "Ember Health"}
SENDERS = ["acme", "acme", "borealis", *NEWCOMERS, "fjord-research", "fjord-support"]
COMPANY = """
[rate_cards.models]
currency = "USD"
per = 1_000_000
rows = [
  { model = "large", input = "2.50", output = "12.00" },
  { model = "large", input = "2.00", from = 2026-04-16 },
  { model = "small", input = "0.20", output = "1.00" },
]

[plans.enterprise]
currency = "USD"
description = "Enterprise plan"
rate_cards = ["models"]
prices = [{ meter = "cached", price = 0 }, { meter = "users", price = 0 }]

[customers.fjord]
name = "Fjord Group"
subscriptions = [{ plan = "enterprise", start = 2026-04-01 }]
commitments = [{ amount = 900, start = 2026-04-01, end = 2027-04-01, invoice = "as_used" }]

[customers.fjord-research]
parent = "fjord"

[customers.fjord-support]
parent = "fjord"
"""
# Another biller's invoices, which never take late usage.
THEIRS = b"""customer,period_start,total,issued_at
borealis,2026-01-01,43.41,2026-02-01T06:00:00Z
acme,2026-01-01,126.99,2026-02-01T14:00:00Z
borealis,2026-02-01,46.01,2026-03-01T06:00:00Z
acme,2026-02-01,124.75,2026-03-01T14:00:00Z
borealis,2026-03-01,41.13,2026-04-01T06:00:00Z
acme,2026-03-01,108.80,2026-04-01T07:30:00Z
"""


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
        books.apply_text(config.read_text() + COMPANY, Manner(retroactive=True))
        for customer, name in NEWCOMERS.items():
            books.customers.add(customer, name=name)
            books.subscriptions.add(customer, "pro", start="2026-04-01")
        books.prepaid.add("cobalt", 500, "annual commitment", expires="2027-04-01")
        books.prepaid.add("acme", 25, "conference offer", expires="2026-07-01", free=True)
        books.one_offs.credit("acme", 10, "Outage of 3 March")
        books.customers.change("acme", spend_limit=400)
        for number in (1, 2, 4, 5):
            books.payments.add(f"INV-00000{number}", None, reference=f"bank transfer {number}")
        books.payments.add("INV-000006", "50", reference="bank transfer 6")
        (replayed,) = books.sources.list().sources
        books.sources.retire(replayed.name, "the example's file has ended")
        for hour in range(8, (NOW - APRIL) // timedelta(hours=1) + 1, 8):
            now = APRIL + timedelta(hours=hour)
            for source, typical in (("api", 2), ("batch-jobs", 900), ("mobile", 120)):
                if source != "mobile" or now < NOW - timedelta(hours=30):  # it has gone silent
                    events = [
                        call(
                            f"{source}-{hour}-{n}",
                            chance.choice(SENDERS),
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
        ShadowUpload().run(books, "demo", Upload("old-biller.csv", THEIRS))
        books.refresh()
        books.reconcile()
        books.keys.create("demo", "admin")
