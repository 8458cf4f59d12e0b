"""Moves events out of the database, to Parquet files on a disk or S3. They stay in the log."""

from collections.abc import Callable, Iterator

import pyarrow as pa
import pyarrow.compute as pc
from sqlalchemy import delete, update

from meterbook.core import codec
from meterbook.core.errors import Refused, Unavailable
from meterbook.core.instants import from_micros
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
from meterbook.events.store.scope import Scope
from meterbook.events.store.segment_files import Packed
from meterbook.events.store.segments import Segment
from meterbook.storage import schema

_TABLE = schema.segments


def offload(
    log: Log, scope: Scope, is_old: Callable[[pa.Table], pa.Array], root: str
) -> Iterator[pa.Table]:
    """A segment at a time, each for good. Gives the events as they move."""
    with log.database.read() as tx:
        pinned, cut = segments.pin(tx, scope), chain.head_of(tx).seq
    for segment in (segment for segment in pinned if not segment.place):
        events = segments.Sieve(Scope(), STORED.names).fetched(log.database.read, segment)
        if len(old := events.filter(chosen := is_old(events))):
            _split(log, segment, old, events.filter(pc.invert(chosen)), root, cut)
            yield old


def in_database(log: Log, scope: Scope, columns: list[str]) -> Iterator[pa.Table]:
    """The events in the scope that have not moved."""
    sieve = segments.Sieve(scope, columns)
    with log.database.read() as tx:
        pinned, unsealed = segments.pin(tx, scope), sieve.unsealed(tx)
    for segment in (segment for segment in pinned if not segment.place):
        yield sieve.fetched(log.database.read, segment)
    yield unsealed


def _split(log: Log, segment: Segment, old: pa.Table, rest: pa.Table, root: str, cut: int) -> None:
    types = codec.encode(sorted(pc.unique(old["type"]).to_pylist()))
    names = dict(_written(log, packed, types, root) for packed in segment_files.pack(old))
    staying = segment_files.pack(rest)
    try:
        with log.database.write() as tx:
            rewritten.refuse_if_rewritten(tx, cut)
            if segments.listed(tx, _TABLE.c.id.in_(names), _TABLE.c.place.is_(None)):
                raise Refused("another run has cleared away this one's files; run it again")
            kept = segments.store(tx, staying, log.now(), segment.run, live=False)
            segments.swap(tx, [segment.id], [*names, *kept], log.now())
    except Refused:
        for name in names.values():
            archive_files.remove(root, name)
        raise


def _written(log: Log, packed: Packed, types: str, root: str) -> tuple[int, str]:
    """A hidden segment names the file first, so that a run that is killed leaves none unknown."""
    with log.database.write() as tx:
        (number,) = segments.store(tx, [packed], log.now(), live=False)
        (hidden,) = segments.listed(tx, _TABLE.c.id == number)
        month = f"{from_micros(hidden.first_at):%Y-%m}"
        name = f"{month}/{number}-{hidden.digest}-{ownership.mark_of(tx)}.parquet"
        moved = {"place": f"{root}/{name}", "types": types}
        tx.execute(update(_TABLE).where(_TABLE.c.id == number), moved)
        tx.execute(delete(schema.segment_files).where(schema.segment_files.c.id == number))
    archive_files.write(root, name, packed[1])
    if not segments.is_intact(hidden, bytes(archive_files.fetch(root, name) or b"")):
        raise Unavailable(f"{root}/{name} does not hold what was written, so its events stay")
    return number, name
