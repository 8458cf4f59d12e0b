"""Backfills: what one is worth, and the decision on it."""

from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook import names
from meterbook.billing import closed, late
from meterbook.billing.defaults import with_defaults
from meterbook.billing.shortfall import Unbilled
from meterbook.billing.snapshot import Snapshot
from meterbook.catalog.terms import open_periods
from meterbook.decimals import ZERO, total
from meterbook.errors import Refused
from meterbook.instants import FOREVER, from_micros
from meterbook.log import changes, imports, staging
from meterbook.log.append import append
from meterbook.log.chain import Log
from meterbook.log.outcomes import Counts, Mode
from meterbook.log.rehearsal import rehearse
from meterbook.log.staging import Backfill
from meterbook.metering.jobs import Job, Standing
from meterbook.metering.measure import measure
from meterbook.pricing.rating import rate


class Preview(Struct, frozen=True):
    name: str
    state: staging.State
    opened_at: datetime
    staged: int
    counts: Counts  # what approving it now would give
    worth: Sequence[Unbilled]

    @property
    def totals(self) -> dict[str, Decimal]:
        """By currency."""
        codes = {one.currency for one in self.worth if one.currency}
        return {
            code: total(one.amount or ZERO for one in self.worth if one.currency == code)
            for code in sorted(codes)
        }


def worth(
    log: Log, snapshot: Snapshot, backfills: Sequence[str], on_top_of: Standing
) -> tuple[Counts, list[Unbilled]]:
    """What the staged events, less any repeats, would add to each period."""
    view = snapshot.view
    with rehearse(log) as rehearsal:
        counts = sum(map(rehearsal.approve, backfills), Counts())
        staged = rehearsal.view()
        touched, events = changes.everything(staged)
        with log.database.read() as tx:
            earlier = list(closed.load_touched(tx, touched).values())
        accounts = with_defaults(
            view, snapshot.catalog, snapshot.accounts, FOREVER, touched, staged
        )
        running = [
            terms
            for name in touched.keys() & accounts.keys()
            for one in accounts[name].subscriptions
            for terms in open_periods(
                snapshot.catalog,
                accounts[name].customer,
                one,
                max(snapshot.now, from_micros(max(last for _, last in touched[name]) + 1)),
            )
        ]
        every = [*(one.terms for one in earlier), *running]
        jobs = [*late.jobs_for(view, earlier), *map(Job.of, running)]
        without = measure(view, [replace(job, up_to=on_top_of) for job in jobs])
        with_it = measure(view, [replace(job, up_to=on_top_of) for job in jobs], staged)
    found = []
    for terms, lower, upper in zip(every, without, with_it, strict=True):
        added = upper.events.get(Standing.STAGED, 0)
        events[terms.customer] -= added
        lines = rate(terms, lower.usage).lines, rate(terms, upper.usage).lines
        if (entry := Unbilled.between(terms, "backfill", added, *lines)).events or entry.amount:
            found.append(entry)
    detail = "no period of a subscription prices these events"
    found += (
        Unbilled(customer=name, reason="backfill", events=count, detail=detail)
        for name, count in events.items()
        if count > 0
    )
    return counts, sorted(found, key=lambda one: (one.customer, one.period_start or FOREVER))


class Backfills:
    def __init__(self, log: Log) -> None:
        self._log = log

    def list(self) -> Sequence[Backfill]:
        with self._log.database.read() as tx:
            return staging.listed(tx)

    def show(self, name: str) -> Preview:
        with self._log.database.read() as tx:
            found = staging.find(tx, name)
        waiting = [name] if found.state == "staged" else []
        counts, entries = worth(self._log, Snapshot.take(self._log), waiting, Standing.BILLABLE)
        return Preview(name, found.state, found.opened_at, found.staged, counts, entries)

    def approve(self, name: str, reason: str, *, staged: int | None = None) -> Counts:
        """Add what is staged to the log, less any repeats, all in one transaction.

        With `staged`, it is refused unless that is still how many events there are.
        """
        reason, log = names.reason(reason), self._log
        with log.database.write() as tx:
            size = _undecided(tx, name).staged
            if staged not in (None, size):
                raise Refused(f"the backfill {name} now has {size:,} events; look at it again")
            if cut_short := [one.file for one in imports.cut_short(tx) if one.backfill == name]:
                raise Refused(f"{cut_short[0]} is only partly staged; ingest it again to finish")
            summary = f"approved the backfill {name}: {size:,} staged events"
            log.decide(tx, "backfill.approve", summary, reason, backfill=name)
            counts = Counts()
            for batch in staging.batches(tx, name):
                record = imports.find(tx, batch["import_id"][0].as_py())
                record.add(appended := append([tx], batch, log.now(), Mode(backfill=True)))
                imports.save(tx, record)
                counts += appended.counts
            staging.end(tx, name, "approved")
        return counts

    def reject(self, name: str, reason: str) -> None:
        reason = names.reason(reason)
        with self._log.database.write() as tx:
            summary = f"rejected the backfill {name}: {_undecided(tx, name).staged:,} staged events"
            self._log.decide(tx, "backfill.reject", summary, reason, backfill=name)
            staging.end(tx, name, "rejected")


def _undecided(tx: Connection, name: str) -> Backfill:
    staging.check_open(tx, name)
    return staging.find(tx, name)
