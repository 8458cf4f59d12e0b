"""Commits a batch of the archive: its manifest, what was set aside, and its sources' positions."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, cast

import pyarrow.compute as pc
from msgspec import Struct
from msgspec.structs import asdict, replace
from sqlalchemy import Connection, select

from meterbook.event import Chunk, with_column
from meterbook.instants import from_micros, to_micros
from meterbook.log import archive, chain, imports, keys, set_aside, sources
from meterbook.log.append import append, arrived
from meterbook.log.archive import Archive, Kind, Manifest, Part
from meterbook.log.chain import Log
from meterbook.log.imports import Import
from meterbook.log.outcomes import Claim, Counts, Delivered, Judge, Mode
from meterbook.log.versions import Version, Versions
from meterbook.storage import rows, schema
from meterbook.storage.schema import archived, revisions

Move = Callable[[Connection, Part, datetime, datetime | None], None]


class Findings(Struct, frozen=True):
    """What the jobs found. Rows are those of the tables in `intake.repeats`."""

    batch: str
    parts: Sequence[Part]
    uncommitted: int  # the base of its seqs so far
    read_at: int
    others: Sequence[Chunk]  # rejects, and events of types that the database keeps
    outcomes: Sequence[Any]
    doubtful: Sequence[Any]
    copies: Sequence[Any]
    hours: Sequence[Any]


def add_batch(
    log: Log, tx: Connection, before: Archive, found: Findings, files: Any, move: Move
) -> Counts:
    commit = _Commit(log, tx, found)
    for row in found.outcomes:
        record = commit.records[row["part"]]
        record.received += row["events"]
        record.counts += (
            Counts() if row["outcome"] == "doubtful" else Counts(**{row["outcome"]: row["events"]})
        )
        commit.reached(record, row["reach"])
    aliases, repeats = commit.judge_repeats()
    for kind, lines in zip(("aliases", "repeats"), (aliases, repeats), strict=True):
        folder = before.folder(cast(Kind, kind), found.batch)
        if lines:
            folder.write(kind, lines)
        files = {**files, kind: folder.sealed()}
    manifest = commit.manifest(files)
    summary = f"archived {manifest.events:,} events as the batch {found.batch}"
    seq = log.decide(tx, archive.ENTRY, summary, skip=found.parts[-1].last, **asdict(manifest))
    rows.add(tx, archived, [{**row, "seq": seq} for row in found.hours])
    keys.number_streams(tx, {(row["customer"], row["type"]) for row in found.hours})
    for chunk in found.others:
        commit.take(chunk)
    for part, record in zip(manifest.parts, commit.records, strict=True):
        imports.save(tx, record)
        move(tx, part, commit.now, from_micros(record.reach) if record.reach else None)
    return sum((one.counts for one in commit.records), Counts())


class _Commit:
    def __init__(self, log: Log, tx: Connection, found: Findings) -> None:
        self._tx, self._found, self.now = tx, found, log.now()
        self._base = base = chain.head_of(tx).seq
        self._firsts, first_id = (
            [one.first for one in found.parts],
            rows.next_id(tx, schema.imports),
        )
        self.records = [
            Import(
                id=import_id,
                file=part.name,
                source=part.source,
                backfill=None,
                correction=False,
                actor=log.actor,
                started_at=from_micros(found.read_at),
                finished_at=self.now,
                digest=found.batch,
                first_seq=base + part.first,
                last_seq=base + part.last,
            )
            for import_id, part in enumerate(found.parts, first_id)
        ]

    def reached(self, record: Import, at: int | None) -> None:
        if at:
            record.reach = max(record.reach or 0, min(at, self._found.read_at))

    def _placed(self, n: int) -> tuple[Import, int]:
        """A line's import, and its row or offset there."""
        place = bisect_right(self._firsts, n) - 1
        return self.records[place], n - self._firsts[place] + self._found.parts[place].first_row

    def manifest(self, files: Any) -> Manifest:
        found = self._found
        accepted = [row for row in found.outcomes if row["outcome"] == "accepted"]
        return Manifest(
            batch=found.batch,
            base=self._base,
            at=self.now,
            parts=[
                replace(it, import_id=one.id)
                for it, one in zip(found.parts, self.records, strict=True)
            ],
            files=files,
            events=sum(row["events"] for row in accepted),
            digest=sum(row["digest"] for row in accepted),
            first_at=min((row["first_at"] for row in found.hours), default=0),
            last_at=max((row["last_at"] for row in found.hours), default=0),
        )

    def _committed(self, seq: int) -> int:
        uncommitted = self._found.uncommitted
        return seq - uncommitted + self._base if seq > uncommitted else seq

    def judge_repeats(self) -> tuple[list[bytes], list[bytes]]:
        """Those that are no exact copy, by the rules for any repeat. Gives aliases and repeats."""
        events = [self._delivered(row["line"]) for row in self._found.doubtful]
        doubtful, versions = {one.seq for one in events}, Versions([self._tx])
        claims: dict[bytes, Claim] = {}
        revised = set(self._tx.scalars(select(revisions.c.origin))) if events else set()
        for event, row in zip(events, self._found.doubtful, strict=True):
            for key, side in zip(event.keys, "ab", strict=False):
                seq, at, data = (row[f"{side}_{name}"] for name in ("seq", "at", "data"))
                if (seq := self._committed(seq)) not in doubtful:  # else the judge will come to it
                    claims[key] = seq, 0
                    if data and seq not in revised:
                        data = archive.canonical([data])[0].as_py()
                        versions.put(Version(seq, at, data, 0, False, False, at, data, 0))
        judge = Judge(claims, versions, Mode(), lambda _: set())
        judge.decide(sorted(events, key=lambda one: one.seq))
        by_id = {one.id: one for one in self.records}
        for event, _ in judge.duplicates:
            by_id[event.import_id].counts.duplicate += 1
        for event, _ in judge.conflicts:
            by_id[event.import_id].counts.conflict += 1
        set_aside.keep_conflicts(self._tx, judge.conflicts, self._base)
        again = {(event.import_id, origin) for event, origin in judge.duplicates}
        again |= {
            (self.records[it["part"]].id, self._committed(it["seq"])) for it in self._found.copies
        }
        aliases = [b"%d\t%s" % (seq, key) for key, (seq, _) in judge.new_claims.items()]
        return aliases, [b"%d\t%d" % one for one in sorted(again)]

    def _delivered(self, line: str) -> Delivered:
        n, customer, kind, at, name, _, second, data = line.split("\t")
        record, row = self._placed(int(n))
        return Delivered(
            seq=self._base + int(n),
            customer=customer,
            type=kind,
            occurred_at=int(at),
            id=name,
            data=archive.canonical([data])[0].as_py(),
            row=row,
            key=f"{customer}\t{kind}\t{name}".encode(),
            request_key=f"{customer}\t{kind}\t{second}".encode() if second else None,
            fingerprint=1,  # like no claim's, so that the contents are compared
            by_content=False,
            stamped=False,
            import_id=record.id,
            ingested_at=to_micros(self.now),
        )

    def take(self, chunk: Chunk) -> None:
        for reject in chunk.rejects:
            record, row = self._placed(reject.row)
            record.received += 1
            record.counts.rejected += 1
            set_aside.keep_rejects(self._tx, [replace(reject, row=row)], record.id, self.now)
        for part, record in zip(self._found.parts, self.records, strict=True):
            events = chunk.events.filter(
                (pc.field("row") >= part.first) & (pc.field("row") <= part.last)
            )
            if events.num_rows:
                events = with_column(
                    events, "row", pc.add(events["row"], part.first_row - part.first)
                )
                events = arrived(
                    events.sort_by("row"), to_micros(self.now), record.source, record.id
                )
                record.received += events.num_rows
                record.add(append([self._tx], events, self.now, Mode()))
                self.reached(record, pc.max(sources.reaches(events)).as_py())
