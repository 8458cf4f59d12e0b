"""An import: one file's events, committed chunk by chunk, and resumed if it is cut short."""

from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct, field
from sqlalchemy import Connection, bindparam, select

from meterbook.core import codec
from meterbook.core.errors import NotFound, Refused
from meterbook.core.instants import from_micros, to_micros
from meterbook.events import set_aside, sources, staging
from meterbook.events.append import Appended, append, arrived
from meterbook.events.deduplication import archived_keys
from meterbook.events.deduplication.deduplicator import Counts, Mode
from meterbook.events.event import Chunk
from meterbook.events.store.chain import Log
from meterbook.storage import rows
from meterbook.storage.prepared import Prepared
from meterbook.storage.schema import imports, voided_imports

_CHUNKS_AHEAD = 40  # whose ids are looked for in one scan of the stream's archive
_IS_VOIDED = imports.c.id.in_(select(voided_imports.c.import_id)).label("voided")
_LISTED = select(imports, _IS_VOIDED).order_by(imports.c.id)
_BY_DIGEST = Prepared(_LISTED.where(imports.c.digest == bindparam("digest")))
_NAMES = [column.name for column in _LISTED.selected_columns]


class ImportFile(Protocol):
    """A file that has been read through, and found fit to import."""

    name: str

    @property
    def digest(self) -> str: ...
    def __len__(self) -> int: ...
    def chunk(self, number: int) -> Chunk: ...
    def chunks(self) -> Iterable[Chunk]: ...

    def carries(self, customer: str, kind: str, at: int, data: str, event_id: str) -> bool: ...


class Route(Struct, frozen=True):
    """How a file comes in."""

    source: str | None = None
    backfill: str | None = None
    correction: str | None = None  # the reason
    moves_source: bool = True  # not if other files may have earlier events
    version: str | None = None  # of a watched file, which is imported only once


class Import(Struct, kw_only=True):
    id: int
    file: str
    source: str | None
    backfill: str | None
    correction: bool
    actor: str
    started_at: datetime
    finished_at: datetime | None = None
    voided: bool = False
    received: int = 0  # rows
    counts: Counts = field(default_factory=Counts)
    deleted: int | None = None  # how many of its events the retention period has deleted
    # Its events lie between these seqs, perhaps among others'.
    first_seq: int = 0
    last_seq: int = 0
    # For resuming it: what was read, how many chunks are in, and how far they move the source.
    digest: str
    chunks: int = 0
    reach: int | None = None

    def add(self, appended: Appended) -> None:
        self.counts += appended.by_import.get(self.id, Counts())
        if appended.seqs and self.id in appended.by_import:
            self.first_seq, self.last_seq = self.first_seq or appended.seqs[0], appended.seqs[-1]


def deliver(
    log: Log, import_file: ImportFile, route: Route, progress: Callable[[int], None]
) -> Import:
    record, ahead, cut = None, range(0), 0
    while not (record and record.finished_at):
        if (number := record.chunks if record else 0) not in ahead and not route.backfill:
            ahead = range(number, min(number + _CHUNKS_AHEAD, len(import_file)))
            cut = archived_keys.index_ahead(log, (import_file.chunk(n).events for n in ahead))
        with log.database.write() as tx:
            # Read afresh each time: a second run of the same command may be sharing the work.
            record = find(tx, record.id) if record else _begun(tx, import_file, route)
            record = record or begin(log, tx, import_file, route)
            if record.voided:
                raise Refused(f"import {record.id} of {import_file.name} was voided while it ran")
            if not record.finished_at:
                mode = Mode(
                    correction=record.correction,
                    carried=import_file.carries,
                    grows=bool(route.version),
                    indexed_through=cut if record.chunks in ahead else 0,
                )
                _advance(tx, record, import_file, log.now(), mode)
                if record.source and not record.backfill:
                    # Rows come in any order, so only the whole file vouches for a time.
                    reach = record.reach if record.finished_at and route.moves_source else None
                    vouched = from_micros(reach) if reach else None
                    sources.record_delivery(tx, record.source, log.now(), vouched)
                save(tx, record)
        progress(record.chunks)
    return record


def receive(tx: Connection, record: Import, chunk: Chunk, now: datetime) -> pa.Table:
    """Count a chunk toward an import and keep its rejects. Gives its events, as they arrived."""
    record.received += chunk.events.num_rows + len(chunk.rejects)
    record.counts.rejected += len(chunk.rejects)
    set_aside.keep_rejects(tx, chunk.rejects, record.id, now)
    return arrived(chunk.events, to_micros(now), record.source, record.id)


def save_outcomes(tx: Connection, records: Iterable[Import], appended: Appended) -> None:
    """Add to each import what became of its events in a batch."""
    for record in records:
        record.add(appended)
        save(tx, record)


def _advance(
    tx: Connection, record: Import, import_file: ImportFile, now: datetime, mode: Mode
) -> None:
    chunk = import_file.chunk(record.chunks)
    record.chunks += 1
    record.finished_at = now if record.chunks == len(import_file) else None
    events = receive(tx, record, chunk, now)
    if record.backfill:
        staging.stage(tx, record.backfill, events, now)
        return
    record.add(appended := append([tx], events, now, mode))
    if record.source:
        reach = pc.max(sources.reaches(appended.taken)).as_py()
        record.reach = max(filter(None, [record.reach, reach]), default=None)


def _digest(import_file: ImportFile, route: Route) -> str:
    how = route.source, route.backfill, bool(route.correction)
    digest = codec.checksum(import_file.digest, *how)
    return f"{route.version}:{digest}" if route.version else digest


def versions_taken(tx: Connection, source: str) -> tuple[set[str], datetime | None]:
    """Of a source's watched files; and how far those that have not been voided reach."""
    query = select(imports.c.digest, imports.c.reach, _IS_VOIDED).where(
        imports.c.source == source,
        imports.c.digest.contains(":"),
        imports.c.finished_at.is_not(None) | _IS_VOIDED.element,
    )
    found = tx.execute(query).all()
    reach = max((row.reach or 0 for row in found if not row.voided), default=0)
    return {row.digest.partition(":")[0] for row in found}, from_micros(reach) if reach else None


def _begun(tx: Connection, import_file: ImportFile, route: Route) -> Import | None:
    if route.version:
        return next(iter(_read(_BY_DIGEST.rows(tx, digest=_digest(import_file, route)))), None)
    candidates = cut_short(tx) if len(import_file) > 1 else []
    return next(
        (record for record in candidates if record.digest == _digest(import_file, route)), None
    )


def begin(log: Log, tx: Connection, import_file: ImportFile, route: Route) -> Import:
    """A new import, to be saved in the same transaction."""
    record = Import(
        id=rows.next_id(tx, imports),
        file=import_file.name,
        source=route.source,
        backfill=route.backfill,
        correction=bool(route.correction),
        actor=log.actor,
        started_at=log.now(),
        digest=_digest(import_file, route),
    )
    if route.correction:
        summary = f"imported {import_file.name} as a correction (import {record.id})"
        log.decide(tx, "import.correct", summary, route.correction, import_id=record.id)
    return record


def of_hour(
    tx: Connection, sender: str, source: str | None, backfill: str | None, now: datetime
) -> Import:
    """The import that takes all that a sender delivers in this hour. A void starts another."""
    name = f"{sender}, {now:%Y-%m-%d %H}:00Z"
    digest = codec.checksum(name, backfill)
    if going := [
        record for record in _read(_BY_DIGEST.rows(tx, digest=digest)) if not record.voided
    ]:
        going[0].finished_at = now
        return going[0]
    record = Import(
        id=rows.next_id(tx, imports),
        file=name,
        source=source,
        backfill=backfill,
        correction=False,
        actor=sender,
        started_at=now,
        finished_at=now,
        digest=digest,
    )
    save(tx, record)
    return record


def save(tx: Connection, record: Import) -> None:
    row = {column.name: getattr(record, column.name) for column in imports.c}
    rows.put(tx, imports, [row | {"counts": codec.encode(record.counts)}])


def find(tx: Connection, import_id: int) -> Import:
    if not (rows.is_id(import_id) and (found := listed(tx, imports.c.id == import_id))):
        raise NotFound(f"there is no import {import_id}; `meterbook events imports` lists them")
    return found[0]


def listed(tx: Connection, *conditions: Any, limit: int | None = None) -> list[Import]:
    return _read(tx.execute(_LISTED.where(*conditions).limit(limit)))


def _read(found: Iterable[Sequence[Any]]) -> list[Import]:
    return [
        Import(**{**row, "counts": codec.decode(row["counts"], Counts)})
        for row in (dict(zip(_NAMES, values, strict=True)) for values in found)
    ]


def cut_short(tx: Connection) -> list[Import]:
    """The imports that are running, or that stopped part way and were not voided."""
    return [record for record in listed(tx, imports.c.finished_at.is_(None)) if not record.voided]
