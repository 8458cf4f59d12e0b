"""Seeded usage of an AI API, and the catalog that bills it."""

import random
from datetime import UTC, datetime
from itertools import accumulate, islice

import msgspec

MONTH = datetime(2026, 3, 1, tzinfo=UTC), datetime(2026, 4, 1, tzinfo=UTC)
MODELS = ["large", "large", "medium", "small", "small", "embed"]
REPEATS = 0.02


def customer_name(rank):
    # Scattered, so that a customer's size says nothing about its place in a sorted file.
    return f"cus_{rank * 7919 % 100_003:06}"


def events(count, ordered, customers=1_000, seed=1, span=MONTH):
    """Deliveries in the order of arrival. Sizes follow Zipf's law, and lateness Pareto's."""
    chance = random.Random(f"{seed} {ordered}")
    weights = list(accumulate(1 / rank for rank in range(1, customers + 1)))
    names = [customer_name(rank) for rank in range(customers)]
    start, end = (int(one.timestamp() * 1000) for one in span)
    recent = []
    for number in range(count):
        if recent and chance.random() < REPEATS:
            yield chance.choice(recent)
            continue
        arrival = start + (end - start) * number // count
        at = max(start, arrival - int(200 * chance.paretovariate(0.8)))
        bits = (
            f"{at:012x}7{chance.getrandbits(76):019x}"
            if ordered
            else f"{chance.getrandbits(128):032x}"
        )
        tokens = int(chance.lognormvariate(7, 1.2))
        event = {
            "id": f"{bits[:8]}-{bits[8:12]}-{bits[12:16]}-{bits[16:20]}-{bits[20:]}",
            "customer": chance.choices(names, cum_weights=weights)[0],
            "type": "llm.call",
            "occurred_at": datetime.fromtimestamp(at / 1000, UTC).isoformat("T", "milliseconds")[
                :-6
            ]
            + "Z",
            "data": {
                "model": chance.choice(MODELS),
                "user": f"user_{int(chance.expovariate(1 / 30))}",
                "input_tokens": tokens,
                "cached_tokens": int(tokens * chance.random()) if chance.random() < 0.4 else 0,
                "output_tokens": int(chance.expovariate(1 / 300)),
                "latency_ms": 80 + int(chance.expovariate(1 / 900)),
                "status": "ok",
            },
        }
        # Most retries come soon, and a few from long ago.
        if len(recent) < 5_000:
            recent.append(event)
        else:
            recent[int(5_000 * chance.random() ** 4)] = event
        yield event


def batches(deliveries, size):
    deliveries = iter(deliveries)
    while batch := list(islice(deliveries, size)):
        yield batch


def write(path, count, ordered, customers=1_000):
    encoder = msgspec.json.Encoder()
    with path.open("wb") as file:
        for batch in batches(events(count, ordered, customers), 10_000):
            file.write(encoder.encode_lines(batch))


METERS = {
    "input": 'aggregation = "sum"\nformula = "input_tokens - cached_tokens"\n'
    'dimensions = ["model"]',
    "cached": 'aggregation = "sum"\nvalue = "cached_tokens"',
    "output": 'aggregation = "sum"\nvalue = "output_tokens"\ndimensions = ["model"]',
    "requests": 'aggregation = "count"',
    "users": 'aggregation = "unique_count"\nvalue = "user"',
    "longest": 'aggregation = "max"\nvalue = "input_tokens"',
}
PLAN = """
[plans.pro]
currency = "USD"
fee = 49
prices = [
  { meter = "input", where = { model = "large" }, price = 3, per = 1e6 },
  { meter = "input", price = 0.25, per = 1e6 },
  { meter = "cached", price = 0.10, per = 1e6 },
  { meter = "output", where = { model = "large" }, price = 15, per = 1e6 },
  { meter = "output", price = 1.25, per = 1e6 },
  { meter = "requests", model = "package", size = 1000, price = 0.10 },
  { meter = "users", model = "graduated", tiers = [{ up_to = 10, price = 0 }, { price = 4 }] },
  { meter = "longest", price = 1, per = 1e5 },
]
"""


def catalog(customers=1_000, start="2026-03-01"):
    meters = (f'[meters.{name}]\nevent = "llm.call"\n{body}\n' for name, body in METERS.items())
    subscribed = f'subscriptions = [{{ plan = "pro", start = {start} }}]'
    listed = (f"[customers.{customer_name(n)}]\n{subscribed}\n" for n in range(customers))
    return "".join([*meters, PLAN, *listed])
