"""Delivers events as they arrived, and runs a close whenever one could have done something."""

from bisect import bisect_right
from collections.abc import Iterator
from datetime import datetime

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from meterbook.accounts.account import Customer
from meterbook.accounts.catalog_file import CatalogFile
from meterbook.accounts.editing import edits
from meterbook.accounts.editing.edits import Manner
from meterbook.accounts.terms import Terms, open_periods
from meterbook.catalog.model import SourceRule
from meterbook.core.instants import DAY, FOREVER, MICROSECOND, from_micros, to_micros
from meterbook.events import imports, sources
from meterbook.events.append import append
from meterbook.events.deduplication.deduplicator import Mode
from meterbook.events.imports import Route
from meterbook.events.sources import Source
from meterbook.events.store.chain import Log
from meterbook.ingest.importing import FileResult, result_of
from meterbook.ingest.options import Progress
from meterbook.invoicing.close.cutoff import CloseOptions
from meterbook.invoicing.close.run import close
from meterbook.invoicing.default_subscription import offered
from meterbook.invoicing.snapshot import Snapshot
from meterbook.replay.arrivals import Arrivals

_NEVER = to_micros(FOREVER)


class TestClock:
    def __init__(self, now: datetime) -> None:
        self.now = now

    def __call__(self) -> datetime:
        return self.now

    def move_to(self, time: datetime) -> None:
        self.now = max(self.now, time)


def periods_through(log: Log, last: datetime, endless: bool = False) -> Iterator[Terms]:
    """The open periods that begin by `last`, with the default subscription's in each zone."""
    snapshot = Snapshot.take(log)
    accounts = snapshot.stored_accounts.values()
    held = [
        (account.customer, subscription)
        for account in accounts
        for subscription in account.subscriptions
    ]
    if default := snapshot.catalog.default_subscription:
        zones = {
            "UTC",
            *(account.customer.timezone for account in accounts if not account.subscriptions),
        }
        strangers = [Customer("", timezone=zone) for zone in zones]
        held += ((customer, offered(default, customer)) for customer in strangers)
    for customer, stored in held:
        subscription = replace(stored, end=None) if endless else stored
        yield from open_periods(snapshot.catalog, customer, subscription, last + MICROSECOND)


class Replay:
    def __init__(self, log: Log, clock: TestClock, file: CatalogFile, arrivals: Arrivals) -> None:
        self._log, self._clock, self._arrivals = log, clock, arrivals
        declared = file.catalog.sources
        self._unnamed = (
            next(iter(declared)) if len(declared) == 1 and arrivals.sources == {None} else "files"
        )
        # Files hold no heartbeats, and a source that is not in them will never come.
        rules = {
            name: SourceRule("ignored" if rule.position == "ignored" else "events", rule.idle_after)
            for name, rule in declared.items()
            if name in arrivals.sources or name == self._unnamed
        }
        clock.now = from_micros(arrivals.first_arrival)
        edits.apply(log, replace(file, catalog=replace(file.catalog, sources=rules)), Manner())
        with log.database.read() as tx:
            self._sources = sources.load(tx)
        self._may_idle = {name for name, rule in rules.items() if rule.idle_after is not None}
        self._last_at = from_micros(arrivals.last_at)
        # The calendar of a subscription that has ended goes on, for the age bound.
        periods = [
            *periods_through(log, self._last_at),
            *periods_through(log, self._last_at, endless=True),
        ]
        self._due = [*sorted({to_micros(terms.closes_at) for terms in periods}), _NEVER]
        # Otherwise late usage waits for the next invoice, and a run before it changes nothing.
        self._late_runs_matter = (
            file.catalog.default_subscription is not None
            or any(terms.policy.adjustments == "amendment" for terms in periods)
            or any(
                subscription.end
                for listing in file.listings
                for subscription in listing.subscriptions or ()
            )
        )
        plans, meters = file.catalog.plans.values(), file.catalog.meters
        seats = [meters[name].event for plan in plans for name in plan.in_advance]
        self._seat_types = pa.array(seats, pa.string())
        self._heard: dict[str, tuple[int, int]] = {}  # each source's last arrival and its reach
        self._waiting: list[pa.Table] = []
        self._imports: dict[int, imports.Import] = {}
        self._blocker: Source | None = None
        self._closed_before = self._last_extra_run = 0
        self._extra_run_at = _NEVER

    def run(self, progress: Progress) -> list[FileResult]:
        log, import_files = self._log, self._arrivals.import_files
        with log.database.write() as tx:
            for import_file in import_files:
                record = imports.begin(log, tx, import_file, Route())
                for chunk in import_file.chunks():
                    imports.receive(tx, record, chunk, log.now())  # its events are replayed later
                record.finished_at = log.now()
                imports.save(tx, self._imports.setdefault(record.id, record))
        done = previous = 0
        for events in self._arrivals.in_order(self._unnamed):
            previous = self._play(events, previous)
            self._deliver(previous)
            progress("Replaying arrivals", done := done + events.num_rows, self._arrivals.count)
        if self._watermark_has_passed(previous):
            self._close(previous)
        if self._extra_run_at != _NEVER:
            self._close(self._extra_run_at)
        if self._last_extra_run:  # so that the last close is free to amend again
            self._clock.move_to(from_micros(self._last_extra_run + DAY))
        return list(map(result_of, self._imports.values()))

    def _play(self, events: pa.Table, previous: int) -> int:
        columns = (
            events["ingested_at"],
            events["occurred_at"],
            events["source"],
            sources.reaches(events),
            pc.is_in(events["type"], self._seat_types),
        )
        start = 0
        for place, (arrival, at, source, reach, is_seats) in enumerate(
            zip(*(column.to_pylist() for column in columns), strict=True)
        ):
            # Events of one instant arrive together, so a close can only come between instants.
            while arrival > previous and (time := self._next_run(previous, arrival)):
                self._waiting.append(events.slice(start, place - start))
                start = place
                self._close(time)
            self._heard[source] = arrival, max(reach or 0, self._heard.get(source, (0, 0))[1])
            if source in self._may_idle:  # each of its silences counts
                self._caught_up()
            is_late = at < self._closed_before and self._late_runs_matter
            if (is_late or is_seats) and self._extra_run_at == _NEVER:  # at most one run a day
                self._extra_run_at = max(arrival, self._last_extra_run + DAY)
            previous = arrival
        self._waiting.append(events.slice(start))
        return previous

    def _next_run(self, previous: int, arrival: int) -> int | None:
        """When a close would run, between one arrival and the next."""
        if self._watermark_has_passed(previous):
            return previous
        if self._extra_run_at < arrival:
            return self._extra_run_at
        if not self._may_idle or not self._watermark_has_passed(arrival - 1):
            return None
        due = from_micros(self._due[0])
        idle = sources.positions_of(self._sources, from_micros(previous)).behind(due)
        return max(to_micros(self._sources[name].idle_through(due)) for name in idle)

    def _watermark_has_passed(self, now: int) -> bool:
        blocker = self._blocker
        if now < self._due[0] or (
            blocker and blocker.name not in self._may_idle and blocker.name not in self._heard
        ):
            return False
        positions = sources.positions_of(self._caught_up(), from_micros(now))
        behind = positions.behind(from_micros(self._due[0]))
        self._blocker = self._sources[behind[0]] if behind else None
        return bool(positions.watermark and not behind)

    def _caught_up(self) -> dict[str, Source]:
        for name, (arrival, reach) in self._heard.items():
            now = from_micros(arrival)
            source = self._sources.get(name) or Source(name, now)
            self._sources[name] = source.delivered(now, from_micros(reach) if reach else None)
        self._heard, self._blocker = {}, None
        return self._sources

    def _deliver(self, now: int) -> None:
        self._clock.move_to(from_micros(now))
        with self._log.database.write() as tx:
            for events in filter(len, self._waiting):
                appended = append([tx], events, self._log.now(), Mode())
                records = map(self._imports.__getitem__, appended.by_import)
                imports.save_outcomes(tx, records, appended)
            sources.save(tx, list(self._caught_up().values()))
        self._waiting = []

    def _close(self, now: int) -> None:
        self._deliver(now)
        if watermark := close(self._log, CloseOptions(last_event=self._last_at)).watermark:
            passed = bisect_right(self._due, to_micros(watermark))
            self._closed_before = self._due[passed - 1] if passed else self._closed_before
            del self._due[:passed]
        if self._extra_run_at != _NEVER:
            self._extra_run_at, self._last_extra_run = _NEVER, now
