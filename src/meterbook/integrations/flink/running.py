"""Runs the job, and takes what it archives, until told to stop."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from threading import Event

from meterbook.catalog import catalog_store
from meterbook.core.errors import Refused, Unavailable
from meterbook.events.store.chain import Log
from meterbook.ingest.deliveries.from_brokers import Consumed
from meterbook.integrations.flink import building, commits, saved_state, settings, starting
from meterbook.integrations.flink.clusters import Cluster, MiniCluster
from meterbook.integrations.flink.following import Follower, streaming_of
from meterbook.integrations.flink.options import RunOptions
from meterbook.integrations.flink.relay import RelayTopic
from meterbook.integrations.flink.taking import progress_of
from meterbook.integrations.flink.watching import Watcher
from meterbook.integrations.kafka.registry.decoder import Decoder, split_settings

_WAIT, _BETWEEN_ROUNDS, _LONG_QUIET, _BETWEEN_TRIMS = 0.25, 2, 120, 600  # seconds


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
                cluster.claim(stop, self._tell)
            while self._start(cluster, own):
                self._follow(cluster, stop)
                if stop.is_set() or not self._must_rebuild():
                    break
                if isinstance(cluster, MiniCluster):
                    cluster.stop()
            if isinstance(cluster, MiniCluster):
                cluster.stop()
                follower.take()
        tally.count(follower.counts)
        tally.lost = self._losses
        return tally

    def _start(self, cluster: Cluster | MiniCluster, own: Mapping[str, str]) -> bool:
        """False if it cannot start until a person has dealt with a loss."""
        log, streaming, options = self._log, self._streaming, self._options
        with log.database.read() as tx:
            progress = progress_of(tx)
        job = starting.signature(streaming, progress.relay)
        if isinstance(cluster, Cluster) and cluster.is_running():
            if options.rebuild or job != progress.job:
                raise Refused("the job is running as it was; first `meterbook flink stop` it")
            if streaming.source in progress.rewound:
                raise Refused(
                    "the job is still running from its offsets before `sources accept-loss`;"
                    " `meterbook flink stop` it, and the next run makes its state anew"
                )
            return True
        starting.refuse_second_job(progress, options.cluster)
        saved = starting.state_to_restore(streaming, progress, options.rebuild)
        while self._follower.take():  # a new job starts where the archive ends
            pass
        self._watcher.inspect()
        if self._look(is_caught_up=True)[1]:
            return False
        usable = None if saved and self._watcher.skipped() else saved
        progress, state = starting.record_start(log, streaming, options.cluster, usable)
        if saved and not state:
            self._tell("The job's saved state is out of date. Making it anew from the archive.")
        own = {"parallelism.default": str(options.parallelism), **own}
        spec = starting.spec_of(streaming, progress, state, self._watcher.taken(), own)
        if isinstance(cluster, Cluster):
            cluster.submit(
                spec, self._built, self._environment, saved_state.latest(progress.archive)
            )
        else:
            cluster.start(spec, options.parallelism)
        return True

    def _must_rebuild(self) -> bool:
        """Not while another partition has a loss, since the job could not start again."""
        with self._log.database.read() as tx:
            return self._streaming.source in progress_of(tx).rewound and not self._losses

    def _follow(self, cluster: Cluster | MiniCluster, stop: Event) -> None:
        self._checkpoint = commits.last_checkpoint(self._streaming.archive)
        self._quiet_since, self._is_working = time.monotonic(), False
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
        """Says whether to stop following: for a rebuild, or at the end that was asked for."""
        self._follower.announce()
        lag, losses = self._look(not is_behind)
        if self._must_rebuild():
            return True
        if not is_behind:
            cluster.check()
        self._tell_of_checkpoints()
        return self._options.until_end and not is_behind and (bool(losses) or not lag)

    def _look(self, is_caught_up: bool) -> tuple[int, list[str]]:
        lag, losses = self._watcher.look(is_caught_up)
        for loss in set(losses).difference(self._losses):
            self._tell(loss)
        self._losses = losses
        return lag, losses

    def _tell_of_checkpoints(self) -> None:
        checkpoint, now = commits.last_checkpoint(self._streaming.archive), time.monotonic()
        if checkpoint != self._checkpoint:
            if not self._is_working:
                self._tell("The job is running, and its events are being taken into the books.")
            self._checkpoint, self._quiet_since, self._is_working = checkpoint, now, True
        elif now > self._quiet_since + _LONG_QUIET:
            self._tell(
                "Flink has had no checkpoint for two minutes. It may be restoring its state,"
                " waiting for task slots, or failing; its log says which."
            )
            self._quiet_since, self._is_working = now, False
