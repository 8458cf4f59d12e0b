"""A topic's partitions as sources. Each keeps its offset beside its position, in one row."""

from collections.abc import Iterable, Mapping
from datetime import datetime

from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.core import names
from meterbook.core.errors import Refused
from meterbook.events import sources, stream_progress
from meterbook.events.sources import Source
from meterbook.events.store.chain import Log
from meterbook.events.topics import LONG_RUN, LastMessage, Origin, Partition


def name_of(topic: str, number: int) -> str:
    return f"{topic}/{number}"


def of_topic(tx: Connection, topic: str) -> dict[int, Partition]:
    held = (source.partition for source in sources.load(tx).values())
    return {
        partition.number: partition for partition in held if partition and partition.topic == topic
    }


def declare(
    log: Log, topic: str, origin: Origin, earliest: Mapping[int, int]
) -> dict[int, Partition]:
    """Make the close wait for every partition."""
    with log.database.write() as tx:
        known, now = of_topic(tx, topic), log.now()
        for number, partition in known.items():
            _check_same(topic, partition.origin, origin)
            if origin.id and not partition.origin.id:
                source, _ = _source(tx, topic, number, now)
                sources.save(tx, [replace(source, partition=replace(partition, origin=origin))])
        whole = sources.named(tx, topic, now)
        for number in earliest.keys() - known.keys():
            # One that is added later began at 0, so anything less than all of it is a loss.
            partition = Partition(topic, number, origin, 0 if known else earliest[number])
            source = sources.named(tx, name_of(topic, number), now)
            rule = source.rule if source.declared else whole.rule
            sources.save(tx, [replace(source, rule=rule, partition=partition)])
        if whole.declared:
            sources.save(tx, [replace(whole, partitioned=True)])
        return of_topic(tx, topic)


def _check_same(topic: str, stored: Origin, found: Origin) -> None:
    if stored.name != found.name:
        cause = f"the offsets of {topic} are those of {stored.name}, not of {found.name}"
    elif stored.id and found.id and stored.id != found.id:
        cause = f"{found.name} has been deleted and made again, so the offsets of {topic} are void"
    else:
        return
    raise Refused(
        f"{cause}; give this topic a name of its own with --source, or as source in [streaming]"
    )


def _source(tx: Connection, topic: str, number: int, now: datetime) -> tuple[Source, Partition]:
    source = sources.named(tx, name_of(topic, number), now)
    if source.partition is None:
        raise Refused(f"{source.name} has not been declared")
    return source, source.partition


def advance(
    tx: Connection,
    topic: str,
    number: int,
    offsets: range,
    now: datetime,
    reach: datetime | None,
    last: LastMessage | None = None,
    rejections: Iterable[bool] = (),
) -> bool:
    """Compare and swap. False, with nothing changed, if another reader has moved the offset."""
    source, partition = _source(tx, topic, number, now)
    if partition.next != offsets.start or partition.lost_to is not None:
        return False
    moved = replace(partition.after(rejections), next=offsets.stop, at_end=False, last=last)
    if moved.rejected >= LONG_RUN:
        # Or the first event after a mend would close the period before the rejects are replayed.
        withheld = max(filter(None, [moved.withheld, reach]), default=None)
        moved, reach = replace(moved, withheld=withheld), None
    sources.save(tx, [replace(source.delivered(now, reach), partition=moved)])
    return True


def found_ends(log: Log, topic: str, ends: Mapping[int, int | None], asked_at: datetime) -> None:
    """A live reader has asked the brokers where partitions end. Only this lets one be idle.

    An end of None is somewhere past what has been read.
    """
    with log.database.write() as tx:
        for number, end in ends.items():
            source, partition = _source(tx, topic, number, asked_at)
            at_end = end is not None and partition.next >= end and partition.lost_to is None
            seen = replace(source, partition=replace(partition, at_end=at_end))
            if at_end and not partition.rejected:
                seen = replace(seen, reached=source.if_idle(asked_at))
            if seen != source:
                sources.save(tx, [seen])


def check_kept(log: Log, topic: str, number: int, kept: range) -> bool:
    """Whether the brokers still have the next offset. If not, it stops until a person acts."""
    with log.database.write() as tx:
        source, partition = _source(tx, topic, number, log.now())
        if kept.start <= partition.next <= kept.stop and partition.lost_to is None:
            return True
        _stop(tx, source, partition, kept.start)
        return False


def record_loss(log: Log, judged: Partition, lost_to: int) -> None:
    """Stop a partition until a person acts, unless it has moved since it was judged."""
    with log.database.write() as tx:
        source, partition = _source(tx, judged.topic, judged.number, log.now())
        if partition == judged:
            _stop(tx, source, partition, lost_to)


def _stop(tx: Connection, source: Source, partition: Partition, lost_to: int) -> None:
    sources.save(tx, [replace(source, partition=replace(partition, lost_to=lost_to, at_end=False))])


def dismiss_rejects(tx: Connection) -> None:
    """A person has dealt with every reject, so none holds the close."""
    for source in sources.load(tx).values():
        if (partition := source.partition) and partition.rejected:
            moved = source.delivered(source.heard_at, partition.withheld)
            freed = replace(partition, rejected=0, withheld=None)
            sources.save(tx, [replace(moved, partition=freed)])


def accept_loss(log: Log, name: str, reason: str) -> Partition:
    reason = names.reason(reason)
    with log.database.write() as tx:
        source = sources.load(tx).get(name)
        if not (source and (partition := source.partition) and partition.lost_to is not None):
            raise Refused(f"{name} is not a partition that has lost offsets")
        summary = f"{name} goes on from offset {partition.lost_to}, in place of {partition.next}"
        log.decide(tx, "source.accept_loss", summary, reason, source=name, partition=partition)
        resumed = replace(partition, next=partition.lost_to, lost_to=None, last=None)
        sources.save(tx, [replace(source, partition=resumed)])
        if progress := stream_progress.load(tx):
            stream_progress.save(tx, progress.after_rewinding(partition.topic, partition.number))
        return resumed
