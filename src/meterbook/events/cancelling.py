"""A sender takes back an event that it has just sent."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from msgspec import Struct
from sqlalchemy import Connection, select

from meterbook.core import names
from meterbook.core.errors import NotFound, Refused, quoted
from meterbook.events.corrections import current_view, void_version, with_id
from meterbook.events.deduplication import keys, vendor_ids
from meterbook.events.deduplication.versions import Versions
from meterbook.events.in_transit import once_arrived
from meterbook.events.store import segments
from meterbook.events.store.chain import Log
from meterbook.events.store.scope import ALWAYS, Scope
from meterbook.storage.schema import decisions, imports, revisions

_WINDOW = timedelta(hours=24)
_REASON = "cancelled by its sender"


class Cancellation(Struct, frozen=True):
    customer: str
    type: str
    id: str  # as it is stored
    at: datetime


def cancel(log: Log, source: str | None, kind: str, event_id: str) -> None:
    """Void the source's own latest event of that type and id, whoever its customer is."""
    kind = names.required(kind, "type")
    event_id = names.required(event_id, "event id", names.LONGEST_ID)
    once_arrived(log, lambda: _cancel(log, source, kind, event_id))


def _cancel(log: Log, source: str | None, kind: str, event_id: str) -> None:
    view = current_view(log)
    first_uses = [event for event in with_id(view, event_id) if event.type == kind]
    with log.database.read() as tx:
        ids = {vendor_ids.latest_use(tx, event.customer, kind, event_id) for event in first_uses}
    reuses = [event for stored_id in ids - {event_id} for event in with_id(view, stored_id)]
    own = [
        event
        for event in (*first_uses, *reuses)
        if (event.source, event.type, event.corrects) == (source, kind, None)
    ]
    own = [event for event in own if log.now() - event.ingested_at < _WINDOW] or own[-1:]
    if not own:
        raise NotFound(f"this source has sent no {quoted(kind)} event with id {quoted(event_id)}")
    if len(own) > 1:
        raise Refused(f"events of several customers have the id {quoted(event_id)}")
    (event,) = own
    with log.database.write() as tx:
        if (version := Versions([tx]).get(event.seq, event.customer)).voided:
            return
        corrected = tx.scalar(select(imports.c.correction).where(imports.c.id == version.import_id))
        if corrected or log.now() - event.ingested_at > _WINDOW:
            raise Refused("an event can be cancelled only for 24 hours, and until it is corrected")
        void_version(log, tx, version, (event.customer, kind, event.id), _REASON)


def missing_from(copy: Connection, tx: Connection) -> Iterator[Cancellation]:
    """The cancellations that some books have, and an earlier copy of them does not."""
    made = (decisions.c.kind == "event.void") & (decisions.c.reason == _REASON)
    known = set(copy.scalars(select(decisions.c.checksum).where(made)))
    query = select(*decisions.c["checksum", "at"], *revisions.c["customer", "origin"])
    query = query.join(revisions, revisions.c.seq == decisions.c.seq).where(made)
    for checksum, at, customer, origin in tx.execute(query).all():
        if checksum not in known:
            scope = Scope({customer: ALWAYS}, after=origin - 1, through=origin)
            for events in segments.read(tx, scope, ["id"]):
                for event in events.to_pylist():
                    yield Cancellation(customer, event["type"], event["id"], at)


def repeat(log: Log, tx: Connection, cancellation: Cancellation) -> bool:
    """In books that have been restored. False if the event is void already."""
    event = cancellation.customer, cancellation.type, cancellation.id
    version = Versions([tx]).get(keys.origin_of(tx, *event), cancellation.customer)
    if not version.voided:
        void_version(log, tx, version, event, _REASON)
    return not version.voided
