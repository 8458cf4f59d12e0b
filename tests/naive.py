"""The billing rules, written as plainly as can be, to judge the engine. It imports none of it.

Everything is recomputed from a list of events each time. `tick` orders what happens.
"""

import math
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from zoneinfo import ZoneInfo

GRACE = timedelta(hours=6)


def rounded(number, places=2):
    units = math.floor(abs(number) * 10**places + Fraction(1, 2))
    return Fraction(units if number >= 0 else -units, 10**places)


def seconds(start, end):
    return Fraction((end - start) // timedelta(microseconds=1), 10**6)


@dataclass(frozen=True)
class Event:
    id: str
    request_id: str | None
    at: datetime
    units: Fraction
    user: str

    def keys(self):
        return [self.id, *([(self.at, self.request_id)] if self.request_id else [])]

    def same(self, other):
        return (self.at, self.units, self.user) == (other.at, other.units, other.user)


@dataclass(eq=False)
class Record:
    """One event, with every version that it has had."""

    arrived: int
    backfill: bool
    versions: list  # of (event, the import that it came in, tick)
    voided_at: int = 0


@dataclass
class Period:
    start: datetime
    end: datetime
    whole: Fraction
    billed: Fraction = Fraction(0)
    first: Fraction = Fraction(0)
    later: int = 0
    age_tick: int | None = None
    settled: int = 0
    approved: Fraction = Fraction(0)
    unreviewed: Fraction = Fraction(0)
    amended: datetime | None = None
    waived: list = field(default_factory=list)
    review: tuple | None = None  # the amount and the events that it showed


def quantity(aggregation, events, period, until):
    inside = [one for one in events if period.start <= one.at < until]
    units = [one.units for one in inside]
    if aggregation == "time_weighted":
        area = 0
        times = sorted({period.start, *(one.at for one in inside)})
        for since, upto in zip(times, [*times[1:], until], strict=True):
            known = [(one.at, one.units) for one in events if one.at <= since]
            area += (max(known)[1] if known else 0) * seconds(since, upto)
        return rounded(area / period.whole, 12)
    if not inside:
        return Fraction(0)
    return {
        "sum": sum(units),
        "count": len(units),
        "unique_count": len({one.user for one in inside}),
        "max": max(units),
        "min": min(units),
        "avg": rounded(sum(units) / len(units), 12),
        "latest": max((one.at, one.units) for one in inside)[1],
    }[aggregation]


def cost(model, scale, q):
    """The four prices that `histories.PRICES` writes, each times `scale`."""
    if model == "unit":
        return scale * q * Fraction(1, 3)
    q = max(q, 0)
    if model == "package":
        return scale * 4 * math.ceil(Fraction(max(q - 2, 0), 5))
    if model == "volume":
        return scale * (q * 2 + 1 if q <= 20 else q)
    return scale * (3 + min(q, 3) * 2 + (1 + (q - 3) * Fraction(1, 2) if q > 3 else 0))


class Model:
    def __init__(self, terms):
        self.terms, self.zone = terms, ZoneInfo(terms.zone)
        self.tick = 0
        self.records, self.owners, self.voided_imports = [], {}, set()
        self.staged, self.closed = [], []
        self.calendar = self.month_of(terms.start)[0]  # where the next period to count begins
        self.finished, self.rated = False, {}
        self.prepaid, self.drawn = terms.grant, Fraction(0)

    def month_of(self, instant):
        local = instant.astimezone(self.zone)
        first = datetime(local.year, local.month, 1, tzinfo=self.zone)
        following = (first + timedelta(days=32)).replace(day=1)
        return first.astimezone(UTC), following.astimezone(UTC)

    # The log

    def latest(self, record):
        alive = [one for one in record.versions if one[1] not in self.voided_imports]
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

    # Rating

    def rate(self, period, events):
        events = [one for one in events if one.at < period.end]
        key = period.start, *map(id, events)
        if key not in self.rated:  # which keeps the events, so that no other takes their ids
            self.rated[key] = self.rate_afresh(period, events), events
        return self.rated[key][0]

    def rate_afresh(self, period, events):
        terms = self.terms
        edges = [period.start, period.end]
        if terms.change and period.start < terms.change < period.end:
            edges.insert(1, terms.change)
        amounts, least = [], 0
        for start, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
            scale = terms.new_scale if terms.change and start >= terms.change else 1
            share = seconds(start, end) / period.whole
            amounts.append(rounded(terms.fee * scale * share))
            least += terms.minimum * scale * share
            for aggregation, model in terms.prices:
                exact = self.slice_pays(aggregation, model, scale, events, period, edges, start)
                amounts.append(rounded(exact))
        total = sum(amounts) + rounded(-sum(amounts) * Fraction(terms.discount, 100))
        return max(total, rounded(least)) if terms.minimum else total

    def slice_pays(self, aggregation, model, scale, events, period, edges, start):
        place = edges.index(start)
        weight = seconds(start, edges[place + 1]) / seconds(period.start, period.end)
        running = [quantity(aggregation, events, period, edge) for edge in edges]
        before, after, whole = running[place], running[place + 1], running[-1]
        if aggregation in ("max", "min", "avg", "latest"):
            return cost(model, scale, whole) * weight
        if model != "volume":
            return (
                cost(model, scale, after)
                - cost(model, scale, before)
                + cost(model, scale, 0) * weight
            )
        even = whole == 0 or running != sorted(running)
        return cost(model, scale, whole) * (weight if even else Fraction(after - before) / whole)

    def reason(self, period, record):
        if period.age_tick is not None and record.arrived > period.age_tick and not record.backfill:
            return "too_old"
        return "waived" if record in period.waived else None

    def events(self, period, *also):
        chosen = [one for one in self.records if self.reason(period, one) in (None, *also)]
        return [event for event in map(self.standing, chosen) if event]

    def due(self, period):
        return self.rate(period, self.events(period)) - period.billed

    def unreviewed(self, period):
        due, approved = self.due(period), period.approved
        if 0 <= due <= approved or approved <= due <= 0:
            return Fraction(0)
        return due - approved if due * approved > 0 else due

    def is_held(self, period):
        limit = max(abs(period.first) * Fraction(self.terms.review_above, 100), 1)
        return (
            self.unreviewed(period) != 0
            and abs(self.unreviewed(period) + period.unreviewed) > limit
        )

    def shown(self, period):
        versions = [
            self.latest(one)
            for one in self.records
            if self.standing(one) and not self.reason(period, one)
        ]
        return self.due(period), {
            tick for event, _, tick in versions if period.start <= event.at < period.end
        }

    # Closing

    def close(self, now, watermark):
        """Each document as (its period's start, whether it amends, amounts by period, total)."""
        self.tick += 1
        earlier, new, passed = list(self.closed), [], 0
        was_finished = self.finished
        while True:
            first, following = self.month_of(self.calendar)
            end = following if self.finished else min(following, self.terms.end or following)
            if end + GRACE > watermark:
                break
            if not self.finished:
                new.append(Period(max(first, self.terms.start), end, seconds(first, following)))
                self.finished = end == self.terms.end
            self.calendar, passed = following, passed + 1
        documents, adjustments = [], {}
        for period in earlier:
            due = self.due(period)
            period.review = self.shown(period) if self.is_held(period) else None
            if due == 0:
                period.approved = Fraction(0)
            elif period.review:
                continue
            elif was_finished or self.terms.adjustments == "amendment":
                if not period.amended or now - period.amended >= timedelta(days=1):
                    period.amended = now
                    documents.append(self.document(period, True, {period.start: self.post(period)}))
            elif new:
                adjustments[period.start] = self.post(period)
        for period in new:
            period.first = period.billed = self.rate(period, self.events(period))
            period.settled = self.tick
            self.closed.append(period)
            documents.append(self.document(period, False, {None: period.first, **adjustments}))
            adjustments = {}
        for period in earlier:
            period.later += passed
        for period in self.closed:
            if period.age_tick is None and period.later >= self.terms.max_age:
                period.age_tick = self.tick
        self.expire(watermark)
        return documents

    def expire(self, watermark):
        covered = self.covered()
        is_over = self.finished or self.calendar >= self.terms.expires
        settled = all(one.age_tick is not None and not self.due(one) for one in covered)
        if is_over and settled and self.terms.expires + GRACE <= watermark:
            self.prepaid = self.drawn

    def covered(self):
        return [one for one in self.closed if one.start < self.terms.expires]

    def post(self, period):
        due = self.due(period)
        period.unreviewed += self.unreviewed(period)
        period.billed, period.approved, period.settled = period.billed + due, Fraction(0), self.tick
        return due

    def document(self, period, amends, amounts):
        """One grant pays all that it can of what its periods have been billed."""
        before = self.drawn
        self.drawn = min(self.prepaid, sum(max(one.billed, 0) for one in self.covered()))
        net = sum(amounts.values()) - (self.drawn - before)
        return period.start, amends, amounts, net + rounded(net * Fraction(self.terms.tax, 100))

    def approve(self, period):
        if period.review != self.shown(period):
            return False
        period.approved, period.unreviewed = self.due(period), Fraction(0)
        period.settled, period.review = self.tick, None
        return True

    def waive(self, period):
        late = [
            one
            for one in self.records
            if one.arrived > period.settled
            and not self.reason(period, one)
            and (self.latest(one) is None or self.standing(one) is one.versions[0][0])
        ]
        without = replace(period, waived=[*period.waived, *late])
        if period.review != self.shown(period) or not self.due(without) < self.due(period) >= 0:
            return False
        period.waived, period.unreviewed, period.review = without.waived, Fraction(0), None
        return True

    def unbilled(self, period):
        everything = self.events(period, "too_old", "waived")
        steps = {
            "held" if self.is_held(period) else "pending": self.events(period),
            "too_old": self.events(period, "too_old"),
            "waived": everything,
            "backfill": everything + self.staged_events(),
        }
        amounts, below = {}, period.billed
        for reason, events in steps.items():
            amounts[reason] = self.rate(period, events) - below
            below += amounts[reason]
        return {reason: amount for reason, amount in amounts.items() if amount}
