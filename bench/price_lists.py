"""Closes under rate cards: a list of 40 models, and a card of 50,000 prefixes."""

import csv
import random
from pathlib import Path

import msgspec

import usage
from meterbook import Books
from trials import timed

FORTY = Path(__file__).parents[1] / "examples/forty-models"
CALLS = """
[meters.minutes]
event = "call"
aggregation = "sum"
formula = "ceil(seconds / 60)"
dimensions = ["to"]
[rate_cards.calls]
currency = "USD"
file = "rates.csv"
prefixes = ["to"]
[plans.voice]
currency = "USD"
rate_cards = ["calls"]
[default_subscription]
plan = "voice"
start = 2026-03-01
"""


def write(path, count, models_each):
    """The benchmark's events, where each customer uses some of the 40 models, a fifth in batch."""
    with (FORTY / "models.csv").open() as file:
        models = [row["model"] for row in csv.DictReader(file)]
    chosen = {
        usage.customer_name(rank): random.Random(rank).sample(models, models_each)
        for rank in range(1_000)
    }
    encoder = msgspec.json.Encoder()
    with path.open("wb") as file:
        for batch in usage.batches(usage.events(count, ordered=True), 10_000):
            for event in batch:
                bits = int(event["id"][-8:], 16)  # so that a repeat says the same
                event["data"]["model"] = chosen[event["customer"]][bits % models_each]
                event["data"]["tier"] = "standard" if bits // 40 % 5 else "batch"
            file.write(encoder.encode_lines(batch))


def subscribe(location):
    books = Books(location)
    books.apply(FORTY / "billing.toml")
    subscribed = 'subscriptions = [{ plan = "api", start = 2026-03-01 }]'
    listed = (f"[customers.{usage.customer_name(n)}]\n{subscribed}\n" for n in range(1_000))
    books.apply_text(books.export_catalog() + "".join(listed))


def close(location):
    """The seconds, and the number of lines."""
    books, issued = Books(location), []
    seconds = timed(lambda: issued.extend(books.close(usage.MONTH[1]).issued))
    assert issued
    return seconds, sum(len(invoice.lines) for invoice in issued)


def long_card(location, folder):
    """The seconds to apply it, and to close 100,000 calls of 100 customers."""
    chance, books = random.Random(1), Books(location)
    prefixes = dict.fromkeys(map(str, range(1, 10)))
    while len(prefixes) < 50_000:
        prefixes[str(chance.randrange(10, 10 ** chance.randint(2, 7)))] = None
    rows = (f"{prefix},0.{chance.randrange(1, 10_000):04}\n" for prefix in prefixes)
    (folder / "rates.csv").write_text("to,minutes\n" + "".join(rows))
    (folder / "calls.toml").write_text(CALLS)
    applying = timed(books.apply, folder / "calls.toml")
    books.record(
        {
            "id": str(number),
            "customer": usage.customer_name(number % 100),
            "type": "call",
            "occurred_at": usage.MONTH[1 if number == 0 else 0].isoformat(),
            "data": {"to": str(chance.randrange(10**10, 10**11)), "seconds": number % 600},
        }
        for number in range(100_000)
    )
    return applying, *close(location)
