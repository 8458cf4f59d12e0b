"""Closes of many customers on a small plan, with credit each month and without."""

import random
from datetime import UTC, datetime

from meterbook import Books
from trials import timed

PLAN = """
[meters.units]
event = "use"
aggregation = "sum"
value = "n"
[plans.pro]
currency = "USD"
fee = 20
prices = [{ meter = "units", price = "1.00" }]
"""
CREDIT = "credit = { amount = 20, rollover = 1 }\n"
MONTHS = 3


def closes(location, customers, with_credit):
    """The seconds of each month's close."""
    chance, now, times = random.Random(1), datetime(2026, 1, 1, tzinfo=UTC), []
    books = Books(location, clock=lambda: now)
    subscribed = 'subscriptions = [{ plan = "pro", start = 2026-01-01 }]'
    listed = "".join(f"[customers.c{n}]\n{subscribed}\n" for n in range(customers))
    books.apply_text(PLAN + CREDIT * with_credit + listed)
    for month in range(1, MONTHS + 1):
        now = datetime(2026, month + 1, 2, tzinfo=UTC)
        books.record(
            {
                "id": f"{month}-{day}",
                "customer": f"c{n}",
                "type": "use",
                "occurred_at": f"2026-{month:02}-{day:02}T00:00:00Z",
                "data": {"n": chance.randrange(5)},
            }
            for n in range(customers)
            for day in range(1, 11)
        )
        times.append(timed(books.close, now.replace(day=1)))
    assert len(books.invoices.list()) == MONTHS * customers
    return times
