"""Checks the stored log against its chain of checksums, and says where it differs."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from msgspec.structs import astuple
from sqlalchemy import Connection, select

from meterbook.core import codec
from meterbook.core.errors import Damaged
from meterbook.events import deletions
from meterbook.events.deduplication import keys
from meterbook.events.event import STORED, fingerprint_of
from meterbook.events.store import (
    archived,
    chain,
    key_index,
    outlines,
    recent,
    rewritten,
    segment_files,
    segments,
)
from meterbook.events.store.rewritten import Digested
from meterbook.events.store.scope import Scope
from meterbook.events.store.segment_files import SEGMENT_ROWS
from meterbook.events.store.sorting import InSeqOrder, sorter
from meterbook.events.trimming import trimming_of
from meterbook.storage import backup, schema
from meterbook.storage.database import Database

_MOST_NAMED = 10


class Mismatch(Struct, frozen=True):
    where: str
    problem: str
    # Where a document's figure differs from its recomputation:
    document: str | None = None
    field: str | None = None
    issued: Any = None
    recomputed: Any = None


class Integrity(Struct, frozen=True):
    events: int
    mismatches: list[Mismatch]
    checksums: dict[int, str]  # the chain's value at each cut
    deleted: int = 0  # how many of the events the retention period has deleted


def check(database: Database, with_archive: bool = True) -> Integrity:
    if problem := backup.damage_in_file(database):
        raise Damaged(f"{database.name} is damaged: {problem}; restore it from a backup")
    with database.read() as tx:
        last = chain.head_of(tx)
        batches = tx.execute(select(schema.batches).order_by("last_seq")).all()
        decisions = tx.execute(select(schema.decisions)).all()
        revisions = tx.execute(select(schema.revisions)).all()
        voided = tx.execute(select(schema.voided_imports)).all()
        gone = tx.scalar(select(schema.head.c.deleted)) or 0
        pinned, unsealed = segments.pin(tx, Scope()), list(recent.batches(tx, 0))
        archive = tx.execute(select(*schema.archived_batches.c["last_seq", "digest"]))
        in_archive = {row.last_seq: row.digest for row in archive}
        try:
            changed, in_books = rewritten.in_force(tx), rewritten.digests(tx)
            deleted, stored = deletions.as_decided(tx), deletions.load(tx)
        except Damaged as error:
            return Integrity(last.events, [Mismatch("the history", str(error))], {})
    listed = _listed_batches(decisions)
    entries = {row.last_seq: row for row in batches if row.last_seq not in listed}
    entries |= {row.seq: row for row in decisions}
    found = [*_broken_links(entries, last, changed.decisions), *_changed_records(batches, listed)]
    found += (
        Mismatch(f"the archived batch up to seq {seq}", "its record was changed")
        for seq, digest in in_archive.items()
        if digest != changed.archived.get(seq)
    )
    found += (
        Mismatch(f"the deleted time of {name}", "it is not what the history says")
        for name in sorted({name for name, _ in deleted.items() ^ stored.items()})
    )
    with sorter(STORED) as events:
        events.add(_readable(database, pinned, found))
        events.add([recent.table_of([event for _, its in unsealed for event in its or ()])])
        corrections = events.session.execute(
            "SELECT seq, corrects FROM events WHERE corrects > 0"
        ).fetchall()
        found += _changed_batches(database, events.ordered("seq", SEGMENT_ROWS), in_books)
    for batch in batches if with_archive else ():
        found += _changed_in_archive(database, batch) if batch.last_seq in in_archive else ()
    corrections += (
        (row.seq, row.origin)
        for row in revisions
        if row.occurred_at is not None
        and deleted[row.customer].covers(max(row.occurred_at, row.previous_at), row.seq)
    )
    found += _unfounded_revisions(decisions, corrections, revisions, voided)
    checksums = {0: ""} | {seq: row.checksum for seq, row in entries.items()}
    return Integrity(last.events, found, checksums, gone)


def _broken_links(
    entries: dict[int, Any], last: chain.Head, changed: dict[int, str]
) -> Iterator[Mismatch]:
    checksum, seq = "", 0
    for seq, entry in sorted(entries.items()):
        if not rewritten.is_linked(checksum, row := entry._asdict(), changed):
            where = f"decision {seq}" if "kind" in row else _batch_name(entry)
            yield Mismatch(where, "its record was changed, or the entry before it is missing")
        checksum = entry.checksum
    if (seq, checksum) != (last.seq, last.checksum):
        yield Mismatch(f"the log after seq {seq}", f"it should go on to seq {last.seq}")


def _listed_batches(decisions: Sequence[Any]) -> dict[int, str]:
    """The checksums of the batches that an upgrade brought in from Flink's archive, by last seq.

    Their events kept their seqs, so they could not join the chain there. A decision lists them.
    """
    details = (codec.decode(row.detail, dict) for row in decisions if row.kind == "archive.import")
    return {seq: checksum for detail in details for seq, checksum in detail["batches"]}


def checksum_before(tx: Connection, seq: int) -> str:
    """The chain's value before a decision."""
    decisions, batches = schema.decisions.c, schema.batches.c
    imported = tx.execute(select(schema.decisions).where(decisions.kind == "archive.import")).all()
    listed, ends = _listed_batches(imported), [(0, "")]
    for place, checksum in (
        (decisions.seq, decisions.checksum),
        (batches.last_seq, batches.checksum),
    ):
        earlier = select(place, checksum).where(place < seq).order_by(place.desc())
        found = tx.execute(earlier.limit(len(listed) + 1))
        ends += ((at, its) for at, its in found if listed.get(at) != its)
    return max(ends)[1]


def _changed_records(batches: Sequence[Any], listed: dict[int, str]) -> Iterator[Mismatch]:
    for batch in batches:
        if checksum := listed.get(batch.last_seq):
            row = batch._asdict()
            if not (row.pop("checksum") == codec.checksum(row) == checksum):
                yield Mismatch(_batch_name(batch), "its record was changed")


def _readable(
    database: Database, pinned: Sequence[segments.Segment], found: list[Mismatch]
) -> Iterator[pa.Table]:
    for segment in pinned:
        where = f"segment {segment.id} (seq {segment.first_seq} to {segment.last_seq})"
        try:
            with database.read() as tx:
                parquet = segments.fetch(tx, segment)
            events = segment_files.from_parquet(parquet, STORED.names).cast(STORED)
            events.validate(full=True)
        except (Damaged, pa.ArrowException, OSError, ValueError):
            found.append(Mismatch(where, "its file is missing or cannot be read"))
            continue
        ranges = astuple(segment_files.ranges_of(events))
        if not segments.is_intact(segment, parquet):
            found.append(Mismatch(where, "its file is not the one that was written"))
        elif ranges != astuple(segment)[: len(ranges)]:
            found.append(Mismatch(where, "its listed ranges are not those of its events"))
        yield events


def _changed_batches(
    database: Database, reader: Iterator[pa.Table], batches: Sequence[Digested]
) -> Iterator[Mismatch]:
    in_order = InSeqOrder(reader)
    for batch in batches:
        if not matches(events := in_order.through(batch.last_seq), batch):
            with database.read() as tx:
                yield from _located(tx, batch, events)
    if extra := in_order.count_rest():
        yield Mismatch("the end of the log", f"{extra:,} stored events belong to no batch")


def matches(events: pa.Table, batch: Digested) -> bool:
    return (events.num_rows, segment_files.digest_of(events)) == (batch.events, batch.digest)


def _changed_in_archive(database: Database, row: Any) -> Iterator[Mismatch]:
    try:
        with database.read() as tx:
            (batch,) = archived.listed(tx, schema.archived_batches.c.last_seq == row.last_seq)
            root, _ = archived.root_of(tx), outlines.load(tx, batch)
    except Damaged as error:
        yield Mismatch(_batch_name(row), str(error))
        return
    for file in batch.files:
        try:
            archived.intact(root, file)
        except Damaged as error:
            yield Mismatch(_batch_name(row), str(error))


def _located(tx: Connection, batch: Any, events: pa.Table) -> Iterator[Mismatch]:
    """Name the events of a changed batch, from the fingerprints kept with their keys."""
    table = schema.imports
    theirs = (table.c.first_seq <= batch.last_seq) & (table.c.last_seq >= batch.first_seq)
    files = ", ".join(tx.scalars(select(table.c.file).where(theirs).limit(_MOST_NAMED)))
    problem = "its events do not match its checksum"
    if events.num_rows != batch.events:
        problem = f"it had {batch.events:,} events and now has {events.num_rows:,}"
    yield Mismatch(f"{_batch_name(batch)}, from {files}", problem)
    firsts = events.filter(pc.is_null(events["corrects"])).select(STORED.names[:7]).to_pylist()
    # An event that has lost fields has the fingerprint of what was sent, so it cannot be judged.
    trimming = trimming_of(tx)
    names, types = (trimming.erased, trimming.rules) if trimming else ({}, {})
    whole = (its for its in firsts if its["customer"] not in names and its["type"] not in types)
    suspects = (event for event in whole if not _is_as_claimed(tx, event))
    for event, _ in zip(suspects, range(_MOST_NAMED), strict=False):
        where = f"event {event['id']} of {event['customer']} (seq {event['seq']})"
        yield Mismatch(where, "it is not the event that was accepted")


def _is_as_claimed(tx: Connection, event: dict[str, Any]) -> bool:
    key = keys.full_key(tx, event["customer"], event["type"], event["id"] or "")
    mark = fingerprint_of(event["occurred_at"] or 0, (event["data"] or "").encode())
    return bool(key) and key_index.find(tx, pa.array([key])) == [(key, event["seq"], mark)]


def _unfounded_revisions(
    decisions: Sequence[Any],
    corrections: Sequence[tuple[int, int]],
    revisions: Sequence[Any],
    voided: Sequence[Any],
) -> Iterator[Mismatch]:
    subjects = {"event.void": "origin", "import.void": "import_id"}
    founded = set(corrections) | {
        (decision.seq, codec.decode(decision.detail, dict).get(subjects[decision.kind]))
        for decision in decisions
        if decision.kind in subjects
    }
    in_force = {(revision.seq, revision.origin) for revision in revisions}
    in_force |= {(void.seq, void.import_id) for void in voided}
    for seq in sorted({seq for seq, _ in founded ^ in_force}):
        yield Mismatch(f"the void or correction at seq {seq}", "it does not match the log")


def _batch_name(batch: Any) -> str:
    return f"batch of seq {batch.first_seq} to {batch.last_seq}"
