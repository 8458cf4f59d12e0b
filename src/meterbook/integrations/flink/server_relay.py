"""The relay as a server uses it. It needs Kafka's client only once some type is streamed."""

from collections.abc import Collection, Mapping
from time import monotonic
from typing import TYPE_CHECKING

import pyarrow as pa

from meterbook.catalog import catalog_store
from meterbook.core.errors import Refused, Unavailable
from meterbook.events import stream_progress
from meterbook.events.store.chain import Log
from meterbook.events.stream_progress import Offsets

if TYPE_CHECKING:
    from meterbook.integrations.flink.relay import RelayTopic

_FRESH_SECONDS = 1


class ServerRelay:
    def __init__(self, log: Log, settings: Mapping[str, str]) -> None:
        self._log, self._settings = log, settings
        self._types: Collection[str] = ()
        self._read_at, self._version, self._where = float("-inf"), 0, ("", "")
        self._topic: RelayTopic | None = None

    def types(self) -> Collection[str]:
        if monotonic() > self._read_at + _FRESH_SECONDS:
            with self._log.database.read() as tx:
                progress = stream_progress.load(tx)
                if progress and (version := catalog_store.catalog_version(tx)) != self._version:
                    self._types = catalog_store.current_catalog(tx).streamed_types
                    self._version = version
            if progress and self._where != (progress.brokers, progress.relay):
                self._where, self._topic = (progress.brokers, progress.relay), None
            self._read_at = monotonic()
        return self._types

    def send(self, events: pa.Table) -> Offsets:
        try:
            from meterbook.integrations.flink.relay import RelayTopic

            topic = self._topic = self._topic or RelayTopic(*self._where, self._settings)
        except (ImportError, Refused) as error:  # no fault of the sender's, who must try again
            raise Unavailable(f"this server cannot pass events on to Kafka: {error}") from None
        try:
            return topic.send(events)
        except Unavailable:
            self._topic = None  # some of a producer's errors are for good
            raise
