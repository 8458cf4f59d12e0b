"""Events that the books pass on to the stream, in place of storing them."""

from collections.abc import Collection
from typing import Protocol

import pyarrow as pa

from meterbook.events.event import CONTENT
from meterbook.events.stream_progress import Offsets

RELAYED = pa.schema(
    [
        *CONTENT,
        pa.field("sender", pa.string()),  # names the import that it will be part of
        pa.field("source", pa.string()),
        pa.field("vendor", pa.string()),
        pa.field("extensions", pa.string()),
        pa.field("stamped", pa.bool_()),
        pa.field("attributed", pa.bool_()),  # `customer` is no external id
        pa.field("known", pa.bool_()),  # the books have it, and the job is only to note its keys
    ]
)


class Relay(Protocol):
    def types(self) -> Collection[str]:
        """Those that are streamed. It may be out of date: either way of an event is exact."""

    def send(self, events: pa.Table) -> Offsets:
        """They are durable when this returns."""


def relayed(events: pa.Table, **alike: object) -> pa.Table:
    """The events as they are sent, with some columns the same for all."""

    def column(field: pa.Field) -> pa.Array:
        if field.name in events.column_names and field.name not in alike:
            return events[field.name]
        default = False if field.type == pa.bool_() else None
        return pa.repeat(pa.scalar(alike.get(field.name, default), field.type), len(events))

    return pa.table(list(map(column, RELAYED)), schema=RELAYED)
