"""What a person does with the stream."""

from collections.abc import Callable, Mapping
from importlib.util import find_spec
from threading import Event

from meterbook.core.errors import Refused
from meterbook.events.store.chain import Log
from meterbook.ingest.deliveries.from_brokers import Consumed
from meterbook.integrations.flink.options import RunOptions

_USUAL = RunOptions()


class Flink:
    def __init__(self, log: Log, environment: Mapping[str, str]) -> None:
        self._log, self._environment = log, environment

    def run(
        self,
        options: RunOptions = _USUAL,
        *,
        stop: Event | None = None,
        warn: Callable[[str], None] = lambda _: None,
    ) -> Consumed:
        """Start the job unless it is running, and take what it archives, until `stop`."""
        if not find_spec("confluent_kafka"):
            raise Refused("streaming needs Kafka's client: install the extra 'kafka'")
        from meterbook.integrations.flink.running import Run

        return Run(self._log, options, self._environment, warn).until(stop or Event())

    def stop(self, cluster: str) -> str:
        """Stop the job on a cluster with a savepoint, and give that savepoint's address."""
        from meterbook.integrations.flink import saved_state
        from meterbook.integrations.flink.clusters import Cluster
        from meterbook.integrations.flink.taking import progress_of

        with self._log.database.read() as tx:
            progress = progress_of(tx)
        savepoints = saved_state.address_of(progress.archive, saved_state.SAVEPOINTS)
        return Cluster(cluster, progress.relay).stop(savepoints)
