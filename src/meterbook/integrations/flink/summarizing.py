"""Keeps the summaries up: it groups new batches, and fills in a meter that is new."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime

import pyarrow.compute as pc
from sqlalchemy import Connection

from meterbook.catalog.model import Meter
from meterbook.core.instants import to_micros
from meterbook.events.event import with_column
from meterbook.events.store import (
    archived,
    batch_groups,
    outlines,
    rewritten,
    samples,
    summary_store,
)
from meterbook.events.store.archived import ArchivedBatch
from meterbook.events.store.batch_ranges import BatchRange
from meterbook.events.store.chain import Log
from meterbook.events.store.scope import Scope
from meterbook.metering import batch_summaries, group_summaries


class Summarizer:
    def __init__(self, log: Log, meters: Mapping[str, Meter], now: datetime) -> None:
        self._log, self.meters = log, meters
        self._since = to_micros(now - batch_summaries.RECENT)
        with log.database.read() as tx:
            self._unfilled = self._lacking(batch_groups.covering(tx, Scope()))
            self._last_rewrite = rewritten.last_rewrite(tx)

    def group(self) -> bool:
        """Make the next group, if there are enough batches for one."""
        with self._log.database.read() as tx:
            members = batch_groups.ungrouped(tx)
        return bool(members) and self._merge(members)

    def fill(self) -> bool:
        """Summarize one batch or group again, if any lacks a meter."""
        if isinstance(batches := next(self._unfilled, None), ArchivedBatch):
            self._summarize(batches)
        elif batches:
            self._merge(self._members(batches))
        return batches is not None

    def _lacking(self, among: Sequence[BatchRange]) -> Iterator[BatchRange]:
        """The newest first, and a group after its members."""
        for batches in reversed(among):
            wanted = {key for key, meter in self.meters.items() if meter.event in batches.types}
            with self._log.database.read() as tx:
                has_all = wanted <= summary_store.sizes_of(tx, batches).keys()
            if batches.last_at >= self._since and not has_all:
                yield from self._lacking(self._members(batches) if batches.level else [])
                yield batches

    def _members(self, group: BatchRange) -> Sequence[BatchRange]:
        with self._log.database.read() as tx:
            return batch_groups.members(tx, group, Scope())

    def _summarize(self, batch: ArchivedBatch) -> None:
        with self._log.database.read() as tx:
            root = archived.root_of(tx)
        parts = (
            with_column(events, "seq", pc.subtract(events["seq"], batch.first_seq))
            for events in archived.events_of(root, batch, Scope(), batch_summaries.COLUMNS)
        )
        summaries = batch_summaries.summarize_batch(parts, self.meters)
        with self._log.database.write() as tx:
            if self._is_current(tx):
                summary_store.save(tx, batch, summaries, kept=[outlines.NAME, samples.NAME])

    def _merge(self, members: Sequence[BatchRange]) -> bool:
        with self._log.database.read() as tx:
            group, outline = batch_groups.outlined(tx, members)
            cells = group_summaries.load_members(tx, members, self.meters)
        summaries = group_summaries.merged(cells, self.meters)
        with self._log.database.write() as tx:
            if is_current := self._is_current(tx):
                batch_groups.save(tx, group)
                summary_store.save(tx, group, {outlines.NAME: outline, **summaries})
        return is_current

    def _is_current(self, tx: Connection) -> bool:
        """What was read before an erasure may hold the erased values."""
        return rewritten.last_rewrite(tx) == self._last_rewrite
