"""What a gateway does: single events and checks, each against the same server's `/healthz`."""

import statistics
import time
from datetime import timedelta
from itertools import islice
from random import Random

import msgspec

import usage
from meterbook import Books
from meterbook.core.instants import system_clock
from serving import Load, cpu_ticks, helpers_of, running
from trials import timed

CONNECTIONS, ROUNDS = 64, 5
HEALTHZ = b"GET /healthz HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n"


def _run(load, requests, connections):
    """The requests a second, and the 99th percentile of their times."""
    waits = []
    seconds = timed(lambda: waits.extend(load.as_fast_as_possible(requests, connections)))
    return len(requests) / seconds, statistics.quantiles(waits, n=100)[98]


def _against_healthz(load, batches, connections):
    """The medians of some rounds: the rate, and its ratio to that of `/healthz` just before."""
    rounds = []
    for requests in batches:
        base, _ = _run(load, [HEALTHZ] * max(len(requests), 2_000), connections)
        rate, _ = _run(load, requests, connections)
        rounds.append((rate, rate / base))
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def single_events(location):
    key = Books(location).keys.create("bench", "gateway").key
    with running(location) as (_, port):
        load = Load(port, key)
        load.rate(5_000, 100, CONNECTIONS)
        many, one = (
            _against_healthz(load, (load.requests(count, 1) for _ in range(ROUNDS)), connections)
            for count, connections in ((8_000, CONNECTIONS), (500, 1))
        )
    return {
        "single events on 64 connections": f"{many[0]:,.0f} a second ({many[1]:.2f}x)",
        "a single event on one connection": f"{1000 / one[0]:.1f} ms ({1 / one[1]:.1f}x)",
    }


def checks(location, customers):
    """Half of the customers have a spend limit, and the others a balance."""
    now = system_clock()
    books, names = Books(location), [usage.customer_name(rank) for rank in range(customers)]
    terms = usage.catalog(customers, start=now.date().replace(day=1))
    for rank, name in enumerate(names):
        limit = "prepaid_only = true" if rank % 2 else "spend_limit = 100_000"
        terms = terms.replace(heading := f"[customers.{name}]\n", f"{heading}{limit}\n")
    books.apply_text(terms.replace("fee = 49", "fee = 49\ncredit = { amount = 100_000 }"))
    books.record(usage.events(20 * customers, True, customers, span=(now - timedelta(days=1), now)))
    books.refresh()
    key = books.keys.create("bench", "gateway").key
    with running(location) as (server, port):
        load, chance = Load(port, key, customers, lambda: (now, system_clock())), Random(1)

        def asking(order, **more):
            bodies = ({"customer": name, **more} for name in order)
            return [load.request("/v1/checks", msgspec.json.encode(body)) for body in bodies]

        def some():
            return asking(chance.choices(names, k=20_000))

        first = timed(_run, load, asking(names), CONNECTIONS)
        _until_quiet(server)
        rate, ratio = _against_healthz(load, (some() for _ in range(ROUNDS)), CONNECTIONS)
        at_rest = statistics.median(_run(load, some(), CONNECTIONS)[1] for _ in range(ROUNDS))
        asked = [some() for _ in range(ROUNDS)]
        found = []
        load.p99_during(lambda: found.extend(_run(load, its, CONNECTIONS)[1] for its in asked))
        flowing = statistics.median(found)
        reserving = [
            request
            for number, name in enumerate(chance.choices(names, k=5_500))
            for request in asking([name], reserve="0.01", request_id=f"r{number}")
        ]
        alone, _ = _run(load, reserving[:500], 1)
        together, _ = _run(load, reserving[500:], CONNECTIONS)
    return {
        f"the first check of each of {customers:,} customers": f"{customers / first:,.0f} a second",
        "checks on 64 connections": f"{rate:,.0f} a second ({ratio:.2f}x)",
        "their p99 at rest": f"{at_rest * 1000:.0f} ms",
        "with 1,000 events a second": f"{flowing * 1000:.0f} ms ({flowing / at_rest:.1f}x)",
        "reservations on 64 connections": f"{together:,.0f} a second",
        "a reservation on one connection": f"{1000 / alone:.1f} ms",
    }


def _until_quiet(server):
    """The watcher reads every customer once after a start."""
    before = -1
    while (ticks := sum(map(cpu_ticks, helpers_of(server.pid)))) > before + 20:
        before = ticks
        time.sleep(2)


def usage_after_commits(location):
    """One customer's `usage`, after 500 single commits and after 5,000, with no compaction."""
    now = usage.MONTH[1] - timedelta(seconds=1)
    books, times = Books(location, clock=lambda: now), []
    events, name = usage.events(5_000, True), usage.customer_name(3)
    for count in (500, 4_500):
        for event in islice(events, count):
            books.record([event])
        times.append(statistics.median(timed(books.usage, name) for _ in range(15)))
    few, many = (seconds * 1000 for seconds in times)
    work = "`usage` after 500 single commits, and after 5,000"
    return {work: f"{few:.0f} ms, {many:.0f} ms ({many / few:.1f}x)"}
