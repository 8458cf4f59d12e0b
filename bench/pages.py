"""The console's and the portal's pages, on large books."""

import os
import statistics
from datetime import UTC, datetime, timedelta
from functools import partial

import httpx

import serving
import trials
import usage
from meterbook import Books
from meterbook.core.instants import StoppedClock
from meterbook.monitoring.leases import Leases
from meterbook.server.routine import LANES

NOW = datetime(2026, 4, 2, tzinfo=UTC)
KEPT = ("outlook", "spend", "unbilled", "lateness", "revenue")


def opened(location):
    return Books(location, clock=StoppedClock(NOW), sandbox=True)


def prepare(location, path, customers):
    """A closed March, some late usage, a day of April, and the reports that the scheduler keeps."""
    books, found = opened(location), {}
    books.apply_text(usage.catalog(customers))
    books.ingest(path, source="api")
    books.close(usage.MONTH[1], force=True, reason="bench")
    books.record(usage.events(50_000, True, customers, seed=2, span=trials.NEXT_DAY), source="api")
    (late,) = usage.events(1, True, seed=3)
    data = late["data"] | {"output_tokens": 10**9}
    books.record([late | {"id": "late", "customer": usage.customer_name(500), "data": data}])
    books.close()
    books.compact()
    books.refresh()
    found["a full scan"] = trials.timed(books.lateness)
    for task in (one for lane in LANES for one in lane if one.name in KEPT):
        results = []
        seconds = trials.timed(lambda task=task, results=results: results.append(task(books)))
        Leases(books.log.database, "bench").succeeded(task.name, timedelta(), NOW, NOW, results[0])
        found[f"the scheduler's report: {task.name}"] = seconds
    return found


def times(location, scan):
    books, os.environ["METERBOOK_NOW"] = opened(location), NOW.isoformat()
    addresses = {one: f"/console/{one}" for one in ("invoices", "reviews", "customers", "events")}
    addresses |= {one: f"/console/{one}" for one in ("lateness", "reconciliations", "revenue")}
    addresses |= {one: f"/console/{one}" for one in ("receivables", "history", "issue")}
    addresses |= {"overview": "/console", "a review": "/console/reviews/1"}
    addresses |= {f"{one}, searched": f"/console/{one}?q=99" for one in ("invoices", "customers")}
    for who, rank in (("typical", 500), ("largest", 0)):
        name = usage.customer_name(rank)
        number, event = (
            books.invoices.list(name)[0].number,
            books.events.list(customer=name, limit=1),
        )
        invoice = f"/console/invoices/{number}"
        addresses |= {
            f"{who}: customer": f"/console/customer?id={name}",
            f"{who}: invoice": invoice,
            f"{who}: verify": f"{invoice}?verify=1",
            f"{who}: a line": f"{invoice}/lines/2",
            f"{who}: PDF": f"{invoice}/pdf",
            f"{who}: an event": f"/console/events?id={event[0].id}",
            f"{who}: portal": books.portal.create(name).path,
        }
    key, found = books.keys.create("bench", "read").key, {}
    with serving.running(location, scheduled=False) as (_, port):
        url = f"http://127.0.0.1:{port}"
        with httpx.Client(base_url=url, timeout=600, headers={"Origin": url}) as http:
            http.post("/console/sign-in", data={"key": key})
            for work, address in addresses.items():
                visit = partial(_visit, http, address)
                seconds = statistics.median(trials.timed(visit) for _ in range(3))
                found[work] = f"{seconds * 1000:,.0f} ms ({scan / seconds:.0f}x)"
    return found


def _visit(http, address):
    assert http.get(address).status_code == 200, address
