"""What the books know of a broker's topic."""

from msgspec import Struct


class Origin(Struct, frozen=True):
    """A topic on a cluster. One that is deleted and made again has the same name and a new id."""

    name: str
    id: str | None = None


class Partition(Struct, frozen=True):
    """Of a Kafka topic."""

    topic: str  # what the books call the topic
    number: int
    origin: Origin
    next: int  # the offset to read
    at_end: bool = False  # when a reader last looked
    lost_to: int | None = None  # where the brokers' offsets begin, if they do not hold `next`

    @property
    def loss(self) -> str | None:
        if self.lost_to is None:
            return None
        name = f"{self.topic}/{self.number}"
        what = f"Kafka no longer has offsets {self.next:,} to {self.lost_to - 1:,}"
        if self.lost_to < self.next:
            what = f"it now ends before offset {self.next:,}, so it was cut short or made anew"
        return (
            f"{name} has stopped: {what}. Deliver those events some other way, then run"
            f" `meterbook sources accept-loss {name}`"
        )
