"""Runs the job, and takes what it archives, until told to stop."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from threading import Event

from msgspec.structs import replace

from meterbook.catalog import catalog_store
from meterbook.core.errors import Refused, Unavailable
from meterbook.events import stream_progress
from meterbook.events.store.chain import Log
from meterbook.ingest.deliveries.from_brokers import Consumed
from meterbook.integrations.flink import building, settings, starting
from meterbook.integrations.flink.clusters import Cluster, MiniCluster
from meterbook.integrations.flink.following import Follower, streaming_of
from meterbook.integrations.flink.options import RunOptions
from meterbook.integrations.flink.relay import RelayTopic
from meterbook.integrations.flink.taking import progress_of
from meterbook.integrations.flink.watching import Watcher
from meterbook.integrations.kafka.registry.decoder import Decoder, split_settings

_WAIT, _BETWEEN_ROUNDS, _BETWEEN_TRIMS = 0.25, 2, 600  # seconds


class Run:
    def __init__(
        self,
        log: Log,
        options: RunOptions,
        environment: Mapping[str, str],
        tell: Callable[[str], None],
    ) -> None:
        self._log, self._options, self._environment, self._tell = log, options, environment, tell
        self._losses: list[str] = []

    def until(self, stop: Event) -> Consumed:
        log, options = self._log, self._options
        with log.database.read() as tx:
            self._streaming = streaming = streaming_of(catalog_store.current_catalog(tx))
        own = settings.for_job({**settings.for_java_client(options.kafka), **options.flink})
        self._built = building.built(self._environment, self._tell)
        progress = starting.prepare(log, streaming, options.kafka, options.rebuild)
        self._relay = RelayTopic(streaming.brokers, progress.relay, options.kafka)
        decode = Decoder(split_settings(options.kafka)[1])
        name, tally = progress.relay, Consumed()
        with ExitStack() as stack:
            watcher = Watcher(log, streaming, progress.relay, options.kafka)
            self._watcher = stack.enter_context(closing(watcher))
            watcher.declare()
            follower = Follower(log, streaming, self._relay.send, watcher.inspect, decode)
            self._follower = follower
            cluster: Cluster | MiniCluster
            if options.cluster:
                cluster = Cluster(options.cluster, name)
            else:
                cluster = MiniCluster(self._built, self._environment, name)
                stack.callback(cluster.close)
            self._start(cluster, own)
            self._follow(cluster, stop)
            if isinstance(cluster, MiniCluster):
                cluster.stop()
                follower.take()
        tally.count(follower.counts)
        tally.lost = self._losses
        return tally

    def _start(self, cluster: Cluster | MiniCluster, own: Mapping[str, str]) -> None:
        log, streaming, options = self._log, self._streaming, self._options
        with log.database.read() as tx:
            progress = progress_of(tx)
        job = starting.signature(streaming, progress.relay)
        if cluster.is_running():
            if options.rebuild or job != progress.job:
                raise Refused("the job is running as it was; first `meterbook flink stop` it")
            return
        state = starting.state_to_restore(streaming, progress, options.rebuild)
        while not state and self._follower.take():  # a new job starts where the archive ends
            pass
        with log.database.write() as tx:
            stream_progress.save(tx, progress := replace(progress_of(tx), job=job))
        own = {"parallelism.default": str(options.parallelism), **own}
        spec = starting.spec_of(streaming, progress, state, self._watcher.taken(), own)
        if isinstance(cluster, Cluster):
            cluster.submit(spec, self._built, self._environment)
        else:
            cluster.start(spec, options.parallelism)

    def _follow(self, cluster: Cluster | MiniCluster, stop: Event) -> None:
        round_due, trim_due = 0.0, time.monotonic() + _BETWEEN_TRIMS
        while not stop.is_set():
            try:
                is_behind = self._follower.take()
                if time.monotonic() >= round_due:
                    round_due = time.monotonic() + _BETWEEN_ROUNDS
                    if self._round(cluster, is_behind):
                        return
                if time.monotonic() >= trim_due:
                    trim_due = time.monotonic() + _BETWEEN_TRIMS
                    with self._log.database.read() as tx:
                        taken = progress_of(tx).taken
                    self._relay.drop_before(taken)
                if not (is_behind or self._follower.tidy()):
                    stop.wait(_WAIT)
            except Unavailable as error:
                if self._options.until_end:
                    raise
                self._tell(f"{error}; trying again")
                stop.wait(_BETWEEN_ROUNDS)

    def _round(self, cluster: Cluster | MiniCluster, is_behind: bool) -> bool:
        """Says whether a run that was to stop at the end has come to it."""
        self._follower.announce()
        lag, losses = self._watcher.look(not is_behind)
        for loss in set(losses).difference(self._losses):
            self._tell(loss)
        self._losses = losses
        if not is_behind:
            cluster.check()
        return self._options.until_end and not is_behind and (bool(losses) or not lag)
