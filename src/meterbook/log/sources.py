"""Sources, their positions, and the watermark."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, delete, select

from meterbook import codec, names
from meterbook.catalog.model import Position, SourceRule
from meterbook.errors import NotFound, Refused, did_you_mean, quoted
from meterbook.instants import MICROSECOND, When, instant_of, rfc3339, to_micros
from meterbook.log.chain import Log
from meterbook.storage import rows
from meterbook.storage.schema import heartbeats, sources

# How far ahead a producer's clock may be and still be believed.
SKEW = timedelta(minutes=5)
_MINUTE = timedelta(minutes=1) // MICROSECOND


class Source(Struct, frozen=True):
    name: str
    heard_at: datetime
    reached: datetime | None = None
    rule: SourceRule = SourceRule()
    declared: bool = False
    retired: bool = False

    @property
    def active(self) -> bool:
        awaited = self.declared or self.reached is not None
        return awaited and not self.retired and self.rule.position != "ignored"

    def position(self, now: datetime) -> datetime | None:
        idle_after = self.rule.idle_after
        if idle_after is None or self.retired or now - self.heard_at < idle_after:
            return self.reached
        return max(now - idle_after, self.reached or now - idle_after)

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


class SourcePosition(Struct, frozen=True):
    name: str
    position: datetime | None
    active: bool
    retired: bool
    moved_by: Position
    heard_at: datetime


class Positions(Struct, frozen=True):
    watermark: datetime | None
    sources: tuple[SourcePosition, ...]

    def behind(self, time: datetime) -> list[str]:
        active = (one for one in self.sources if one.active)
        return [one.name for one in active if one.position is None or one.position < time]


def positions_of(known: Mapping[str, Source], now: datetime) -> Positions:
    listed = tuple(
        SourcePosition(
            name, one.position(now), one.active, one.retired, one.rule.position, one.heard_at
        )
        for name, one in sorted(known.items())
    )
    active = [one.position for one in listed if one.active]
    return Positions(None if None in active else min(filter(None, active), default=None), listed)


def reaches(events: pa.Table) -> pa.ChunkedArray:
    """How far each event may move its source; null for one that is dated too far ahead."""
    at, arrival = events["occurred_at"], events["ingested_at"]
    believed = pc.less_equal(at, pc.add(arrival, SKEW // MICROSECOND))
    return pc.if_else(believed, pc.min_element_wise(at, arrival), None)


def load(tx: Connection) -> dict[str, Source]:
    return {row.name: codec.decode(row.body, Source) for row in tx.execute(select(sources))}


def save(tx: Connection, changed: Sequence[Source]) -> None:
    rows.put(tx, sources, [{"name": one.name, "body": codec.encode(one)} for one in changed])


def record_delivery(tx: Connection, name: str, now: datetime, reach: datetime | None) -> None:
    save(tx, [load(tx).get(name, Source(name, now)).delivered(now, reach)])


def past_heartbeats(tx: Connection) -> list[tuple[int, str, int]]:
    """When, from which source and up to what time: the last heartbeat of each minute."""
    beats = tx.execute(select(heartbeats.c.at, heartbeats.c.source, heartbeats.c.reach))
    return [(at, source, reach) for at, source, reach in beats]


def declare(tx: Connection, rules: Mapping[str, SourceRule], now: datetime) -> None:
    """Bring the sources in line with a new catalog."""
    known = load(tx)
    for name in {*known, *rules}:
        source = known.get(name, Source(name, now))
        rule = rules.get(name, SourceRule())
        if rule != source.rule and (source.reached or name in rules):
            source = replace(source, reached=source.position(now))
        source = replace(source, rule=rule, declared=name in rules)
        if source.declared or source.reached:
            save(tx, [source])
        else:
            tx.execute(delete(sources).where(sources.c.name == name))


class Sources:
    def __init__(self, log: Log) -> None:
        self._log = log

    def list(self) -> Positions:
        with self._log.database.read() as tx:
            return positions_of(load(tx), self._log.now())

    def heartbeat(self, name: str, at: When | None = None) -> Positions:
        """Take the producer's word that it has sent everything up to `at`, or up to now."""
        name = names.required(name, "source name")
        with self._log.database.write() as tx:
            now = self._log.now()
            reach = now if at is None else instant_of(at)
            if reach > now + SKEW:
                raise Refused(f"a heartbeat cannot vouch for {rfc3339(reach)}: it is in the future")
            save(tx, [load(tx).get(name, Source(name, now)).heard(now, reach)])
            beat = {"source": name, "minute": to_micros(now) // _MINUTE, "at": to_micros(now)}
            rows.put(tx, heartbeats, [beat | {"reach": to_micros(reach)}])
        return self.list()

    def retire(self, name: str, reason: str | None = None) -> Positions:
        """Stop waiting for a source, until it moves again."""
        with self._log.database.write() as tx:
            known = load(tx)
            if name not in known:
                raise NotFound(f"there is no source {quoted(name)}{did_you_mean(name, known)}")
            if not (source := known[name]).retired:
                save(tx, [replace(source, retired=True, reached=source.position(self._log.now()))])
                why = reason and names.reason(reason)
                self._log.decide(
                    tx, "source.retire", f"retired the source {name}", why, source=name
                )
        return self.list()
