"""What a person does with Kafka."""

from collections.abc import Callable, Collection
from importlib.util import find_spec
from threading import Event

from meterbook.core.errors import Refused
from meterbook.core.instants import When
from meterbook.events import partitions
from meterbook.events.store.chain import Log
from meterbook.events.topics import Partition
from meterbook.ingest.deliveries.from_brokers import Consumed
from meterbook.integrations.kafka import Topic


def _need_client() -> None:
    if not find_spec("confluent_kafka"):
        raise Refused("Kafka needs its client: install the extra 'kafka'")


class Kafka:
    def __init__(self, log: Log) -> None:
        self._log = log

    def consume(
        self,
        topic: Topic,
        *,
        until_end: bool = False,
        batch: int = 5_000,
        stop: Event | None = None,
        warn: Callable[[str], None] = lambda _: None,
    ) -> Consumed:
        """Until `stop`; or, with `until_end`, until the group has all that was there at first."""
        _need_client()
        from meterbook.integrations.kafka.consuming import consume

        return consume(self._log, topic, until_end, batch, stop or Event(), warn)

    def replay(
        self,
        topic: Topic,
        *,
        offset: int | None = None,
        since: When | None = None,
        only: Collection[int] = (),
        backfill: str | None = None,
    ) -> Consumed:
        """Up to where each partition ends now. `since` is by the messages' own timestamps."""
        _need_client()
        from meterbook.integrations.kafka.replaying import replay

        return replay(self._log, topic, offset, since, only, backfill)

    def accept_loss(self, partition: str, reason: str) -> Partition:
        return partitions.accept_loss(self._log, partition, reason)
