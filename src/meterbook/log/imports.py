"""An import: one file's events, committed chunk by chunk, and resumed if it is cut short."""

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from sqlalchemy import Connection, Row, insert, select, update

from meterbook import codec
from meterbook.errors import NotFound, Refused
from meterbook.instants import from_micros, to_micros
from meterbook.log import set_aside, sources, staging
from meterbook.log.append import append, arrived
from meterbook.log.chain import Log
from meterbook.log.outcomes import Counts, Mode
from meterbook.log.set_aside import Reject
from meterbook.storage import rows
from meterbook.storage.schema import imports, voided_imports


class Chunk(Struct, frozen=True):
    events: pa.Table
    rejects: Sequence[Reject]


class Parcel(Protocol):
    """A file that has been read through, and found fit to import."""

    name: str

    @property
    def digest(self) -> str: ...
    def __len__(self) -> int: ...
    def chunk(self, number: int) -> Chunk: ...
    def carries(self, customer: str, kind: str, occurred_at: int, data: str) -> bool: ...


class Route(Struct, frozen=True):
    """How a file comes in."""

    source: str | None = None
    backfill: str | None = None
    correction: str | None = None  # the reason


class Import(Struct, frozen=True):
    id: int
    file: str
    source: str | None
    backfill: str | None
    correction: bool
    actor: str
    started_at: datetime
    finished_at: datetime | None
    voided: bool
    counts: Counts


def deliver(
    log: Log, parcel: Parcel, route: Route, progress: Callable[[int], None]
) -> tuple[int, Counts]:
    import_id = None
    while True:
        with log.database.write() as tx:
            import_id = import_id or _unfinished(tx, parcel, route) or begin(log, tx, parcel, route)
            # Read afresh each time: a second run of the same command may be sharing the work.
            record = find(tx, import_id)
            if record.voided:
                raise Refused(f"import {import_id} of {parcel.name} was voided while it ran")
            counts = codec.decode(record.counts, Counts)
            if not record.finished_at:
                counts = _advance(log, tx, record, parcel, counts)
        progress(record.chunks + 1)
        if record.chunks + 1 >= len(parcel):
            return import_id, counts


def _advance(
    log: Log, tx: Connection, record: Row[*tuple[Any, ...]], parcel: Parcel, counts: Counts
) -> Counts:
    now, chunk, reach = log.now(), parcel.chunk(record.chunks), record.reach
    events = arrived(chunk.events, to_micros(now), record.source, record.id)
    set_aside.keep_rejects(tx, chunk.rejects, record.id, now)
    counts += Counts(rejected=len(chunk.rejects))
    finished = record.chunks + 1 >= len(parcel)
    if record.backfill:
        staging.stage(tx, record.backfill, events, now)
    else:
        mode = Mode(correction=record.correction, carried=parcel.carries)
        appended = append([tx], events, now, mode)
        counts += appended.counts
        if record.source:
            reach = max(reach or 0, pc.max(sources.reaches(appended.taken)).as_py() or 0) or None
            # Rows come in any order, so only the whole file vouches for a time.
            vouched = from_micros(reach) if finished and reach else None
            sources.record_delivery(tx, record.source, now, vouched)
    progress = {"chunks": record.chunks + 1, "counts": codec.encode(counts), "reach": reach}
    done = {"finished_at": now if finished else None}
    tx.execute(update(imports).where(imports.c.id == record.id), progress | done)
    return counts


def _digest(parcel: Parcel, route: Route) -> str:
    return codec.checksum(parcel.digest, route.source, route.backfill, bool(route.correction))


def _unfinished(tx: Connection, parcel: Parcel, route: Route) -> int | None:
    if len(parcel) == 1:
        return None
    same = select(imports.c.id).where(
        imports.c.digest == _digest(parcel, route),
        imports.c.finished_at.is_(None),
        imports.c.id.not_in(select(voided_imports.c.import_id)),
    )
    found: int | None = tx.scalar(same.limit(1))
    return found


def begin(log: Log, tx: Connection, parcel: Parcel, route: Route) -> int:
    import_id = rows.next_id(tx, imports)
    record = {
        "id": import_id,
        "name": parcel.name,
        "digest": _digest(parcel, route),
        "source": route.source,
        "backfill": route.backfill,
        "correction": bool(route.correction),
        "actor": log.actor,
        "started_at": log.now(),
        "counts": codec.encode(Counts()),
    }
    tx.execute(insert(imports), record | dict.fromkeys(["chunks", "first_seq", "last_seq"], 0))
    if route.correction:
        summary = f"imported {parcel.name} as a correction (import {import_id})"
        log.decide(tx, "import.correct", summary, route.correction, import_id=import_id)
    return import_id


def add_counts(tx: Connection, import_id: int, counts: Counts, now: datetime) -> None:
    """For an import whose events are appended by a backfill's approval, or by a replay."""
    record = find(tx, import_id)
    total = codec.decode(record.counts, Counts) + counts
    done = {"counts": codec.encode(total), "finished_at": record.finished_at or now}
    tx.execute(update(imports).where(imports.c.id == import_id), done)


_WITH_VOID = select(imports, voided_imports.c.seq.label("voided")).outerjoin(
    voided_imports, voided_imports.c.import_id == imports.c.id
)


def find(tx: Connection, import_id: int) -> Row[*tuple[Any, ...]]:
    in_range = 0 < import_id < 1 << 62
    record = tx.execute(_WITH_VOID.where(imports.c.id == import_id)).first() if in_range else None
    if record is None:
        raise NotFound(f"there is no import {import_id}; `meterbook events imports` lists them")
    return record


def listed(tx: Connection, *conditions: Any) -> list[Import]:
    return [
        Import(
            *(r.id, r.name, r.source, r.backfill, r.correction, r.actor),
            *(r.started_at, r.finished_at, bool(r.voided), codec.decode(r.counts, Counts)),
        )
        for r in tx.execute(_WITH_VOID.where(*conditions).order_by(imports.c.id))
    ]


def cut_short(tx: Connection) -> list[Import]:
    """The imports that are running, or that stopped part way and were not voided."""
    return listed(tx, imports.c.finished_at.is_(None), voided_imports.c.seq.is_(None))
