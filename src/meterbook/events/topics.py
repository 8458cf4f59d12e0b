"""What the books know of a broker's topic."""

from collections.abc import Iterable
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

LONG_RUN = 10  # so many rejects in a row are a broken producer or setting, and not strays


class Origin(Struct, frozen=True):
    """A topic on a cluster. One that is deleted and made again has the same name and a new id."""

    name: str
    id: str | None = None


class LastMessage(Struct, frozen=True):
    """The last that was read. If the brokers no longer have it, those after it are in doubt."""

    place: tuple[int, ...]  # Kafka's offset; or Pulsar's ledger, entry and index in the batch
    digest: str  # which tells it from another message that has taken its place
    id: bytes = b""  # Pulsar's own, which also says where a message in chunks begins

    @classmethod
    def of(
        cls, place: tuple[int, ...], timestamp: int, value: bytes | None, id: bytes = b""
    ) -> "LastMessage":
        return cls(place, xxh3_64_hexdigest(b"%d %b" % (timestamp, value or b"")), id)


class Partition(Struct, frozen=True):
    topic: str  # what the books call the topic
    number: int
    origin: Origin
    next: int  # the offset to read; Pulsar has no offsets, so there it counts what has been read
    at_end: bool = False  # when a reader last looked
    lost_to: int | None = None  # where the brokers' offsets begin, if it cannot go on from `next`
    last: LastMessage | None = None
    rejected: int = 0  # messages in a row. An event ends a short run, and only a person a long one.
    withheld: datetime | None = None  # how far the events since a long run would move the source

    @property
    def name(self) -> str:
        return f"{self.topic}/{self.number}"

    def after(self, rejections: Iterable[bool]) -> "Partition":
        """With more messages, of each of which this says whether it was rejected."""
        run = self.rejected
        for is_rejected in rejections:
            if is_rejected:
                run += 1
            elif run < LONG_RUN:
                run = 0
        return replace(self, rejected=run)

    @property
    def loss(self) -> str | None:
        if self.lost_to is None:
            return None
        what = f"Kafka no longer has offsets {self.next:,} to {self.lost_to - 1:,}"
        if self.lost_to < self.next:
            what = f"it was cut short before offset {self.next:,} or made anew, so events may be"
            what += " gone"
        elif self.lost_to == self.next:
            what = "the last message that was read is gone, so later ones may be gone too"
        return (
            f"{self.name} has stopped: {what}. Deliver those events some other way, then run"
            f" `meterbook sources accept-loss {self.name}`"
        )

    @property
    def rejection(self) -> str | None:
        if not self.rejected:
            return None
        what = f"its last {self.rejected:,} messages were" if self.rejected > 1 else ""
        if self.rejected >= LONG_RUN:
            what = f"it had a run of messages that were not events, and {self.rejected:,} were"
        return (
            f"{self.name} holds the close: {what or 'its last message was'} rejected."
            " `meterbook events rejected` says why. Mend the cause, and replay them or send them"
            " again; then run `meterbook events dismiss --reason TEXT`"
        )
