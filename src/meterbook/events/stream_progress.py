"""How far the stream has come, and which events are still on their way through it."""

from collections.abc import Mapping
from datetime import datetime
from functools import reduce

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, select

from meterbook.core import codec
from meterbook.storage import rows
from meterbook.storage.prepared import Prepared
from meterbook.storage.schema import stream_progress

# By partition of the relay: the offset after a message.
Offsets = Mapping[int, int]

_READ = Prepared(select(stream_progress.c.body))


class InTransit(Struct, frozen=True):
    """Events that were passed on. Until they are in the books, the watermark stays where it was."""

    offsets: Offsets
    watermark: datetime | None
    since: datetime
    attributed: bool = False  # to their customers, so that they will not be passed on again


class Announcement(Struct, frozen=True):
    """The events that the books stored themselves, up to a cut, have been sent to the job."""

    types: tuple[str, ...]
    cut: int
    offsets: Offsets


class StreamProgress(Struct, frozen=True):
    archive: str
    brokers: str
    relay: str  # the topic on which the books pass events on to the job
    job: str = ""  # a checksum of those of its settings that its state depends on
    books: str = ""  # the mark of those that last ran the stream, and so own the archive
    cluster: str | None = None  # that it was last submitted to
    commit: int = 0  # the last of the archive's that the books have taken
    commit_id: str = ""
    taken: Offsets = {}
    # By partition of the producers' topic: the offset and timestamp of the last that was taken.
    last_messages: Mapping[int, tuple[int, int]] = {}
    # By topic: the partitions that go on from other offsets than those in the job's state.
    rewound: Mapping[str, tuple[int, ...]] = {}
    discarded_state: str | None = None  # the latest that was saved before the last rebuild
    in_transit: tuple[InTransit, ...] = ()
    # By type: the cut up to which the job knows the keys of the events that the books stored.
    known: Mapping[str, int] = {}
    announcement: Announcement | None = None
    # As the consumer last saw them.
    seen_at: datetime | None = None
    checkpoint_at: datetime | None = None
    lag: int = 0  # messages

    @property
    def awaited(self) -> Offsets:
        return reduce(furthest, (events.offsets for events in self.in_transit), {})

    @property
    def behind(self) -> int:
        """In messages. Servers go on passing events on while no consumer looks."""
        relayed = (at - self.taken.get(number, 0) for number, at in self.awaited.items())
        return max(self.lag, sum(max(count, 0) for count in relayed))

    def after_rewinding(self, topic: str, number: int) -> "StreamProgress":
        numbers = tuple(sorted({*self.rewound.get(topic, ()), number}))
        return replace(self, rewound={**self.rewound, topic: numbers})

    def has_taken(self, offsets: Offsets) -> bool:
        return all(self.taken.get(number, 0) >= offset for number, offset in offsets.items())

    def waiting_for(self, more: InTransit) -> "StreamProgress":
        """The oldest are left as they are, so that a steady flow cannot keep them waiting."""
        alike = [events for events in self.in_transit if events.attributed == more.attributed]
        if len(alike) < 2:
            return replace(self, in_transit=(*self.in_transit, more))._without_arrived()
        last = alike[-1]
        both = replace(
            last,
            offsets=furthest(last.offsets, more.offsets),
            watermark=last.watermark and more.watermark and min(last.watermark, more.watermark),
        )
        return replace(self, in_transit=tuple(both if it is last else it for it in self.in_transit))

    def after_taking(self, offsets: Offsets) -> "StreamProgress":
        moved = replace(self, taken=furthest(self.taken, offsets))._without_arrived()
        if (sent := moved.announcement) and moved.has_taken(sent.offsets):
            known = {**moved.known, **dict.fromkeys(sent.types, sent.cut)}
            return replace(moved, known=known, announcement=None)
        return moved

    def _without_arrived(self) -> "StreamProgress":
        left = (events for events in self.in_transit if not self.has_taken(events.offsets))
        return replace(self, in_transit=tuple(left))


def furthest(first: Offsets, second: Offsets) -> Offsets:
    return {**first, **{number: max(at, first.get(number, 0)) for number, at in second.items()}}


def load(tx: Connection) -> StreamProgress | None:
    """None until the job has first been run."""
    body = _READ.scalar(tx)
    return codec.decode(body, StreamProgress) if body else None


def save(tx: Connection, progress: StreamProgress) -> None:
    rows.put(tx, stream_progress, [{"id": 1, "body": codec.encode(progress)}])
