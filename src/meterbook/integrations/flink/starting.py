"""Decides what the job starts from, and refuses a start that could bill an event twice."""

import secrets
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta

from msgspec.structs import replace

from meterbook.catalog.model import Streaming
from meterbook.core import codec
from meterbook.core.errors import Refused, Unavailable
from meterbook.core.instants import MICROSECOND
from meterbook.events import sources, stream_progress
from meterbook.events.sources import LostArrivals
from meterbook.events.store import ownership
from meterbook.events.store.chain import Log
from meterbook.events.stream_progress import StreamProgress
from meterbook.integrations.flink import commits, saved_state, settings
from meterbook.integrations.flink.clusters import Cluster, Spec
from meterbook.integrations.flink.relay import RelayTopic
from meterbook.integrations.flink.saved_state import CHECKPOINTS, SAVEPOINTS, address_of
from meterbook.integrations.flink.taking import progress_of

_FOR_EVER = timedelta(days=200 * 365)
REBUILD = "`meterbook flink run --rebuild` makes the job's state anew from the archive"


def signature(streaming: Streaming, relay: str) -> str:
    """Of all that the job's state depends on."""
    return codec.checksum(relay, streaming.topic, streaming.source, streaming.keep_keys)


def prepare(
    log: Log, streaming: Streaming, kafka: Mapping[str, str], rebuild: bool
) -> StreamProgress:
    """From here on, servers pass events on."""
    with log.database.read() as tx:
        before = stream_progress.load(tx)
    _check_archive(streaming.archive, before, rebuild)
    relay = RelayTopic(streaming.brokers, before.relay, kafka) if before else None
    if not (relay and relay.exists()):
        if relay and not rebuild:
            raise Refused(f"Kafka at {streaming.brokers} has no topic {relay.name}; {REBUILD}")
        relay = RelayTopic(streaming.brokers, f"meterbook-{secrets.token_hex(6)}", kafka)
        relay.create()
    with log.database.write() as tx:
        where = streaming.archive, streaming.brokers
        progress = stream_progress.load(tx) or StreamProgress(*where, relay.name)
        if before and progress.relay == before.relay != relay.name:
            if since := min((events.since for events in progress.in_transit), default=None):
                sources.hold_for(tx, [LostArrivals(since, log.now())], log.now())
            progress = replace(
                progress, relay=relay.name, taken={}, in_transit=(), announcement=None
            )
        progress = replace(progress, archive=streaming.archive, brokers=streaming.brokers)
        progress = replace(progress, books=ownership.mark_of(tx))
        stream_progress.save(tx, progress)
    return progress


def _check_archive(root: str, progress: StreamProgress | None, rebuild: bool) -> None:
    if progress and progress.commit:
        last = commits.numbered(root, progress.commit)
        if not (last and last.id == progress.commit_id):
            raise Refused(
                f"{root} is not the archive of these books: it lacks their commit"
                f" {progress.commit}. To move an archive, copy all of it first"
            )
    elif not (progress or rebuild) and commits.numbered(root, 1):
        raise Refused(
            f"{root} holds an archive that these books know nothing of. Name an empty folder;"
            " or, to take all its events into these books, add --rebuild"
        )


def refuse_second_job(progress: StreamProgress, cluster: str | None) -> None:
    """A cluster that cannot be reached is taken to be gone. If it is not, the commits will say."""
    with suppress(Unavailable):
        last = progress.cluster
        if last and last != cluster and Cluster(last, progress.relay).is_running():
            raise Refused(f"the job is running at {last}; give that --cluster, or stop it there")


def state_to_restore(streaming: Streaming, progress: StreamProgress, rebuild: bool) -> str | None:
    state = None if rebuild else saved_state.latest(progress.archive)
    if not (rebuild or state) and commits.numbered(progress.archive, 1):
        raise Refused(f"{progress.archive}/state has no checkpoint or savepoint; {REBUILD}")
    if state and progress.job != signature(streaming, progress.relay):
        raise Refused(f"the job's state is for another topic or another keep_keys; {REBUILD}")
    return state


def record_start(
    log: Log, streaming: Streaming, cluster: str | None, state: str | None
) -> tuple[StreamProgress, str | None]:
    """Gives the state back, unless it would skip messages. No job may be running."""
    latest = saved_state.latest(streaming.archive)
    with log.database.write() as tx:
        progress = progress_of(tx)
        if streaming.source in progress.rewound or state == progress.discarded_state:
            state = None
        progress = replace(progress, job=signature(streaming, progress.relay), cluster=cluster)
        if not state:
            # The old state stays the latest until the first checkpoint, which may never come.
            progress = replace(progress, last_messages={}, rewound={}, discarded_state=latest)
        stream_progress.save(tx, progress)
    return progress, state


def spec_of(
    streaming: Streaming,
    progress: StreamProgress,
    state: str | None,
    offsets: Mapping[str, Mapping[int, int]],
    own: Mapping[str, str],
) -> Spec:
    root = progress.archive
    flink = {
        **own,
        "pipeline.name": progress.relay,
        "execution.checkpointing.dir": address_of(root, CHECKPOINTS),
        "execution.checkpointing.savepoint-dir": address_of(root, SAVEPOINTS),
        f"{settings.KAFKA}bootstrap.servers": streaming.brokers,
    }
    if state:
        flink["execution.state-recovery.path"] = address_of(root, state)
        # Flink then deletes it once it has a later one. Only the latest can be started from.
        flink["execution.state-recovery.claim-mode"] = "CLAIM"
    kept = (streaming.keep_keys or _FOR_EVER) // MICROSECOND
    return Spec(address_of(root), progress.relay, offsets, progress.commit, kept, flink)
