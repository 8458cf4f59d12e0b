"""The order of the log. Each batch and decision takes the next seqs, and extends one checksum."""

from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct
from sqlalchemy import Connection, func, select, update

from meterbook.core import codec
from meterbook.core.errors import Refused
from meterbook.core.instants import Clock
from meterbook.storage import rows
from meterbook.storage.database import Database
from meterbook.storage.prepared import Prepared
from meterbook.storage.schema import batches, decisions, head

_READ_HEAD = Prepared(
    select(
        *head.c["seq", "checksum", "events", "watches_spend", "unsealed", "archived", "trimming"]
    )
)
_AFTER_DECISION = Prepared(update(head), ["seq", "checksum"])
_AFTER_BATCH = Prepared(update(head), ["seq", "checksum", "events", "unsealed"])


class Head(Struct, frozen=True):
    """The end of the log. Its `seq` is a cut."""

    seq: int
    checksum: str
    events: int
    watches_spend: bool | None = None
    unsealed: int | None = None  # how many of the events are in no segment yet
    archived: bool | None = None  # whether some are in the stream's archive
    trimming: int | None = None  # the last change to what arriving events lose, if any ever did


class Decision(Struct, frozen=True):
    seq: int
    kind: str
    actor: str
    at: datetime
    reason: str | None
    summary: str
    detail: dict[str, Any]


class Log:
    """A log, with the clock that stamps it and the person or program who acts on it."""

    def __init__(self, database: Database, clock: Clock, actor: str) -> None:
        self.database, self.actor, self._clock = database, actor, clock

    def acting_as(self, actor: str) -> "Log":
        return Log(self.database, self._clock, actor)

    def now(self) -> datetime:
        now = self._clock()
        if now.tzinfo is None:
            raise Refused("the clock must give a time with a zone")
        return now.astimezone(UTC)

    def decide(
        self,
        tx: Connection,
        kind: str,
        summary: str,
        reason: str | None = None,
        **detail: object,
    ) -> int:
        """Append a decision, and give its seq."""
        last = head_of(tx)
        row = {
            "seq": (seq := last.seq + 1),
            "kind": kind,
            "actor": self.actor,
            "at": self.now(),
            "reason": reason,
            "summary": summary,
            "detail": codec.encode(detail),
        }
        checksum = codec.checksum(last.checksum, row)
        rows.add(tx, decisions, [{**row, "checksum": checksum}])
        _AFTER_DECISION.run(tx, [{"seq": seq, "checksum": checksum}])
        return seq

    def history(self, after: int = 0, limit: int | None = None) -> Sequence[Decision]:
        query = select(decisions).where(decisions.c.seq > after).order_by(decisions.c.seq)
        with self.database.read() as tx:
            found = tx.execute(query.limit(limit)).all()
        return [
            Decision(
                r.seq, r.kind, r.actor, r.at, r.reason, r.summary, codec.decode(r.detail, dict)
            )
            for r in found
        ]


def head_of(tx: Connection) -> Head:
    return Head(*_READ_HEAD.rows(tx)[0])


def cut_at(tx: Connection, time: datetime) -> int:
    """The last seq that had been committed by a time."""
    ends = ((batches.c.last_seq, batches.c.at), (decisions.c.seq, decisions.c.at))
    found = (
        tx.scalar(select(seq).where(at <= time).order_by(seq.desc()).limit(1)) for seq, at in ends
    )
    return max(int(last_seq or 0) for last_seq in found)


def events_in(tx: Connection, after: int, through: int) -> int:
    """How many events the log took between two cuts."""
    between = batches.c.last_seq > after, batches.c.last_seq <= through
    return int(tx.scalar(select(func.sum(batches.c.events)).where(*between)) or 0)


def checksums_at(tx: Connection, cuts: Collection[int]) -> dict[int, str]:
    found = {0: ""}
    for table, seq in ((batches, batches.c.last_seq), (decisions, decisions.c.seq)):
        found |= {
            row[0]: row[1] for row in rows.among(tx, select(seq, table.c.checksum), seq, cuts)
        }
    return found


def has_entry(tx: Connection, seq: int, checksum: str) -> bool:
    """Whether this log has the same history, up to that cut, as the one with that checksum."""
    return checksums_at(tx, [seq]).get(seq) == checksum


def last_decision(tx: Connection, kind: str) -> int:
    return int(tx.scalar(select(func.max(decisions.c.seq)).where(decisions.c.kind == kind)) or 0)


def record_batch(
    tx: Connection, last: Head, last_seq: int, events: int, digest: str, now: datetime
) -> None:
    row = {
        "first_seq": last.seq + 1,
        "last_seq": last_seq,
        "events": events,
        "digest": digest,
        "at": now,
    }
    checksum = codec.checksum(last.checksum, row)
    rows.add(tx, batches, [{**row, "checksum": checksum}])
    moved = {"seq": last_seq, "checksum": checksum, "events": last.events + events}
    _AFTER_BATCH.run(tx, [moved | {"unsealed": last.unsealed}])
