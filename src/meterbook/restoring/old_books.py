"""What the books that are being replaced know, and the backup does not."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from msgspec import Struct
from sqlalchemy import Connection, func, select

from meterbook.access import keys
from meterbook.billing import numbering
from meterbook.billing.horizon import RESTORE
from meterbook.errors import MeterbookError
from meterbook.log import chain, sources
from meterbook.log.chain import Log
from meterbook.log.sources import Gap
from meterbook.storage import schema, setup
from meterbook.storage.schema import batches, decisions, documents, endpoints, portal_links

# What arrives and is kept outside the log's batches.
_KEPT_APART = (schema.staged, schema.rejects, schema.conflicts)


class Since(Struct, frozen=True, kw_only=True):
    # Whether the old books went on from the backup, and so know all that has happened since.
    is_complete: bool = False
    numbers: Sequence[str] = ()
    serials: Mapping[str, int] = {}
    gaps: Sequence[Gap] = ()
    revoked_keys: Sequence[str] = ()
    revoked_links: Sequence[int] = ()
    webhooks: Sequence[Any] = ()  # their rows


def known_to(old: Log, backup: Connection) -> Since:
    try:
        setup.prepare(old.database, old.now, old.actor)
        with old.database.read() as tx:
            numbers = tx.scalars(select(documents.c.number).order_by(documents.c.id)).all()
            serials = numbering.last_serials(tx)
            if not _went_on_from(tx, backup):
                return Since(numbers=numbers, serials=serials)
            return Since(
                is_complete=True,
                numbers=numbers,
                serials=serials,
                gaps=[*_gaps(tx, backup, old.now())],
                revoked_keys=[one.name for one in keys.listed(tx) if one.revoked_at],
                revoked_links=tx.scalars(
                    select(portal_links.c.id).where(portal_links.c.revoked)
                ).all(),
                webhooks=tx.execute(select(endpoints)).all(),
            )
    except (MeterbookError, ValueError):  # they are gone or damaged, hence the restore
        return Since()


def _went_on_from(old: Connection, backup: Connection) -> bool:
    """Books that were made anew after a loss did not, and nor did an earlier copy."""
    end = chain.head_of(backup)
    if chain.checksums_at(old, [end.seq]).get(end.seq) == end.checksum:
        return True
    # After a restore of their own they lack the backup's end, but have kept what was known then.
    first = select(decisions.c.checksum).order_by(decisions.c.seq).limit(1)
    return bool(chain.last_decision(old, RESTORE)) and old.scalar(first) == backup.scalar(first)


def _gaps(old: Connection, backup: Connection, now: datetime) -> Iterator[Gap]:
    if earlier := sources.open_gap(old):
        yield earlier

    def is_lost(seq: int) -> bool:
        query = select(batches.c.checksum).where(batches.c.last_seq >= seq)
        query = query.order_by(batches.c.last_seq).limit(1)
        theirs = old.scalar(query)
        return theirs is None or theirs != backup.scalar(query)

    first_lost = bisect_left(range(chain.head_of(old).seq + 1), True, key=is_lost)
    span = select(func.min(batches.c.at), func.max(batches.c.at), func.sum(batches.c.events))
    start, end, events = old.execute(span.where(batches.c.last_seq >= first_lost)).one()
    counts = (select(func.count()).select_from(table) for table in _KEPT_APART)
    if any((old.scalar(count) or 0) > (backup.scalar(count) or 0) for count in counts):
        yield Gap(last_change(backup, now), now, int(events or 0))
    elif events:
        yield Gap(start, end, int(events))


def last_change(tx: Connection, now: datetime) -> datetime:
    """The backup has all that had arrived before this."""
    times = (tx.scalar(select(func.max(table.c.at))) for table in (batches, decisions))
    return min(now, max(filter(None, times), default=now))
