"""Sources, their positions, and the watermark."""

import shlex
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, bindparam, delete, select

from meterbook.catalog.model import SourceRule
from meterbook.catalog.section import key_path
from meterbook.core import codec, names
from meterbook.core.errors import NotFound, Refused, did_you_mean, quoted
from meterbook.core.instants import (
    EPOCH,
    FOREVER,
    MICROSECOND,
    MINUTE,
    When,
    instant_of,
    rfc3339,
    to_micros,
)
from meterbook.events import producers, stream_progress
from meterbook.events.producers import Producer
from meterbook.events.store.chain import Log
from meterbook.events.stream_progress import InTransit, Offsets
from meterbook.events.topics import Partition
from meterbook.events.watched_folders import WatchedFolder
from meterbook.events.watermark import Positions, SourcePosition
from meterbook.storage import rows, schema
from meterbook.storage.prepared import Prepared
from meterbook.storage.schema import heartbeats, sources

# How far ahead a producer's clock may be and still be believed.
SKEW = timedelta(minutes=5)
LOST_IN_RESTORE, IN_TRANSIT = "lost-in-restore", "(in transit)"
_BY_NAME = Prepared(select(sources.c.body).where(sources.c.name == bindparam("name")))


class LostArrivals(Struct, frozen=True):
    """The times of arrival of what the books took after the backup that they were restored from."""

    start: datetime
    end: datetime
    events: int | None = None  # how many were accepted, if the old books could say

    def __str__(self) -> str:
        count = "" if self.events is None else f" ({self.events:,} accepted)"
        return f"the events that arrived from {rfc3339(self.start)} to {rfc3339(self.end)}{count}"


class Source(Struct, frozen=True):
    name: str
    heard_at: datetime
    reached: datetime | None = None
    rule: SourceRule = SourceRule()
    declared: bool = False
    retired: bool = False
    shared: bool = False  # by producers, none of which it may get ahead of
    partition: Partition | None = None
    partitioned: bool = False  # it names a topic, whose partitions now stand for it
    gap: LostArrivals | None = None  # it stands for what a restore lost, and never gets a position
    folder: WatchedFolder | None = None

    @property
    def active(self) -> bool:
        declared = self.declared and not self.partitioned
        awaited = declared or self.shared or bool(self.partition or self.reached or self.gap)
        awaited |= bool(self.folder and self.folder.unread)
        return awaited and not self.retired and self.rule.position != "ignored"

    def position(self, now: datetime) -> datetime | None:
        if self.gap:
            return None
        # A partition or a folder is idle only when a reader finds it so: its silence may be the
        # reader's.
        is_read = self.partition or self.folder or self.rule.position == "partitions"
        return self.reached if is_read else self.if_idle(now)

    def if_idle(self, now: datetime) -> datetime | None:
        idle_after = self.rule.idle_after
        if idle_after is None or self.retired or now - self.heard_at < idle_after:
            return self.reached
        return max(now - idle_after, self.reached or now - idle_after)

    @property
    def advice(self) -> str | None:
        """For when it holds up a close."""
        if self.gap:
            return (
                f"the books lack {self.gap}. Send them again, from every producer, and"
                f" then run `meterbook sources retire {self.name} --reason TEXT`"
            )
        if not (partition := self.partition):
            return self.folder.advice if self.folder else None
        if partition.at_end and not (self.rule.idle_after or partition.rejected):
            return (
                f"{self.name} has no more messages. If a partition can be quiet, set idle_after"
                f" under [sources.{key_path('', partition.topic)}], with position = 'partitions'"
            )
        return partition.loss or partition.rejection

    def idle_through(self, time: datetime) -> datetime:
        """When silence alone would take it to a position."""
        return max(time, self.heard_at) + (self.rule.idle_after or timedelta())

    def heard(self, now: datetime, reach: datetime | None) -> "Source":
        # A position gained while idle is kept, so that waking never moves the source back.
        position = self.position(now)
        if reach and (position is None or min(reach, now) > position):
            return replace(self, heard_at=now, reached=min(reach, now), retired=False)
        return replace(self, heard_at=now, reached=position)

    def delivered(self, now: datetime, reach: datetime | None) -> "Source":
        return self.heard(now, None if self.rule.position == "heartbeats" else reach)

    def watching(self, folder: WatchedFolder, now: datetime, reach: datetime | None) -> "Source":
        """After a look at its folder. `reach` is how far the files allow it to move."""
        source = replace(self, reached=self.position(now), folder=folder)
        is_further = reach and min(reach, now) > (source.reached or EPOCH)
        if is_further and self.rule.position != "heartbeats":
            source = source.delivered(now, reach)
        return source if folder.unread else replace(source, reached=source.if_idle(now))


class ProducersWord(Struct, frozen=True):
    """With this, a heartbeat speaks for one producer alone."""

    producer: str
    sent: int = 0  # its events that have been acknowledged, in all
    last: bool = False  # it is stopping, and has nothing left to send


def positions_of(known: Mapping[str, Source], now: datetime) -> Positions:
    listed = tuple(
        SourcePosition(
            *(
                name,
                source.position(now),
                source.active,
                source.retired,
                source.rule.position,
                source.heard_at,
            ),
            source.partition.next if source.partition else None,
            source.advice,
        )
        for name, source in sorted(known.items())
    )
    return Positions.of(listed)


def positions(tx: Connection, now: datetime) -> Positions:
    """With the events that have been passed on to the stream, as if they were one more source."""
    found, progress = _of_senders(tx, now), stream_progress.load(tx)
    if not (progress and progress.in_transit):
        return found
    oldest = min(progress.in_transit, key=lambda events: events.watermark or EPOCH)
    advice = (
        f"events that were passed on to the stream at {rfc3339(oldest.since)} are not in the"
        " books yet; see that `meterbook flink run` is running"
    )
    waiting = SourcePosition(IN_TRANSIT, oldest.watermark, True, False, "events", oldest.since)
    return Positions.of((*found.sources, replace(waiting, advice=advice)))


def wait_for_stream(tx: Connection, offsets: Offsets, now: datetime, again: bool = False) -> None:
    """Keep the watermark where it is until some events are back. Call it before their source moves.

    `again` is for events that have just come back, and go once more under their customer's own id.
    """
    if progress := stream_progress.load(tx):
        marks = [_of_senders(tx, now).watermark]
        marks += (its.watermark for its in progress.in_transit if again and not its.attributed)
        watermark = min(marks, key=lambda mark: mark or EPOCH)
        stream_progress.save(tx, progress.waiting_for(InTransit(offsets, watermark, now, again)))


def _of_senders(tx: Connection, now: datetime) -> Positions:
    """With the sources that have a key, and have yet to deliver."""
    known, silent = load(tx), {}
    for name, key in _awaited_keys(tx).items():
        source = known.setdefault(name, Source(name, key.created_at))
        if not (source.active or source.retired or source.rule.position == "ignored"):
            silent[name] = key

    def awaited(position: SourcePosition) -> SourcePosition:
        if (key := silent.get(position.name)) is None:
            return position
        advice = (
            f"{position.name} has the key {key.name}, and has delivered nothing yet. Send an event"
            f" or a heartbeat with it; or, if it is not in use, `meterbook keys revoke"
            f" {shlex.quote(key.name)}` or `meterbook sources retire {shlex.quote(position.name)}`"
        )
        return replace(position, awaited_from=key.created_at, advice=advice)

    found = positions_of(known, now)
    return replace(found, sources=tuple(map(awaited, found.sources)))


def _awaited_keys(tx: Connection) -> dict[str, Any]:
    """The oldest key of each source that has one."""
    keys = schema.api_keys.c
    query = select(keys.source, keys.name, keys.created_at).where(
        keys.awaited, keys.revoked_at.is_(None)
    )
    return {row.source: row for row in tx.execute(query.order_by(keys.created_at.desc()))}


def refuse_near_miss(tx: Connection, name: str) -> None:
    """A slip would make a source that nothing else ever moves, and that holds every close."""
    if name == LOST_IN_RESTORE:
        raise Refused(f"the name {name} is kept for what a restore has lost; choose another")
    keyed = select(schema.api_keys.c.source).where(schema.api_keys.c.source.is_not(None))
    if _BY_NAME.scalar(tx, name=name) or name in (others := set(tx.scalars(keyed))):
        return
    known = load(tx)
    for meant in sorted({*known, *others}):
        is_declared = meant in known and known[meant].declared
        if names.is_slip_for(name, meant) and (
            is_declared or names.letters(name) == names.letters(meant)
        ):
            raise Refused(
                f"there is no source {quoted(name)}; did you mean {meant!r}? If it is a new one,"
                f" first declare it in the catalog, as [sources.{key_path('', name)}]"
            )


def reaches(events: pa.Table) -> pa.ChunkedArray:
    """How far each event may move its source; null for one that is dated too far ahead."""
    at, arrival = events["occurred_at"], events["ingested_at"]
    believed = pc.less_equal(at, pc.add(arrival, SKEW // MICROSECOND))
    return pc.if_else(believed, pc.min_element_wise(at, arrival), None)


def load(tx: Connection) -> dict[str, Source]:
    return {row.name: codec.decode(row.body, Source) for row in tx.execute(select(sources))}


def save(tx: Connection, changed: Sequence[Source]) -> None:
    rows.put(
        tx, sources, [{"name": source.name, "body": codec.encode(source)} for source in changed]
    )


def record_delivery(tx: Connection, name: str, now: datetime, reach: datetime | None) -> None:
    source = named(tx, name, now)
    save(tx, [source.delivered(now, reach and _allowed(tx, source, now, reach))])


def record_producer(
    tx: Connection, name: str, producer: str, now: datetime, first: int, count: int
) -> Producer:
    """Note that a producer's events, from number `first`, are in. The source now waits for it."""
    known = producers.find(tx, name, producer)
    heard = (known or Producer(name, producer, now)).delivered(now, first, count)
    producers.save(tx, heard)
    if not (known and known.running):
        source = named(tx, name, now)
        save(tx, [replace(source, reached=source.position(now), shared=True, retired=False)])
    return heard


def named(tx: Connection, name: str, now: datetime) -> Source:
    body = _BY_NAME.scalar(tx, name=name)
    return codec.decode(body, Source) if body else Source(name, now)


def open_gap(tx: Connection) -> LostArrivals | None:
    return named(tx, LOST_IN_RESTORE, FOREVER).gap


def hold_for(tx: Connection, gaps: Sequence[LostArrivals], now: datetime) -> LostArrivals | None:
    """Hold every close for these and any gap that is open, as one, until a person retires it."""
    if not (gaps := list(dict.fromkeys(filter(None, [open_gap(tx), *gaps])))):
        return None
    whole = LostArrivals(min(gap.start for gap in gaps), max(gap.end for gap in gaps))
    save(tx, [Source(LOST_IN_RESTORE, now, gap=(gap := whole if gaps[1:] else gaps[0]))])
    return gap


def _allowed(tx: Connection, source: Source, now: datetime, reach: datetime) -> datetime | None:
    """As far towards `reach` as all the source's producers have come."""
    if not source.shared:
        return reach
    slowest = producers.slowest(tx, source.name, now, source.rule.idle_after)
    return slowest and min(reach, slowest)


def _vouched(tx: Connection, name: str, now: datetime, reach: datetime) -> None:
    source = named(tx, name, now)
    save(tx, [source.heard(now, allowed := _allowed(tx, source, now, reach))])
    if allowed:
        beat = {"source": name, "minute": to_micros(now) // MINUTE, "at": to_micros(now)}
        rows.put(tx, heartbeats, [beat | {"reach": to_micros(allowed)}])


def past_heartbeats(tx: Connection) -> list[tuple[int, str, int]]:
    """When, from which source and up to what time: the last heartbeat of each minute."""
    beats = tx.execute(select(heartbeats.c.at, heartbeats.c.source, heartbeats.c.reach))
    return [(at, source, reach) for at, source, reach in beats]


def declare(tx: Connection, rules: Mapping[str, SourceRule], now: datetime) -> None:
    """Bring the sources in line with a new catalog."""
    known, keyed = load(tx), _awaited_keys(tx)
    topics = {source.partition.topic for source in known.values() if source.partition}
    for name in {*known, *rules}:
        source = known.get(name, Source(name, now))
        inherited = rules.get(source.partition.topic) if source.partition else None
        rule = rules.get(name) or inherited or SourceRule()
        if rule != source.rule and (source.reached or name in rules):
            source = replace(source, reached=source.position(now))
        source = replace(source, rule=rule, declared=name in rules, partitioned=name in topics)
        in_use = (
            source.declared or source.shared or source.reached or source.partition or source.gap
        )
        if in_use or source.folder or (source.retired and name in keyed):
            save(tx, [source])
        else:
            tx.execute(delete(sources).where(sources.c.name == name))


class Sources:
    def __init__(self, log: Log) -> None:
        self._log = log

    def list(self) -> Positions:
        with self._log.database.read() as tx:
            return positions(tx, self._log.now())

    def producers(self, name: str | None = None) -> Sequence[Producer]:
        """Those that are running, or of whose events some are missing."""
        table = schema.producers
        which = [] if name is None else [table.c.source == name]
        with self._log.database.read() as tx:
            return producers.listed(tx, table.c.running | (table.c.missing > 0), *which)

    def heartbeat(
        self, name: str, at: When | None = None, word: ProducersWord | None = None
    ) -> Positions:
        """Take the word that everything up to `at`, or up to now, has been sent."""
        name = names.required(name, "source name")
        with self._log.database.write() as tx:
            refuse_near_miss(tx, name)
            now = self._log.now()
            reach = now if at is None else instant_of(at)
            # A producer whose clock is fast is believed up to now, since refusing would stall it.
            if reach > now + SKEW and not word:
                raise Refused(f"a heartbeat cannot vouch for {rfc3339(reach)}: it is in the future")
            if word:
                producer = names.required(word.producer, "producer's id")
                heard = record_producer(tx, name, producer, now, word.sent + 1, 0)
                producers.save(tx, replace(heard, reached=min(reach, now), running=not word.last))
            _vouched(tx, name, now, reach)
        return self.list()

    def retire(
        self, name: str, reason: str | None = None, *, producer: str | None = None
    ) -> Positions:
        """Stop waiting for a source, or for one of its producers, until it is heard from again."""
        why, now = reason and names.reason(reason), self._log.now()
        with self._log.database.write() as tx:
            known = {key: Source(key, now) for key in _awaited_keys(tx)} | load(tx)
            if name not in known:
                raise NotFound(f"there is no source {quoted(name)}{did_you_mean(name, known)}")
            if producer is not None:
                self._retire_producer(tx, name, producer, why)
            elif not (source := known[name]).retired:
                ended = replace(source, retired=True, gap=None, folder=None)
                save(tx, [replace(ended, reached=source.position(now))])
                stopped = (
                    replace(producer, running=False, missing=0)
                    for producer in producers.awaited(tx, name)
                )
                producers.save(tx, *stopped)
                summary = f"retired the source {name}"
                self._log.decide(tx, "source.retire", summary, why, source=name)
        return self.list()

    def _retire_producer(self, tx: Connection, name: str, producer: str, why: str | None) -> None:
        if (found := producers.find(tx, name, producer)) is None:
            listing = "`meterbook sources producers` lists them"
            raise NotFound(f"the source {name} has no producer {quoted(producer)}; {listing}")
        producers.save(tx, replace(found, running=False, missing=0))
        summary = f"retired the producer {producer} of the source {name}"
        summary += f", of whose events {found.missing:,} never arrived" * bool(found.missing)
        self._log.decide(tx, "producer.retire", summary, why, source=name, producer=producer)
        table = schema.producers.c
        furthest = select(table.reached).where(table.source == name, table.reached.is_not(None))
        if reach := tx.scalar(furthest.order_by(table.reached.desc()).limit(1)):
            _vouched(tx, name, self._log.now(), reach)
