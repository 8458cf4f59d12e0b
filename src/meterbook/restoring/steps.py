"""Puts a backup in the place of the books, and marks it with what it lacks."""

from collections.abc import Sequence
from contextlib import closing
from itertools import chain, count
from pathlib import Path

from msgspec import Struct
from sqlalchemy import select

from meterbook.catalog import catalog_store
from meterbook.core import names
from meterbook.core.errors import NotFound, Refused
from meterbook.core.instants import Clock
from meterbook.core.runtime.new_files import new_file
from meterbook.events import cancelling, sources
from meterbook.events.sources import LostArrivals
from meterbook.events.store.chain import Log
from meterbook.events.store.ownership import RESTORE
from meterbook.invoicing.documents import numbering
from meterbook.restoring import last_numbers, revocations
from meterbook.restoring.last_numbers import NONE_SINCE
from meterbook.restoring.old_books import Since, known_to, last_change
from meterbook.storage import backup, move_mark, setup
from meterbook.storage.database import Database
from meterbook.storage.schema import documents


class Restored(Struct, frozen=True, kw_only=True):
    set_aside: str | None  # where the books that were there have gone
    lost_documents: Sequence[str]  # issued since the backup; their numbers are not used again
    missing_arrivals: LostArrivals | None  # no period closes until a person has dealt with them
    revoked_again: Sequence[str]  # keys, portal links, webhooks and their secrets
    cancelled_again: int  # events that their senders had taken back
    next_numbers: Sequence[str]  # of each series


def restore(
    location: str, copy: Path | None, issued: Sequence[str], reason: str, clock: Clock, actor: str
) -> Restored:
    """With no `copy`, the books have been put back some other way, as by pg_restore."""
    reason = names.reason(reason)
    if "://" not in location and Path(location).is_symlink():
        location = str(Path(location).resolve())  # or the link would be set aside, not the books
    with closing(Database(location)) as database:
        present = Log(database, clock, actor)
        if copy is None:
            setup.prepare(database, present.now, actor)
            return _marked(present, Since(), issued, reason, None)
        if not (path := database.path):
            raise Refused("restore PostgreSQL books with pg_restore, then run this with no file")
        if is_readable := not backup.has_damaged_log(path):
            backup.check_not_in_use(path)
        aside = _unused(f"{path}.before-{clock():%Y%m%dT%H%M%S}")
        with new_file(ready := Path(f"{aside}.new")) as partial:
            backup.copy_file(copy, partial)
            with closing(Database(partial)) as copied:
                copied.name = str(copy)
                setup.prepare(copied, present.now, actor)
                with copied.read() as tx:
                    since = known_to(present, tx) if is_readable else Since()
                kept_as = str(aside) if path.exists() else None
                result = _marked(Log(copied, clock, actor), since, issued, reason, kept_as)
            database.close()
            if is_readable:
                backup.check_not_in_use(path)
            backup.set_aside(path, aside)
    ready.rename(path)
    return result


def _unused(name: str) -> Path:
    options = map(Path, chain([name], (f"{name}-{number}" for number in count(2))))
    return next(path for path in options if not (path.exists() or Path(f"{path}.new").exists()))


def _marked(
    log: Log, since: Since, issued: Sequence[str], reason: str, aside: str | None
) -> Restored:
    with log.database.write(even_if_moved=True) as tx:
        now, series = log.now(), catalog_store.current_catalog(tx).numbering
        given = [number for number in issued if number != NONE_SINCE]
        told = [last_numbers.parsed(series, number) for number in given]
        if not since.is_complete:
            last_numbers.check_complete(tx, series, dict(sorted(told)), NONE_SINCE in issued)
        gaps = [*since.gaps] if since.is_complete else [LostArrivals(last_change(tx, now), now)]
        cancelled_again = 0
        for cancellation in since.cancellations:
            try:
                cancelled_again += cancelling.repeat(log, tx, cancellation)
            except NotFound:  # its event is lost too, and both must be sent again
                gaps.append(LostArrivals(cancellation.at, cancellation.at))
        kept = set(tx.scalars(select(documents.c.number)))
        lost = [number for number in dict.fromkeys([*since.numbers, *given]) if number not in kept]
        summary = f"restored the books from a backup; documents issued since: {len(lost):,}"
        gap = sources.hold_for(tx, gaps, now)
        summary += f"; they lack {gap}" * bool(gap)
        carried = {"ended": sorted(since.ended_access), "replaced": since.end}
        log.decide(tx, RESTORE, summary, reason, lost=lost, **carried)
        numbering.reserve(log, tx, series, [*since.serials.items(), *told])
        next_numbers = last_numbers.next_numbers(tx, series)
        backup.clear_mark(tx)
        move_mark.write(tx, None)
    return Restored(
        set_aside=aside,
        lost_documents=lost,
        missing_arrivals=gap,
        revoked_again=[
            *revocations.end_again(log, since.ended_access),
            *revocations.rotate_again(log, since.webhooks),
        ],
        cancelled_again=cancelled_again,
        next_numbers=next_numbers,
    )
