"""All that the books hold under one id: in the log, staged, in conflict or rejected."""

from collections.abc import Sequence
from itertools import islice

import pyarrow.compute as pc
from msgspec import Struct

from meterbook.audit.trace import Trace, checked_id, trace_of
from meterbook.events import set_aside, staging
from meterbook.events.corrections import at_places, current_view, places_of
from meterbook.events.set_aside import KeptConflict, KeptReject
from meterbook.events.staging import StagedEvent
from meterbook.events.store.chain import Log


class Found(Struct, frozen=True):
    stored: int  # versions in the log
    traces: Sequence[Trace]  # of a page of them
    staged: Sequence[StagedEvent]
    conflicts: Sequence[KeptConflict]
    rejects: Sequence[KeptReject]


def search(log: Log, event_id: str, customer: str | None, page: range, most: int) -> Found:
    """Ids are a customer's own, so several may use one. It gives the `most` of each other list."""
    view, wanted = current_view(log), checked_id(event_id)
    places = [place for place in places_of(view, wanted) if customer in (None, place[0])]
    test, only = pc.field("id") == wanted, None if customer is None else [customer]
    if only:
        test &= pc.field("customer").isin(only)
    with log.database.read() as tx:
        _, staged = staging.find_events(tx, staging.listed(tx), test, 0, most)
        conflicts = set_aside.list_conflicts(tx, None, True, most, customers=only, event_id=wanted)
        rejects = list(islice(set_aside.rejects_with_id(tx, wanted), most))
    traces = [trace_of(log, event) for event in at_places(view, places[page.start : page.stop])]
    return Found(len(places), traces, staged, conflicts, rejects)
