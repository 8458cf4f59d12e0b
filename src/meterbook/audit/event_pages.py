"""Lists of events, a page at a time."""

from collections.abc import Collection, Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from meterbook.events import imports, staging
from meterbook.events.corrections import StoredEvent, current_view, find
from meterbook.events.staging import StagedEvent
from meterbook.events.store.chain import Log
from meterbook.events.store.scope import ALWAYS, Scope
from meterbook.events.store.view import View
from meterbook.metering.queries import UsageQuery
from meterbook.metering.readings import billable_events
from meterbook.storage import schema


class EventPage(Struct, frozen=True):
    total: int = 0
    events: Sequence[StoredEvent | StagedEvent] = ()


def joined(seqs: Iterable[pa.Array | pa.ChunkedArray]) -> pa.Array:
    """Each seq once, in order."""
    chunks = [chunk for part in seqs for chunk in getattr(part, "chunks", [part])]
    return pc.unique(pa.chunked_array(chunks, pa.int64())).sort()


def seqs_read(view: View, query: UsageQuery) -> pa.Array:
    return joined(part["seq"] for part in (billable_events(view, query) if query.meters else ()))


def seqs_changed(before: View, after: View, query: UsageQuery) -> pa.Array:
    """The billable events that have come or gone between two cuts."""
    old, new = seqs_read(before, query), seqs_read(after, query)
    pairs = (old, new), (new, old)
    return joined(mine.filter(pc.invert(pc.is_in(mine, other))) for mine, other in pairs)


def page_of(
    view: View, customers: Collection[str] | None, seqs: pa.Array, page: range
) -> EventPage:
    if not len(shown := seqs[page.start : page.stop]):
        return EventPage(len(seqs))
    times = None if customers is None else dict.fromkeys(customers, ALWAYS)
    scope = Scope(times, after=shown[0].as_py() - 1, through=shown[-1].as_py())
    return EventPage(len(seqs), find(view, scope, pc.field("seq").isin(shown)))


def of_backfill(log: Log, name: str, page: range) -> EventPage:
    """Once it is approved, they are those that entered the log, and so not its repeats."""
    with log.database.read() as tx:
        if (backfill := staging.find(tx, name)).state != "approved":
            return EventPage(*staging.find_events(tx, [backfill], None, page.start, len(page)))
        own = imports.listed(tx, schema.imports.c.backfill == name, schema.imports.c.last_seq > 0)
    view = current_view(log)
    seqs = joined(
        events.filter(pc.field("import_id") == record.id)["seq"]
        for record in own
        for events in view.versions(
            Scope(after=record.first_seq - 1, through=record.last_seq), ["import_id"]
        )
    )
    return page_of(view, None, seqs, page)
