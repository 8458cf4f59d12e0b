"""What a person does with Kafka and with Flink."""

from collections.abc import Callable, Collection, Mapping, Sequence
from importlib.util import find_spec
from threading import Event

from meterbook import names
from meterbook.connectors.kafka import Topic
from meterbook.errors import Refused
from meterbook.instants import When
from meterbook.intake import archiving
from meterbook.intake.archived_files import Files
from meterbook.intake.files import FilePath
from meterbook.intake.messages import Consumed
from meterbook.log import partitions
from meterbook.log.archive import Archive, Manifest
from meterbook.log.chain import Log
from meterbook.log.sources import Partition
from meterbook.metering import flink_live
from meterbook.metering.rollups import Refreshed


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
        from meterbook.connectors.kafka.consuming import consume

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
        from meterbook.connectors.kafka.replaying import replay

        return replay(self._log, topic, offset, since, only, backfill)

    def accept_loss(self, partition: str, reason: str) -> Partition:
        return partitions.accept_loss(self._log, partition, reason)


class Flink:
    def __init__(self, log: Log) -> None:
        self._log = log

    def archive(self, *files: FilePath, source: str | None = None) -> Consumed:
        """Files of JSON Lines, in the order given, as one batch."""
        name = None if source is None else names.required(source, "source name")
        return archiving.archive(self._log, Files(files, name))

    def archive_topic(self, topic: Topic, java_settings: Mapping[str, str] = {}) -> Consumed:
        """What is unread, as one batch. `java_settings` are for Flink's own Kafka client."""
        _need_client()
        from meterbook.connectors.kafka.archiving import archive_topic

        return archive_topic(self._log, topic, java_settings)

    def manifests(self) -> Sequence[Manifest]:
        with self._log.database.read() as tx:
            return Archive.of(tx).manifests

    def live(self, *, until_end: bool = False, stop: Event | None = None) -> Refreshed:
        """Keep the rollups of Flink's meters up to date, from a streaming job."""
        return flink_live.follow(self._log.database, until_end, stop or Event())

    def sql(self) -> str:
        """The catalog's meters, as that job has them."""
        return flink_live.shown(self._log.database)
