"""The timed pieces of work. Each runs in a process of its own, and gives its seconds."""

import statistics
import time
from datetime import timedelta
from functools import partial

from msgspec.structs import replace

import usage
from baseline import Baseline
from meterbook import Books
from meterbook.accounts.terms import open_periods
from meterbook.invoicing.snapshot import Snapshot
from meterbook.metering.measure import measure
from meterbook.metering.queries import UsageQuery

NEXT_DAY = usage.MONTH[1], usage.MONTH[1] + timedelta(days=1)


def timed(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def opened(design, location):
    return Baseline(location) if design == "baseline" else Books(location)


def subscribe(location, customers):
    Books(location).apply_text(usage.catalog(customers))


def bulk(design, location, path):
    return timed(opened(design, location).ingest, path)


def record(location, events):
    Books(location).record(events)


def small_batches(design, location, ordered, count):
    record = opened(design, location).record
    first, *batches = usage.batches(
        usage.events(count + 1_000, ordered, seed=2, span=NEXT_DAY), 1_000
    )
    record(first)
    return sum(timed(record, batch) for batch in batches)


def close(location):
    """The seconds, and the requests that were billed, to compare with the baseline's."""
    books, issued = Books(location), []
    seconds = timed(lambda: issued.extend(books.close(usage.MONTH[1]).issued))
    lines = [line for invoice in issued for line in invoice.lines]
    return seconds, {
        name: sum(line.quantity for line in lines if line.meter == name) for name in usage.METERS
    }


def group_by(location):
    baseline, rows = Baseline(location), []
    baseline.db.execute("VACUUM ANALYZE events")
    seconds = timed(lambda: rows.extend(baseline.group_by()))
    totals = [
        sum(column) for column in zip(*(row[2:] for row in rows if row[1] is None), strict=True)
    ]
    return seconds, dict(zip(usage.METERS, totals, strict=True))


def compact(location):
    return timed(Books(location).compact)


def move(location, to):
    return timed(Books(location).move, to)


def meter_month(location, ranks):
    """The median seconds to meter the month of each of some customers, by their rank in size."""
    snapshot = Snapshot.take(Books(location).log)

    def month_of(account):
        fresh = replace(account.subscriptions[0], progress=None)
        return UsageQuery.of(
            next(open_periods(snapshot.catalog, account.customer, fresh, usage.MONTH[1]))
        )

    if ranks is None:
        return timed(measure, snapshot.view, [*map(month_of, snapshot.stored_accounts.values())])
    jobs = [month_of(snapshot.stored_accounts[usage.customer_name(rank)]) for rank in ranks]
    measure(snapshot.view, jobs[:1])  # starts DuckDB
    return statistics.median(timed(measure, snapshot.view, [job]) for job in jobs)


def refresh(location):
    return timed(Books(location).refresh)


def questions(location, ranks):
    """The median seconds of `usage`, and of `explain` with a line's events, for some customers."""
    books, found = Books(location), []
    for customer in map(usage.customer_name, [999, *ranks]):  # the first one starts DuckDB
        (invoice,) = books.invoices.list(customer)
        month = partial(books.usage, customer, start=usage.MONTH[0], end=usage.MONTH[1])
        found.append((timed(month), timed(partial(books.explain, invoice.number, 2, limit=100))))
    return [statistics.median(one) for one in zip(*found[1:], strict=True)]


def writes_until(location, finished, seed):
    """The longest wait of a batch that is sent again and again while other work runs."""
    books, waits = Books(location), []
    for batch in usage.batches(usage.events(10**8, True, seed=seed, span=NEXT_DAY), 100):
        waits.append(timed(books.record, batch))
        if finished.wait(0.25):
            return max(waits)
    raise AssertionError


def idle_work(location, customers):
    """The seconds of a close with nothing to do, of one after punctual usage, and of `status`."""
    now = usage.MONTH[1]
    books = Books(location, clock=lambda: now)
    books.apply_text(usage.catalog(customers, start=now.date()))
    now += timedelta(days=3)

    def after_usage(seed):
        span = now - timedelta(minutes=1), now
        books.record(usage.events(1_000, True, seed=seed, span=span), source="api")
        return timed(books.close)

    after_usage(0)  # the first close looks at every account
    busy = statistics.median(map(after_usage, range(1, 10)))
    idle = statistics.median(timed(books.close) for _ in range(25))
    now += timedelta(days=2)  # after this long, the alerts have no recent events to read
    return idle, busy, statistics.median(timed(books.status) for _ in range(5))
