"""Tries deliveries against the log without changing it, for dry runs and previews."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
from sqlalchemy import Connection

from meterbook.core.instants import to_micros
from meterbook.events import staging
from meterbook.events.append import append, arrived
from meterbook.events.deduplication.deduplicator import Counts, Mode
from meterbook.events.imports import ImportFile, Route
from meterbook.events.store import chain
from meterbook.events.store.chain import Log
from meterbook.events.store.view import View
from meterbook.storage import setup
from meterbook.storage.database import Database

# A dry run's events and imports are numbered from here, above any real one.
FIRST_DRY_RUN_SEQ = 1 << 60


class DryRun:
    """A scratch log laid over a snapshot of the real one. The same code appends to both."""

    def __init__(self, log: Log, scratch: Database, snapshot: Connection) -> None:
        self._log, self._scratch, self._snapshot = log, scratch, snapshot
        self._imports = 0

    def deliver(self, import_file: ImportFile, route: Route) -> Counts:
        self._imports += 1
        mode = Mode(bool(route.correction), bool(route.backfill), import_file.carries)
        now, counts = to_micros(self._log.now()), Counts()
        for chunk in import_file.chunks():
            events = arrived(chunk.events, now, route.source, FIRST_DRY_RUN_SEQ + self._imports)
            counts += self._append(events, mode) + Counts(rejected=len(chunk.rejects))
        return counts

    def approve(self, backfill: str) -> Counts:
        batches = staging.batches(self._snapshot, backfill)
        return sum((self._append(batch, Mode(backfill=True)) for batch in batches), Counts())

    def view(self) -> View:
        """The events that the dry run has added."""
        with self._scratch.read() as tx:
            return View(self._scratch, chain.head_of(tx).seq)

    def _append(self, events: pa.Table, mode: Mode) -> Counts:
        with self._scratch.write() as tx:
            return append([tx, self._snapshot], events, self._log.now(), mode).counts


@contextmanager
def open_dry_run(log: Log) -> Iterator[DryRun]:
    with setup.scratch(FIRST_DRY_RUN_SEQ) as scratch, log.database.read() as snapshot:
        yield DryRun(log, scratch, snapshot)
