"""What the books that are being replaced know, and the backup does not."""

from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, func, select

from meterbook.core import codec
from meterbook.core.errors import MeterbookError
from meterbook.events import cancelling, sources
from meterbook.events.cancelling import Cancellation
from meterbook.events.sources import LostArrivals
from meterbook.events.store import chain
from meterbook.events.store.chain import Log
from meterbook.events.store.ownership import RESTORE
from meterbook.invoicing.documents import numbering
from meterbook.restoring import revocations
from meterbook.storage import backup, move_mark, rows, schema, setup
from meterbook.storage.schema import batches, decisions, documents, endpoints

# What arrives and is kept outside the log's batches.
_KEPT_APART = (schema.staged, schema.rejects, schema.conflicts)


class Since(Struct, frozen=True, kw_only=True):
    # Whether the old books went on from the backup, and so know all that has happened since.
    is_complete: bool = False
    numbers: Sequence[str] = ()
    serials: Mapping[str, int] = {}
    gaps: Sequence[LostArrivals] = ()
    cancellations: Sequence[Cancellation] = ()
    ended_access: Collection[str] = ()  # as `revocations` knows it
    webhooks: Sequence[Any] = ()  # their rows
    end: tuple[int, str] | None = None  # their last seq, and the chain's checksum there


class _LastRestore(Struct, frozen=True):
    """What the old books' own last restore knew of the books before them."""

    ended: Sequence[str] = ()
    replaced: tuple[int, str] | None = None


def known_to(old: Log, copy: Connection) -> Since:
    try:
        setup.prepare(old.database, old.now, old.actor)
        with old.database.read() as tx:
            since = Since(
                numbers=tx.scalars(select(documents.c.number).order_by(documents.c.id)).all(),
                serials=numbering.last_serials(tx),
                ended_access={*revocations.ended(tx), *_last_restore(tx).ended},
            )
            # Books that have moved know nothing of what has happened at their new place.
            if move_mark.read(tx) or not _went_on_from(tx, copy):
                return since
            end = chain.head_of(tx)
            return replace(
                since,
                is_complete=True,
                gaps=[*_gaps(tx, copy, old.now())],
                cancellations=[*cancelling.missing_from(copy, tx)],
                webhooks=tx.execute(select(endpoints)).all(),
                end=(end.seq, end.checksum),
            )
    except (MeterbookError, ValueError):  # they are gone or damaged, hence the restore
        return Since()


def _last_restore(tx: Connection) -> _LastRestore:
    seq = chain.last_decision(tx, RESTORE)
    detail = tx.scalar(select(decisions.c.detail).where(decisions.c.seq == seq))
    return codec.decode(detail or "{}", _LastRestore)


def _went_on_from(old: Connection, copy: Connection) -> bool:
    """Books that were made anew after a loss did not, and nor did an earlier copy."""
    end = chain.head_of(copy)
    if backup.was_copied_from(old, end.seq):  # it was put in the place of the books that did
        return False
    if chain.has_entry(old, end.seq, end.checksum):
        return True
    # After a restore of their own they lack the backup's end, but have kept what was known then.
    first = select(decisions.c.checksum).order_by(decisions.c.seq).limit(1)
    return bool(chain.last_decision(old, RESTORE)) and old.scalar(first) == copy.scalar(first)


def _gaps(old: Connection, copy: Connection, now: datetime) -> Iterator[LostArrivals]:
    replaced = _last_restore(old).replaced
    is_undone = replaced is not None and chain.has_entry(copy, *replaced)
    if (earlier := sources.open_gap(old)) and not is_undone:
        yield earlier

    def is_lost(seq: int) -> bool:
        query = select(batches.c.checksum).where(batches.c.last_seq >= seq)
        query = query.order_by(batches.c.last_seq).limit(1)
        theirs = old.scalar(query)
        return theirs is None or theirs != copy.scalar(query)

    first_lost = bisect_left(range(chain.head_of(old).seq + 1), True, key=is_lost)
    span = select(func.min(batches.c.at), func.max(batches.c.at), func.sum(batches.c.events))
    start, end, events = old.execute(span.where(batches.c.last_seq >= first_lost)).one()
    if any(rows.count(old, table) > rows.count(copy, table) for table in _KEPT_APART):
        yield LostArrivals(last_change(copy, now), now, int(events or 0))
    elif events:
        yield LostArrivals(start, end, int(events))


def last_change(tx: Connection, now: datetime) -> datetime:
    """The backup has all that had arrived before this."""
    times = (tx.scalar(select(func.max(table.c.at))) for table in (batches, decisions))
    return min(now, max(filter(None, times), default=now))
