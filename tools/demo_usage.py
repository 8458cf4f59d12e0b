"""Prints the made-up usage of examples/ai-api: three months, with retries and stragglers."""

import json
import random
from datetime import UTC, datetime, timedelta

chance = random.Random(2026)
deliveries = []


def deliver(event, arrival):
    deliveries.append({**event, "ingested_at": f"{arrival:%Y-%m-%dT%H:%M:%SZ}"})


def send(customer, kind, at, data, arrival=None):
    event = {
        "id": f"evt-{len(deliveries) + 1}",
        "customer": customer,
        "type": kind,
        "occurred_at": f"{at:%Y-%m-%dT%H:%M:%SZ}",
        "data": data,
    }
    arrival = arrival or at + timedelta(seconds=chance.randint(1, 90))
    deliver(event, arrival)
    if chance.random() < 0.06:
        deliver(event, arrival + timedelta(minutes=chance.randint(1, 600)))


def call(customer, at, arrival=None, model=None, size=1):
    tokens = chance.randint(200, 900) * 1_000 * size
    data = {
        "model": model or chance.choice(["large", "small"]),
        "user": f"user-{chance.randint(1, 8)}",
        "input_tokens": tokens,
        "cached_tokens": tokens * chance.choice([0, 1, 2]) // 4,
        "output_tokens": tokens // 5,
        "status": "ok" if arrival or chance.random() > 0.04 else "error",
    }
    send(customer, "llm.call", at, data, arrival)


def on(month, day, hour=12):
    return datetime(2026, month, day, hour, tzinfo=UTC)


for days in range(90):
    noon = on(1, 1) + timedelta(days=days)
    call("acme", noon + timedelta(minutes=chance.randint(180, 600)))
    if days % 2 == 0:
        call("borealis", noon, model="large")
    if days % 7 == 0:
        send("acme", "gateway.sample", noon, {"connections": chance.randint(10, 40)})

# Inside the grace window, so it joins January.
call("borealis", on(1, 31, 23), on(2, 1, 3), "large")
# After January closed, so it is an adjustment on February's invoice.
call("acme", on(1, 29), on(2, 9), "large")
# A batch job's log turns up, worth far more than a fifth of February, so it is held.
for day in (20, 21, 22):
    call("borealis", on(2, day, 2), on(3, 12), "large", size=4)
# After February closed as well, so it is too old for January.
call("acme", on(1, 17), on(3, 20), "large")

for delivery in sorted(deliveries, key=lambda one: one["ingested_at"]):
    print(json.dumps(delivery, separators=(",", ":")))
