"""One customer's events. `tick` orders what happens."""

from dataclasses import dataclass
from datetime import datetime
from fractions import Fraction


@dataclass(frozen=True)
class Event:
    id: str
    request_id: str | None
    at: datetime
    type: str
    units: Fraction
    user: str
    size: str
    ok: bool
    region: str | None

    def keys(self):
        return [self.id, *([(self.at, self.request_id)] if self.request_id else [])]

    def same(self, other):
        said = ("at", "units", "user", "size", "ok", "region")
        return all(getattr(self, one) == getattr(other, one) for one in said)


@dataclass(eq=False)
class Record:
    """One event, with every version that it has had."""

    arrived: int
    backfill: bool
    versions: list  # of (event, the import that it came in, tick)
    voided_at: int = 0


class Log:
    def __init__(self):
        self.tick = 0
        self.records, self.owners, self.voided_imports, self.staged = [], {}, set(), []

    def latest(self, record):
        alive = [version for version in record.versions if version[1] not in self.voided_imports]
        return alive[-1] if alive else None

    def standing(self, record):
        latest = self.latest(record)
        return latest[0] if latest and latest[2] > record.voided_at else None

    def every_standing(self):
        return [event for event in map(self.standing, self.records) if event]

    def deliver(self, event, import_id, correct=False, backfill=False):
        self.tick += 1
        known = [self.owners[key] for key in event.keys() if key in self.owners]  # noqa: SIM118
        if not known:
            record = Record(self.tick, backfill, [(event, import_id, self.tick)])
            self.records.append(record)
            outcome = "accepted"
        elif correct:
            record, standing = known[0], self.standing(known[0])
            outcome = "duplicate" if standing and standing.same(event) else "corrected"
            if outcome == "corrected":
                record.versions.append((event, import_id, self.tick))
        else:
            record = known[0]
            said = [record.versions[0][0], (self.latest(record) or record.versions[0])[0]]
            outcome = "duplicate" if any(map(event.same, said)) else "conflict"
        for key in event.keys():  # noqa: SIM118
            self.owners.setdefault(key, record)
        return outcome

    def void(self, record):
        self.tick += 1
        record.voided_at = self.tick

    def staged_events(self):
        seen, new = set(self.owners), []
        for event, _ in self.staged:
            if seen.isdisjoint(event.keys()):
                new.append(event)
            seen.update(event.keys())
        return new
