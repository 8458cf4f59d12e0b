"""What the vendors' routes share."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

from msgspec import Struct

from meterbook.api.calls import Call
from meterbook.api.receiving import receive, sender_of
from meterbook.core.errors import InvalidFile
from meterbook.core.instants import from_micros, rfc3339
from meterbook.ingest.deliveries import bodies
from meterbook.ingest.deliveries.from_http import Delivery
from meterbook.ingest.faults import BadRow
from meterbook.ingest.shapes import Record
from meterbook.ingest.times import TimeReader

# A vendor's event and its place in the request, to one of ours.
Translate = Callable[[Record, int], Record]


class Taken(Struct, frozen=True):
    theirs: Sequence[Any]
    ours: Sequence[Any]
    rejected: Mapping[int, str]  # reasons, by place. A conflict is a success: the first stands

    @property
    def complaint(self) -> str:
        some = [f"event {place}: {reason}" for place, reason in self.rejected.items()][:10]
        others = len(self.ours) > len(self.rejected)
        return "; ".join(some) + "; the other events were stored" * others

    def checked(self) -> "Taken":
        if self.rejected:
            raise InvalidFile(self.complaint)
        return self


async def take(
    request: Call,
    vendor: str,
    read: Callable[[bytes], Sequence[Record | BadRow]],
    translate: Translate,
    *,
    time_field: str | None = None,
    backfill: str | None = None,
) -> Taken:
    """An event with no `time_field` is given the present, as the vendor would give it."""
    sender, theirs = sender_of(request, backfill, vendor), list[Record | BadRow]()
    now = rfc3339(request.service.books.present())

    def delivery(body: bytes) -> Delivery:
        theirs.extend(read(body))
        ours, stamped = list[Record | BadRow](), []
        for place, event in enumerate(theirs):
            if time_field and isinstance(event, dict) and event.get(time_field) in (None, ""):
                event[time_field] = now
                stamped.append(place)
            ours.append(event if isinstance(event, BadRow) else translate(event, place))
        return Delivery(sender, ours, stamped=stamped)

    delivered, receipt = await receive(request, delivery)
    rejected = {
        problem.index: problem.reason
        for problem in receipt.problems
        if problem.outcome == "rejected"
    }
    return Taken(theirs, delivered.records, rejected)


def under(key: str | None, kind: type) -> Callable[[bytes], Sequence[Record | BadRow]]:
    """Reads a JSON body that has an event, or a list of them, at its top or under a key."""

    def read(body: bytes) -> Sequence[Record | BadRow]:
        value = bodies.json_of(bodies.text_of(body))
        if key:
            value = value.get(key) if isinstance(value, dict) else None
        if not isinstance(value, kind):
            wanted = "a list of events" if kind is list else "an event"
            raise InvalidFile(f"the body must have {wanted}" + f" under `{key}`" * bool(key))
        return bodies.objects(value if isinstance(value, list) else [value])

    return read


def time_of(timestamp: object) -> datetime:
    """Of an event that was taken."""
    return from_micros(TimeReader(None, None).read(timestamp, "timestamp"))


def event(id: object, customer: object, kind: object, at: object, data: object) -> Record:
    return {"id": id, "customer": customer, "type": kind, "occurred_at": at, "data": data}
