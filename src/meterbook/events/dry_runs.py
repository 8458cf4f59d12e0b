"""Tries deliveries against the log without changing it, for dry runs and previews."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
from sqlalchemy import Connection

from meterbook.core.instants import to_micros
from meterbook.events import staging
from meterbook.events.append import append, arrived
from meterbook.events.deduplication.deduplicator import Counts, Mode
from meterbook.events.imports import Parcel, Route
from meterbook.events.store import chain
from meterbook.events.store.chain import Log
from meterbook.events.store.view import View
from meterbook.storage import setup
from meterbook.storage.database import Database

# Rehearsed events and imports are numbered from here, above any real one.
FIRST_REHEARSED = 1 << 60


class Rehearsal:
    """A scratch log laid over a snapshot of the real one. The same code appends to both."""

    def __init__(self, log: Log, scratch: Database, snapshot: Connection) -> None:
        self._log, self._scratch, self._snapshot = log, scratch, snapshot
        self._imports = 0

    def deliver(self, parcel: Parcel, route: Route) -> Counts:
        self._imports += 1
        mode = Mode(bool(route.correction), bool(route.backfill), parcel.carries)
        now, counts = to_micros(self._log.now()), Counts()
        for chunk in map(parcel.chunk, range(len(parcel))):
            events = arrived(chunk.events, now, route.source, FIRST_REHEARSED + self._imports)
            counts += self._append(events, mode) + Counts(rejected=len(chunk.rejects))
        return counts

    def approve(self, backfill: str) -> Counts:
        batches = staging.batches(self._snapshot, backfill)
        return sum((self._append(batch, Mode(backfill=True)) for batch in batches), Counts())

    def view(self) -> View:
        """The events that the rehearsal has added."""
        with self._scratch.read() as tx:
            return View(self._scratch, chain.head_of(tx).seq)

    def _append(self, events: pa.Table, mode: Mode) -> Counts:
        with self._scratch.write() as tx:
            return append([tx, self._snapshot], events, self._log.now(), mode).counts


@contextmanager
def rehearse(log: Log) -> Iterator[Rehearsal]:
    with setup.scratch(FIRST_REHEARSED) as scratch, log.database.read() as snapshot:
        yield Rehearsal(log, scratch, snapshot)
