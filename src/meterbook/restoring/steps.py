"""Puts a backup in the place of the books, and marks it with what it lacks."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain, count
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import Connection, select, update

from meterbook import names
from meterbook.access.keys import Keys
from meterbook.access.portal import PortalLinks
from meterbook.billing import numbering
from meterbook.billing.horizon import RESTORE
from meterbook.catalog import store
from meterbook.catalog.model import Numbering
from meterbook.connectors.webhooks import Webhooks
from meterbook.errors import Refused
from meterbook.instants import Clock
from meterbook.log import sources
from meterbook.log.chain import Log
from meterbook.log.sources import Gap
from meterbook.new_files import new_file
from meterbook.restoring.old_books import Since, known_to, last_change
from meterbook.storage import backup, setup
from meterbook.storage.database import Database
from meterbook.storage.schema import documents, endpoints

NONE_SINCE = "none"  # in place of a number: the series that are not named have issued nothing since


class Restored(Struct, frozen=True, kw_only=True):
    set_aside: str | None  # where the books that were there have gone
    lost_documents: Sequence[str]  # issued since the backup; their numbers are not used again
    missing_arrivals: Gap | None  # no period closes until a person has dealt with them
    revoked_again: Sequence[str]  # keys, portal links, webhooks and their secrets


def restore(
    location: str, copy: Path | None, issued: Sequence[str], reason: str, clock: Clock, actor: str
) -> Restored:
    """With no `copy`, the books have been put back some other way, as by pg_restore."""
    reason = names.reason(reason)
    with closing(Database(location)) as database:
        present = Log(database, clock, actor)
        if copy is None:
            setup.prepare(database, present.now, actor)
            return _marked(present, Since(), issued, reason, None)
        if not (path := database.path):
            raise Refused("restore PostgreSQL books with pg_restore, then run this with no file")
        backup.check_not_in_use(path)
        aside = _unused(f"{path}.before-{clock():%Y%m%dT%H%M%S}")
        with new_file(ready := Path(f"{aside}.new")) as partial:
            backup.copy_file(copy, partial)
            with closing(Database(partial)) as copied:
                setup.prepare(copied, present.now, actor)
                with copied.read() as tx:
                    since = known_to(present, tx)
                kept_as = str(aside) if path.exists() else None
                result = _marked(Log(copied, clock, actor), since, issued, reason, kept_as)
            database.close()
            backup.set_aside(path, aside)
    ready.rename(path)
    return result


def _unused(name: str) -> Path:
    options = map(Path, chain([name], (f"{name}-{number}" for number in count(2))))
    return next(path for path in options if not (path.exists() or Path(f"{path}.new").exists()))


def _marked(
    log: Log, since: Since, issued: Sequence[str], reason: str, aside: str | None
) -> Restored:
    with log.database.write() as tx:
        now, series = log.now(), store.current_catalog(tx).numbering
        given = [number for number in issued if number != NONE_SINCE]
        told = [numbering.parsed(series, number) for number in given]
        if not since.is_complete:
            _check_told(tx, series, dict(sorted(told)), NONE_SINCE in issued)
        gaps = since.gaps if since.is_complete else [Gap(last_change(tx, now), now)]
        kept = set(tx.scalars(select(documents.c.number)))
        lost = [one for one in dict.fromkeys([*since.numbers, *given]) if one not in kept]
        summary = f"restored the books from a backup; documents issued since: {len(lost):,}"
        gap = sources.hold_for(tx, gaps, now)
        log.decide(tx, RESTORE, summary + f"; they lack {gap}" * bool(gap), reason, lost=lost)
        numbering.reserve(log, tx, series, [*since.serials.items(), *told])
    return Restored(
        set_aside=aside,
        lost_documents=lost,
        missing_arrivals=gap,
        revoked_again=[*_revoke(log, since)],
    )


def _check_told(tx: Connection, series: Numbering, told: dict[str, int], none_else: bool) -> None:
    """Invoices are always asked for; credit notes, once the books have had one."""
    in_backup = numbering.last_serials(tx)
    for kind, one in asdict(series).items():
        last = in_backup.get(one.prefix, 0)
        backups = f"the backup's last is {numbering.spelled(one, last)}" if last else "it has none"
        if told.get(one.prefix, last) < last:
            raise Refused(f"--issued gives a number from before the backup: {backups}")
        if one.prefix not in told and not none_else and (last or kind == "invoice"):
            raise Refused(
                "no books that went on from this backup can be read, so nothing says which numbers"
                f" have been used. Give the last {kind.replace('_', ' ')} that was issued, with"
                f" --issued NUMBER ({backups}), and the last of each other series; --issued"
                f" {NONE_SINCE} says that the series you do not name have had none since"
            )


def _revoke(log: Log, since: Since) -> Iterator[str]:
    """All access that had been ended, and that the backup brings back."""
    for key in Keys(log).list():
        if key.name in since.revoked_keys and not key.revoked_at:
            yield Keys(log).revoke(key.name, "it was revoked after the backup").name
    for link in PortalLinks(log).list():
        if link.id in since.revoked_links:
            PortalLinks(log).revoke(link.id)
            yield f"portal link {link.id}"
    later = {row.id: row for row in since.webhooks}
    for endpoint in Webhooks(log).list():
        if (row := later.get(endpoint.id)) and not row.active:
            Webhooks(log).remove(endpoint.id)
            yield f"webhook {endpoint.id}"
        elif row and row.url == endpoint.url and _take_secrets(log, row):
            yield f"the old secret of webhook {endpoint.id}"


def _take_secrets(log: Log, row: Any) -> bool:
    secrets = {name: getattr(row, name) for name in ("secret", "old_secret", "old_secret_until")}
    rotated = (endpoints.c.id == row.id) & (endpoints.c.secret != row.secret)
    with log.database.write() as tx:
        return bool(tx.execute(update(endpoints).where(rotated), secrets).rowcount)
