"""Short ways to write a billing scenario. Times are UTC, and in 2026 unless they give a year."""

import json
import os
import shlex
import subprocess
import sys
from datetime import UTC, datetime
from fractions import Fraction
from functools import cache
from itertools import count
from pathlib import Path

import pyarrow as pa
import pytest
import typer.testing
from sqlalchemy import delete, select, text, update

from meterbook import Books, Manner
from meterbook.cli import app
from meterbook.events.event import STORED
from meterbook.events.store import recent, segment_files, segments
from meterbook.events.store.scope import Scope
from meterbook.storage import schema

ROOT = Path(__file__).parents[2]

_ids = count(1)
typer.testing._get_command = cache(typer.testing._get_command)  # or each call builds every command


def long(*case):
    return pytest.param(*case, marks=pytest.mark.long)


def first_on(database, fixture="shop"):
    """For a slow test: `make test` runs it on this database, and `make test-long` on the other."""
    (other,) = {"sqlite", "postgresql"} - {database}
    return pytest.mark.parametrize(fixture, [database, long(other)], indirect=True)


def time(when):
    parsed = datetime.fromisoformat(when if when[4:5] == "-" else f"2026-{when}")
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)


def use(units, at, id=None, customer="acme", type="use", request_id=None, **data):
    event = {"customer": customer, "type": type, "occurred_at": time(at).isoformat()}
    event["id"] = f"e{next(_ids)}" if id is None else id
    if request_id:
        event["request_id"] = request_id
    return {**event, "data": data if units is None else {"units": units, **data}}


NEVER_CALLED = "http://127.0.0.1:1/hooks"
ANY_SIZE = 'review_charge_above = "never"'
SIGNED = 'aggregation = "sum"\nvalue = "units"\nallow_negative = true'


def catalog(
    price="price = 1",
    *,
    meter='aggregation = "sum"\nvalue = "units"',
    policy="",
    plan="",
    customer="",
    subscription="start = 2026-03-01",
    currency="USD",
    more="",
):
    """One meter, one plan and one customer; by default USD 1 a unit, monthly from March."""
    return f"""
        [policy]
        {policy}
        [meters.units]
        event = "use"
        {meter}
        [plans.basic]
        currency = "{currency}"
        prices = [{{ meter = "units", {price} }}]
        {plan}
        [customers.acme]
        {customer}
        [[customers.acme.subscriptions]]
        plan = "basic"
        {subscription}
        {more}
    """


def lines(invoice):
    """Each line's kind and amount, and the month that it adjusts if it does."""
    return [
        (line.kind, str(line.amount), *([f"{at:%b}"] if (at := line.adjustment_for_period) else []))
        for line in invoice.lines
    ]


def totals(closing):
    return [str(invoice.total) for invoice in closing.issued]


def paid(books):
    """What all the documents come to."""
    return sum(Fraction(invoice.total) for invoice in books.invoices.list())


def told(books):
    """The topic and the data of each notice for webhooks."""
    with books.log.database.read() as tx:
        bodies = tx.scalars(select(schema.notices.c.body).order_by(schema.notices.c.id)).all()
    return [(notice["type"], notice["data"]) for notice in map(json.loads, bodies)]


def outcomes(result):
    names = ("accepted", "duplicate", "conflict", "corrected", "rejected")
    return {name: getattr(result, name) for name in names if getattr(result, name)}


class Shop(Books):
    def __init__(self, location):
        self.location, self.now = location, time("01-01")
        super().__init__(location, clock=lambda: self.now, actor="tester", sandbox=True)

    def at(self, when):
        self.now = time(when)
        return self

    def terms(self, toml, **manner):
        return self.apply_text(toml, Manner(**manner))

    def send(self, *events, **how):
        """Deliver events, moving the clock on to the latest of them if it is behind."""
        self.now = max(self.now, *(time(event["occurred_at"]) for event in events))
        return outcomes(self.record(events, **how))

    def close_on(self, when):
        """Close at a time up to which everything has been delivered."""
        self.at(when).sources.heartbeat("api")
        return self.close()

    def invoice_on(self, when):
        (invoice,) = self.close_on(when).issued
        return invoice

    def not_billed(self):
        return [
            (entry.reason, None if entry.amount is None else str(entry.amount), entry.events)
            for entry in self.unbilled()
        ]


class Cli:
    """Runs commands in this process, in the current folder."""

    def __init__(self):
        self.env = {"METERBOOK_BOOKS": None, "METERBOOK_NOW": None, "METERBOOK_ACTOR": None}

    def at(self, when):
        self.env["METERBOOK_NOW"] = time(when).isoformat()
        return self

    def __call__(self, line, status=0, stdin=None):
        result = typer.testing.CliRunner().invoke(
            app, shlex.split(line), stdin, self.env, catch_exceptions=False
        )
        assert result.exit_code in ((0, 1) if status is None else (status,)), result.output
        return result

    def json(self, line, status=0, stdin=None):
        return json.loads(self(f"{line} --json", status, stdin).stdout)


def write(name, content):
    """Write text, or events as JSON Lines."""
    if not isinstance(content, str):
        content = "".join(json.dumps(event) + "\n" for event in content)
    Path(name).write_text(content, encoding="utf-8")
    return str(name)


def start(shop, *arguments, prelude="pass"):
    """Start the command as a process of its own, on the shop's books and clock."""
    env = {**os.environ, "METERBOOK_BOOKS": shop.location, "METERBOOK_NOW": shop.now.isoformat()}
    program = f"{prelude}\nfrom meterbook.cli import main\nmain()"
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)


def killed_after(module, function, calls):
    """Code that makes a process kill -9 itself once the function has returned so many times.

    Imports and moves go in small steps, so that there is a middle to be killed in.
    """
    return f"""
import os, {module} as target
from meterbook.ingest.files import reading, spool
from meterbook.storage import whole_tables
spool.CHUNK_ROWS = reading._PIECE_ROWS = 100
whole_tables._ROWS_AT_ONCE = 2
real, calls = target.{function}, []
def doomed(*arguments, **named):
    result = real(*arguments, **named)
    calls.append(result)
    if len(calls) == {calls}:
        os.kill(os.getpid(), 9)
    return result
target.{function} = doomed
"""


def rewrite_last_segment(shop, change):
    """Alter the last batch, or else the last segment, as carefully as an intruder could."""
    with shop.log.database.write() as tx:
        for last_seq, events in list(recent.batches(tx, 0))[-1:]:
            rows = change(recent.table_of(events).to_pylist())
            tx.execute(delete(schema.recent_batches).filter_by(last_seq=last_seq))
            recent.add(tx, [*pa.Table.from_pylist(rows, STORED).to_pydict().values()])
            return
        old = segments.pin(tx, Scope())[-1]
        rows = change(segment_files.from_parquet(segments.fetch(tx, old)).to_pylist())
        tx.execute(update(schema.segments).where(schema.segments.c.id == old.id), {"live": False})
        segments.store(tx, segment_files.pack(pa.Table.from_pylist(rows, STORED)), shop.now)


def drop_guard(shop, table):
    name = f"{table}_no_update" if shop.log.database.path else f"{table}_no_change ON {table}"
    with shop.log.database.write() as tx:
        tx.execute(text(f"DROP TRIGGER {name}"))
