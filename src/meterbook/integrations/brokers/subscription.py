"""What the consumer needs of a broker."""

from collections.abc import Callable, Collection
from typing import Protocol

from msgspec import Struct

from meterbook.events import partitions
from meterbook.events.store.chain import Log
from meterbook.events.topics import LastMessage, Origin, Partition
from meterbook.ingest.deliveries.from_brokers import OffsetRange
from meterbook.integrations.brokers import Topic


class Cursor(Struct):
    """How far a partition has been read. It is ahead of the books until a commit ends."""

    next: int
    last: LastMessage | None
    is_confirmed: bool = True  # the brokers are known to have the history that the books have


class Finding(Struct, frozen=True):
    """What the brokers say of the place that the books have for a partition."""

    at_end: bool = False
    lost_to: int | None = None  # if it cannot go on from there, the offset from which it could


class Subscription(Protocol):
    """One member of a group that shares a topic. An outage raises `Unavailable`."""

    own: set[int]  # the partitions that are this member's to read
    cursors: dict[int, Cursor]  # of those that are being read; the others are paused

    def declare(self, log: Log) -> dict[int, Partition]:
        """Every partition, each a source by the time that this returns."""

    def join(self, numbers: Collection[int], before_revoking: Callable[[], object]) -> bool:
        """Ask, perhaps again, for a share of the partitions. Whether the group has answered."""

    def goal(self, number: int) -> Callable[[Cursor], bool]:
        """A test of whether a cursor is past all that the partition has now."""

    def inspect(self, partition: Partition) -> Finding:
        """For a partition of its own."""

    def start(self, stored: Collection[Partition]) -> None:
        """Read partitions that have just been inspected, from the books' places."""

    def pause(self, numbers: Collection[int]) -> None: ...

    def read(self, most: int, wait: float) -> list[OffsetRange]:
        """What has come, with the cursors moved past it. A partition in trouble is paused."""

    def acknowledge(self, stored: Collection[Partition]) -> None:
        """Tell the brokers what the books have. A failure does not matter."""

    def close(self) -> None: ...


def declared(
    log: Log, topic: Topic, origin: Origin, numbers: Collection[int], earliest: Callable[[int], int]
) -> dict[int, Partition]:
    """It takes the write lock only if there is something new."""
    with log.database.read() as tx:
        known = partitions.of_topic(tx, topic.known_as)
    new = {number: earliest(number) for number in numbers if number not in known}
    if new or any(partition.origin != origin for partition in known.values()):
        return partitions.declare(log, topic.known_as, origin, new)
    return known
