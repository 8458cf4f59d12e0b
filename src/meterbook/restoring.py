"""Goes back to a backup, without forgetting what the outside world has seen since."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import select

from meterbook import names
from meterbook.access import keys
from meterbook.access.keys import Keys
from meterbook.access.portal import PortalLinks
from meterbook.billing import numbering
from meterbook.billing.horizon import RESTORE
from meterbook.catalog import store
from meterbook.connectors.webhooks import Webhooks
from meterbook.errors import MeterbookError, Refused
from meterbook.instants import Clock
from meterbook.log.chain import Log
from meterbook.new_files import new_file
from meterbook.storage import backup, setup
from meterbook.storage.database import Database
from meterbook.storage.schema import documents, endpoints, portal_links


class Restored(Struct, frozen=True, kw_only=True):
    set_aside: str | None  # where the books that were there have gone
    lost_documents: Sequence[str]  # issued since the backup; their numbers are not used again
    revoked_again: Sequence[str]  # keys, portal links and webhooks


class _Since(Struct, frozen=True):
    numbers: Sequence[str] = ()
    revoked: Sequence[str] = ()
    links: Sequence[int] = ()  # revoked
    webhooks: Sequence[int] = ()  # removed
    given: Sequence[str] = ()  # numbers that a person knows of


def restore(
    location: str, copy: Path | None, issued: Sequence[str], reason: str, clock: Clock, actor: str
) -> Restored:
    """With no `copy`, the books have been put back some other way, as by pg_restore."""
    reason = names.reason(reason)
    with closing(Database(location)) as database:
        if copy is None:
            return _marked(Log(database, clock, actor), _Since(given=issued), reason, None)
        if not (path := database.path):
            raise Refused("restore PostgreSQL books with pg_restore, then run this with no file")
        since = _known_to(Log(database, clock, actor))
    aside = path.with_name(f"{path.name}.before-{clock():%Y%m%dT%H%M%S}")
    with new_file(path.with_name(f"{aside.name}.new")) as partial:
        backup.copy_file(copy, partial)
        with closing(Database(partial)) as database:
            known = replace(since, given=issued)
            result = _marked(
                Log(database, clock, actor), known, reason, str(aside) if path.exists() else None
            )
        backup.set_aside(path, aside)
    path.with_name(f"{aside.name}.new").rename(path)
    return result


def _known_to(log: Log) -> _Since:
    try:
        setup.prepare(log.database, log.now, log.actor)
        with log.database.read() as tx:
            numbers = tx.scalars(select(documents.c.number).order_by(documents.c.id)).all()
            return _Since(
                numbers,
                [one.name for one in keys.listed(tx) if one.revoked_at],
                tx.scalars(select(portal_links.c.id).where(portal_links.c.revoked)).all(),
                tx.scalars(select(endpoints.c.id).where(~endpoints.c.active)).all(),
            )
    except MeterbookError:  # they are gone or damaged, which is why they are being restored
        return _Since()


def _marked(log: Log, since: _Since, reason: str, aside: str | None) -> Restored:
    setup.prepare(log.database, log.now, log.actor)
    with log.database.write() as tx:
        kept = set(tx.scalars(select(documents.c.number)))
        series = store.current_catalog(tx).numbering
        numbering.check_known(series, since.given)
        lost = [one for one in dict.fromkeys([*since.numbers, *since.given]) if one not in kept]
        summary = f"restored the books from a backup; documents issued since: {len(lost):,}"
        log.decide(tx, RESTORE, summary, reason, lost=lost)
        numbering.reserve(log, tx, series, lost)
    return Restored(set_aside=aside, lost_documents=lost, revoked_again=[*_revoke(log, since)])


def _revoke(log: Log, since: _Since) -> Iterator[str]:
    """All access that had been ended, and that the backup brings back."""
    for key in Keys(log).list():
        if key.name in since.revoked and not key.revoked_at:
            yield Keys(log).revoke(key.name, "it was revoked after the backup").name
    for link in PortalLinks(log).list():
        if link.id in since.links:
            PortalLinks(log).revoke(link.id)
            yield f"portal link {link.id}"
    for endpoint in Webhooks(log).list():
        if endpoint.id in since.webhooks:
            Webhooks(log).remove(endpoint.id)
            yield f"webhook {endpoint.id}"
