"""Follows the archive: takes its commits, and keeps up what is derived from them."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import pyarrow.compute as pc
from sqlalchemy import Connection

from meterbook.catalog import catalog_store
from meterbook.catalog.model import Catalog, Meter, Streaming
from meterbook.core.errors import Refused
from meterbook.core.instants import to_micros
from meterbook.events import partitions, sources
from meterbook.events.deduplication import archived_keys
from meterbook.events.deduplication.deduplicator import Counts
from meterbook.events.event import with_column
from meterbook.events.store import archived, chain, outlines, samples, summary_store
from meterbook.events.store.archived import ArchivedBatch
from meterbook.events.store.chain import Log
from meterbook.events.store.scope import Scope
from meterbook.events.store.view import View
from meterbook.integrations.flink import announcing, commits
from meterbook.integrations.flink.commits import Commit
from meterbook.integrations.flink.intake import Intake
from meterbook.integrations.flink.taking import Send, Taking, progress_of
from meterbook.integrations.flink.triage import Rules
from meterbook.integrations.flink.unread import Decode
from meterbook.metering import batch_summaries
from meterbook.storage.schema import archived_batches

# A backlog of small commits is taken as a few batches.
_ENOUGH_ROWS, _ENOUGH_COMMITS = 500_000, 200


def streaming_of(catalog: Catalog) -> Streaming:
    if catalog.streaming is None:
        raise Refused("the catalog has no [streaming] table; docs/streaming.md shows one")
    return catalog.streaming


class Follower:
    def __init__(
        self,
        log: Log,
        streaming: Streaming,
        send: Send,
        declare: Callable[[], object],
        decode: Decode = list,
    ) -> None:
        """`streaming` is what the job was started with. `declare` makes new partitions sources."""
        self._log, self._streaming, self._send = log, streaming, send
        self._declare, self._decode = declare, decode
        self._unannounced, self.counts = announcing.Unannounced(), Counts()
        self._version, self._types = -1, frozenset[str]()
        self._meters: Mapping[str, Meter] = {}
        self._unfilled: Iterator[ArchivedBatch] = iter(())

    def take(self) -> bool:
        """The next commits, if there are any."""
        with self._log.database.read() as tx:
            self._read_catalog(tx)
            progress, head, gap = progress_of(tx), chain.head_of(tx), sources.open_gap(tx)
            declared = partitions.of_topic(tx, self._streaming.source or "")
        if not (
            found := _enough(commits.after(progress.archive, progress.commit, progress.commit_id))
        ):
            return False
        known = {kind: progress.known.get(kind, 0) for kind in self._types}
        unannounced = self._unannounced.at(View(self._log.database, head.seq), known)
        rules = Rules(self._types, unannounced, gap is None, bool(head.watches_spend))
        topic, now = self._streaming.source or progress.relay, self._log.now()
        intake = Intake(self._log, progress.archive, topic, rules, now)
        intake.read([file for commit in found for file in commit.files], self._meters)
        if intake.ends[self._streaming.topic or ""].keys() - declared.keys():
            self._declare()
        taking = Taking(intake, self._streaming, self._decode, now)
        taking.pass_on(self._send)
        with self._log.database.write() as tx:
            if progress_of(tx).commit == progress.commit and not intake.is_overtaken(tx, head.seq):
                taking.write(tx, found[-1], self._log.now())
            else:
                return True
        self.counts += taking.counts
        return True

    def announce(self) -> None:
        announcing.announce(self._log, self._types, self._send)

    def tidy(self) -> bool:
        """One step of what a change of the catalog leaves to do. False if there is none."""
        if batch := next(self._unfilled, None):
            self._fill(batch)
        return bool(batch or archived_keys.index_moved_back(self._log))

    def _read_catalog(self, tx: Connection) -> None:
        if (version := catalog_store.catalog_version(tx)) != self._version:
            now = self._log.now()
            self._types = catalog_store.current_catalog(tx).streamed_types
            self._meters, self._version = batch_summaries.wanted_meters(tx, now), version
            is_recent = archived_batches.c.last_at >= to_micros(now - batch_summaries.RECENT)
            self._unfilled = filter(self._lacks_a_meter, archived.listed(tx, is_recent)[::-1])

    def _lacks_a_meter(self, batch: ArchivedBatch) -> bool:
        wanted = {key for key, meter in self._meters.items() if meter.event in batch.types}
        with self._log.database.read() as tx:
            return not wanted <= summary_store.names_of(tx, batch.last_seq)

    def _fill(self, batch: ArchivedBatch) -> None:
        with self._log.database.read() as tx:
            root = archived.root_of(tx)
        parts = (
            with_column(events, "seq", pc.subtract(events["seq"], batch.first_seq))
            for events in archived.events_of(root, batch, Scope(), batch_summaries.COLUMNS)
        )
        summaries = batch_summaries.summarize_batch(parts, self._meters)
        with self._log.database.write() as tx:
            summary_store.keep_only(tx, batch.last_seq, [outlines.NAME, samples.NAME])
            summary_store.save(tx, batch.last_seq, summaries)


def _enough(waiting: Iterator[Commit]) -> Sequence[Commit]:
    found, rows = list[Commit](), 0
    while rows < _ENOUGH_ROWS and len(found) < _ENOUGH_COMMITS and (commit := next(waiting, None)):
        found.append(commit)
        rows += sum(file.rows for file in commit.files)
    return found
