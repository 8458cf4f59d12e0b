"""A sender takes back an event that it has just sent."""

from datetime import timedelta

from sqlalchemy import select

from meterbook import names
from meterbook.errors import NotFound, Refused, quoted
from meterbook.log import vendor_ids
from meterbook.log.chain import Log
from meterbook.log.events import current_view, void_version, with_id
from meterbook.log.versions import Versions
from meterbook.storage.schema import imports

_WINDOW = timedelta(hours=24)


def cancel(log: Log, source: str | None, kind: str, event_id: str) -> None:
    """Void the source's own latest event of that type and id, whoever its customer is."""
    kind = names.required(kind, "type")
    event_id = names.required(event_id, "event id", names.LONGEST_ID)
    view = current_view(log)
    first_uses = [event for event in with_id(view, event_id) if event.type == kind]
    with log.database.read() as tx:
        ids = {vendor_ids.latest_use(tx, it.customer, kind, event_id) for it in first_uses}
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
        void_version(log, tx, version, (event.customer, kind, event.id), "cancelled by its sender")
