"""Keys, portal links and webhooks that had been ended stay so, whichever backup is restored."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct
from sqlalchemy import Connection, select, update

from meterbook.access.keys import Keys
from meterbook.access.portal import PortalLinks
from meterbook.core import codec
from meterbook.events.store.chain import Log
from meterbook.integrations.webhooks.endpoints import Webhooks
from meterbook.storage.schema import api_keys, decisions, endpoints, portal_links


class _Access(Struct, frozen=True):
    kind: Literal["key", "portal link", "webhook"]
    name: Any
    fingerprint: str  # after a restore, its name or number may be given to another
    is_ended: bool


def _all_access(tx: Connection) -> Iterator[_Access]:
    for key in tx.execute(select(api_keys).order_by("id")):
        yield _Access("key", key.name, codec.checksum(key.hash), bool(key.revoked_at))
    for link in tx.execute(select(portal_links).order_by("id")):
        yield _Access("portal link", link.id, codec.checksum(link.hash), link.revoked)
    added = select(decisions.c.checksum).where(decisions.c.kind == "webhook.add").order_by("seq")
    webhooks = tx.execute(select(endpoints).order_by("id")).all()
    for webhook, checksum in zip(webhooks, tx.scalars(added).all(), strict=False):
        yield _Access("webhook", webhook.id, checksum, not webhook.active)


def ended(tx: Connection) -> set[str]:
    """The fingerprints of all that has been ended in these books."""
    return {access.fingerprint for access in _all_access(tx) if access.is_ended}


def end_again(log: Log, fingerprints: Collection[str]) -> Iterator[str]:
    with log.database.read() as tx:
        revived = [
            access
            for access in _all_access(tx)
            if access.fingerprint in fingerprints and not access.is_ended
        ]
    for access in revived:
        if access.kind == "key":
            Keys(log).revoke(access.name, "it was revoked after the backup")
        elif access.kind == "portal link":
            PortalLinks(log).revoke(access.name)
        else:
            Webhooks(log).remove(access.name)
        yield access.name if access.kind == "key" else f"{access.kind} {access.name}"


def rotate_again(log: Log, later_endpoints: Sequence[Any]) -> Iterator[str]:
    """Gives each webhook the secrets that its row has in the books that were replaced."""
    for row in later_endpoints:
        same = (endpoints.c.id == row.id) & (endpoints.c.url == row.url) & endpoints.c.active
        rotation = update(endpoints).where(same, endpoints.c.secret != row.secret)
        with log.database.write() as tx:
            changed = tx.execute(rotation, {"secret": row.secret, "old_secrets": row.old_secrets})
        if changed.rowcount:
            yield f"the old secret of webhook {row.id}"
