"""Changes stored events, for an erasure or a retention period, with the log still provable.

It checks whatever it changes against the chain first, so it cannot cover up an earlier change.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import pyarrow as pa
from msgspec.structs import replace
from sqlalchemy import Connection, delete, func, select, update

from meterbook.core.errors import Damaged, Refused
from meterbook.events.event import STORED
from meterbook.events.store import (
    archive_files,
    chain,
    ownership,
    rewritten,
    segment_files,
    segments,
)
from meterbook.events.store.chain import Log
from meterbook.events.store.integrity import matches
from meterbook.events.store.rewritten import Digested
from meterbook.events.store.scope import Scope
from meterbook.events.store.segment_files import SEGMENT_ROWS
from meterbook.events.store.segments import Segment, Sieve
from meterbook.events.store.sorting import InSeqOrder, sorter
from meterbook.storage import schema

Transaction = Callable[[], AbstractContextManager[Connection]]
# Changes or drops some events, each by what it is alone. It gives the same table if it does not.
Change = Callable[[pa.Table], pa.Table]


class Rewriting:
    """Call `prepare`, which holds no lock for long, and then `finish` under the write lock."""

    def __init__(
        self,
        log: Log,
        scope: Scope,
        change: Change,
        observe: Callable[[pa.Table, pa.Table], None],
        dry_run: bool,
    ) -> None:
        """`observe` is shown each segment's events once, before and after the change."""
        self._log, self._scope, self._change = log, scope, change
        self._observe, self._dry_run = observe, dry_run
        self._old, self._new, self._digests = list[int](), list[int](), list[Digested]()
        self._dropped = self._cut = 0

    def prepare(self) -> None:
        database = self._log.database
        with database.write() as tx:
            segments.seal(tx, self._log.now())
            self._cut = chain.head_of(tx).seq
        self._rewrite(replace(self._scope, through=self._cut), database.read, database.write)

    def finish(self, tx: Connection) -> list[Digested]:
        """Gives the new digests, which a decision in the same transaction must list."""
        rewritten.refuse_if_rewritten(tx, self._cut)
        segments.seal(tx, now := self._log.now())
        if self._scope.through > self._cut:
            held: Transaction = lambda: nullcontext(tx)  # noqa: E731
            self._rewrite(replace(self._scope, after=self._cut), held, held)
        if not self._dry_run:
            deleted = func.coalesce(schema.head.c.deleted, 0) + self._dropped
            tx.execute(update(schema.head).values(deleted=deleted))
            segments.swap(tx, self._old, self._new, now)
            # Those that a compaction has replaced hold the same events.
            replaced = select(schema.segments.c.id).where(~schema.segments.c.live)
            tx.execute(delete(schema.segment_files).where(schema.segment_files.c.id.in_(replaced)))
        return self._digests

    def _rewrite(self, scope: Scope, read: Transaction, write: Transaction) -> None:
        with read() as tx:
            pinned = segments.pin(tx, scope)
        changed = []
        for segment in pinned:
            if segment.first_seq <= self._cut < segment.last_seq:  # only a compaction joins those
                raise Refused(segments.OVERTAKEN)
            events = Sieve(Scope(), STORED.names).fetched(read, segment)
            self._observe(events, new := self._change(events))
            if new is not events:
                changed.append(segment)
                self._dropped += len(events) - len(new)
                if not self._dry_run:
                    self._store(segment, new, write)
        if changed:
            first, last = min(its.first_seq for its in changed), max(s.last_seq for s in changed)
            self._digests += self._new_digests(first, last, read)

    def _store(self, segment: Segment, events: pa.Table, write: Transaction) -> None:
        packed = segment_files.pack(events)
        with write() as tx:
            rewritten.refuse_if_rewritten(tx, self._cut)
            self._new += segments.store(tx, packed, self._log.now(), segment.run, live=False)
        self._old.append(segment.id)

    def _new_digests(self, first_seq: int, last_seq: int, read: Transaction) -> Iterator[Digested]:
        with read() as tx:
            batches = rewritten.digests(tx, first_seq, last_seq)
            span = Scope(after=batches[0].first_seq - 1, through=batches[-1].last_seq)
            pinned = segments.pin(tx, span)
        with sorter(STORED) as stored:
            stored.add(Sieve(span, STORED.names).fetched(read, segment) for segment in pinned)
            in_order = InSeqOrder(stored.ordered("seq", SEGMENT_ROWS))
            for run in _runs(batches):
                events = in_order.through(run[-1].last_seq)
                if (new := self._change(events)) is not events:
                    _check(events, run)
                    digest = segment_files.digest_of(new)
                    yield Digested(run[0].first_seq, run[-1].last_seq, len(new), digest)


def replaced_files(tx: Connection) -> tuple[list[Segment], list[str]]:
    """Outside the database: the segments of these books that are not in use; and others' files."""
    table, ending = schema.segments, f"-{ownership.mark_of(tx)}.parquet"
    found = segments.listed(tx, ~table.c.live, table.c.place.is_not(None))
    own = [segment for segment in found if str(segment.place).endswith(ending)]
    return own, [str(its.place) for its in found if not str(its.place).endswith(ending)]


def remove_replaced_files(log: Log) -> None:
    table = schema.segments
    with log.database.read() as tx:
        replaced, _ = replaced_files(tx)
    for segment in replaced:
        with log.database.write() as tx:
            # A move that is under way may have put it in force since.
            forget = update(table).where(table.c.id == segment.id, ~table.c.live)
            if tx.execute(forget, {"place": None}).rowcount:
                archive_files.remove(*str(segment.place).rsplit("/", 1))


def _runs(batches: Sequence[Digested]) -> Iterator[list[Digested]]:
    """Small batches share a digest, so that a decision need not list one for each request."""
    run, size = list[Digested](), 0
    for batch in batches:
        if run and size + batch.events > SEGMENT_ROWS:
            yield run
            run, size = [], 0
        run.append(batch)
        size += batch.events
    yield run


def _check(events: pa.Table, run: Sequence[Digested]) -> None:
    in_order = InSeqOrder(iter([events.combine_chunks()]))
    for batch in run:
        if not matches(in_order.through(batch.last_seq), batch):
            raise Damaged(
                f"the events of seq {batch.first_seq} to {batch.last_seq} are not those that were"
                " accepted, so nothing was changed; run `meterbook verify`"
            )
