"""A sender takes back an event that it has just sent."""

from datetime import timedelta

from sqlalchemy import select

from meterbook import names
from meterbook.errors import NotFound, Refused, quoted
from meterbook.log.chain import Log
from meterbook.log.events import current_view, void_version, with_id
from meterbook.log.versions import Versions
from meterbook.storage.schema import imports

_WINDOW = timedelta(hours=24)


def cancel(log: Log, source: str | None, kind: str, event_id: str) -> None:
    """Void the source's own event of that type and id, whoever its customer is."""
    kind = names.required(kind, "type")
    event_id = names.required(event_id, "event id", names.LONGEST_ID)
    own = [
        event
        for event in with_id(current_view(log), event_id)
        if (event.source, event.type, event.corrects) == (source, kind, None)
    ]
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
        void_version(log, tx, version, (event.customer, kind, event_id), "cancelled by its sender")
