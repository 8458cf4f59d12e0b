"""Follows the archive: takes its commits, and keeps up what is derived from them."""

from collections.abc import Callable, Iterator, Sequence

from meterbook.catalog import catalog_store
from meterbook.catalog.model import Catalog, Streaming
from meterbook.core.errors import Refused
from meterbook.events import sources
from meterbook.events.deduplication import archived_keys
from meterbook.events.deduplication.deduplicator import Counts
from meterbook.events.store import chain, rewritten
from meterbook.events.store.chain import Log
from meterbook.events.store.view import View
from meterbook.events.trimming import trimming_of
from meterbook.integrations.flink import announcing, commits
from meterbook.integrations.flink.commits import Commit
from meterbook.integrations.flink.intake import Intake
from meterbook.integrations.flink.summarizing import Summarizer
from meterbook.integrations.flink.taking import Send, Taking, progress_of
from meterbook.integrations.flink.triage import Rules
from meterbook.integrations.flink.unread import Decode
from meterbook.metering import batch_summaries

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
        inspect: Callable[[], object],
        decode: Decode = list,
    ) -> None:
        """`streaming` is what the job was started with. `inspect` is the watcher's."""
        self._log, self._streaming, self._send = log, streaming, send
        self._inspect, self._decode = inspect, decode
        self._unannounced, self.counts = announcing.Unannounced(), Counts()
        self._version, self._types = (-1, -1), frozenset[str]()
        self._read_catalog()

    def take(self) -> bool:
        """The next commits, if there are any."""
        self._read_catalog()
        with self._log.database.read() as tx:
            progress, head, gap = progress_of(tx), chain.head_of(tx), sources.open_gap(tx)
            trimming = trimming_of(tx, head)
        if not (
            found := _enough(commits.after(progress.archive, progress.commit, progress.commit_id))
        ):
            return False
        known = {kind: progress.known.get(kind, 0) for kind in self._types}
        unannounced = self._unannounced.at(View(self._log.database, head.seq), known)
        rules = Rules(self._types, unannounced, gap is None, bool(head.watches_spend), trimming)
        topic, now = self._streaming.source or progress.relay, self._log.now()
        intake = Intake(self._log, progress.archive, topic, rules, now)
        intake.read([file for commit in found for file in commit.files], self._summarizer.meters)
        self._inspect()
        taking = Taking(intake, self._streaming, self._decode, now)
        taking.pass_on(self._send)
        with self._log.database.write() as tx:
            is_as_read = progress_of(tx).commit == progress.commit
            is_as_read &= chain.head_of(tx).trimming == head.trimming
            if is_as_read and not intake.is_overtaken(tx, head.seq):
                taking.write(tx, found[-1], self._log.now())
            else:
                return True
        self.counts += taking.counts
        while self._summarizer.group():
            pass
        return True

    def announce(self) -> None:
        announcing.announce(self._log, self._types, self._send)

    def tidy(self) -> bool:
        """One step of what a change of the catalog leaves to do. False if there is none."""
        return self._summarizer.fill() or bool(archived_keys.index_moved_back(self._log))

    def _read_catalog(self) -> None:
        with self._log.database.read() as tx:
            # An erasure leaves summaries to be made again, as a new meter does.
            version = catalog_store.catalog_version(tx), rewritten.last_rewrite(tx)
            if version == self._version:
                return
            self._types, now = catalog_store.current_catalog(tx).streamed_types, self._log.now()
            meters = batch_summaries.wanted_meters(tx, now)
        self._summarizer, self._version = Summarizer(self._log, meters, now), version


def _enough(waiting: Iterator[Commit]) -> Sequence[Commit]:
    found, rows = list[Commit](), 0
    while rows < _ENOUGH_ROWS and len(found) < _ENOUGH_COMMITS and (commit := next(waiting, None)):
        found.append(commit)
        rows += sum(file.rows for file in commit.files)
    return found
