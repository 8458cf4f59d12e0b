"""Open reviews, grouped by their cause. One outage holds an amount for each of its customers."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from itertools import starmap
from operator import itemgetter
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from sqlalchemy import Connection, select

from meterbook.core.decimals import summed
from meterbook.core.instants import from_micros, to_micros
from meterbook.events.store.scope import Scope
from meterbook.events.store.view import View
from meterbook.invoicing import closed_periods
from meterbook.invoicing.closed_periods import ClosedPeriod
from meterbook.invoicing.late_usage import reviews
from meterbook.invoicing.late_usage.reviews import Review
from meterbook.storage import rows, schema

_ONE_OUTAGE = timedelta(days=1)  # the longest pause between the late deliveries of one group


class ReviewGroup(Struct, frozen=True):
    cause: str
    # When the events came, if they are the cause.
    first_arrived: datetime | None
    last_arrived: datetime | None
    ids: Sequence[int]
    customers: int
    amounts: dict[str, Decimal]  # by currency


class _Cause(Struct, frozen=True, order=True):
    words: str
    arrived: tuple[datetime, ...] = ()  # the first time and the last

    def joined(self, later: "_Cause") -> "_Cause | None":
        """The two as one, if they are the same."""
        if not (self.words == later.words and self.arrived):
            return self if self == later else None
        (first, last), (resumed, ended) = self.arrived, later.arrived
        is_one = resumed - last <= _ONE_OUTAGE
        return _Cause(self.words, (first, max(last, ended))) if is_one else None


def groups(view: View) -> list[ReviewGroup]:
    """The largest first. A discrepancy is in none, since each must be explained by itself."""
    with view.database.read() as tx:
        held = [review for review in reviews.load(tx) if review.kind != "discrepancy"]
        late = {
            review.id: closed_periods.find(tx, review.key)
            for review in held
            if review.kind == "late_usage"
        }
    arrivals = _arrivals(view, late)

    def cause_of(review: Review) -> _Cause:
        if review.kind == "large_charge":
            return _Cause(f"usage far above what is usual in {review.period}")
        # A credit cannot be waived, so it is never decided together with a charge.
        if review.amount < 0 and review.id not in arrivals:
            return _Cause("credits for events that were voided")
        found = arrivals.get(review.id) or _Cause("changes to events or terms")
        return _Cause(f"credits for {found.words}", found.arrived) if review.amount < 0 else found

    runs: list[tuple[_Cause, list[Review]]] = []
    for cause, review in sorted(((cause_of(its), its) for its in held), key=itemgetter(0)):
        if runs and (both := runs[-1][0].joined(cause)):
            runs[-1][1].append(review)
            runs[-1] = both, runs[-1][1]
        else:
            runs.append((cause, [review]))
    return sorted(starmap(_group, runs), key=lambda group: (-len(group.ids), group.ids))


def _group(cause: _Cause, members: Sequence[Review]) -> ReviewGroup:
    return ReviewGroup(
        cause.words,
        min(cause.arrived, default=None),
        max(cause.arrived, default=None),
        sorted(review.id or 0 for review in members),
        len({review.customer for review in members}),
        summed(*({review.currency: review.amount} for review in members)),
    )


def _arrivals(view: View, late: Mapping[int | None, ClosedPeriod]) -> dict[int | None, _Cause]:
    """By review: how most of the events came that its period has had since it was last billed."""
    counted = list(_by_import(view, late)) if late else []
    with view.database.read() as tx:
        ways = _ways(tx, {row["import_id"] for row in counted})
    counts = defaultdict[int | None, Counter[str]](Counter)
    times = defaultdict[tuple[int | None, str], list[datetime]](list)
    for row in counted:
        review, way = row["review"], ways[row["import_id"]]
        counts[review][way] += row["seq_count"]
        times[review, way] += map(from_micros, row["ingested_at_min_max"].values())
    commonest = {review: max(sorted(its), key=its.__getitem__) for review, its in counts.items()}
    return {
        review: _Cause(way, (min(times[review, way]), max(times[review, way])))
        for review, way in commonest.items()
    }


def _by_import(view: View, late: Mapping[int | None, ClosedPeriod]) -> Iterator[dict[str, Any]]:
    wanted: list[dict[str, Any]] = [
        {
            "review": review,
            "customer": name,
            "start": to_micros(period.terms.period.start),
            "end": to_micros(period.terms.period.end),
            "posted_cut": period.posted_cut,
        }
        for review, period in late.items()
        for name in period.terms.customers
    ]
    types = {meter.event for period in late.values() for meter in period.terms.meters.values()}
    scope = Scope.covering(map(itemgetter("customer", "start", "end"), wanted), types)
    since = View(view.database, view.cut, after=min(its.posted_cut for its in late.values()))
    at, periods = pc.field("occurred_at"), pa.Table.from_pylist(wanted)
    is_late = (pc.field("start") <= at) & (at < pc.field("end"))
    is_late &= pc.field("seq") > pc.field("posted_cut")
    for events in since.standing(scope, ["ingested_at"]):
        theirs = events.join(periods, "customer", join_type="inner").filter(is_late)
        figures = [("seq", "count"), ("ingested_at", "min_max")]
        yield from theirs.group_by(["review", "import_id"]).aggregate(figures).to_pylist()


def _ways(tx: Connection, ids: set[int]) -> dict[int, str]:
    """How the events of each import came."""
    return {
        row.id: f"the backfill {row.backfill}"
        if row.backfill
        else f"the corrections in {row.file}"
        if row.correction
        else f"late events from {row.source}"
        if row.source
        else f"late events in {row.file}"
        for row in rows.among(tx, select(schema.imports), schema.imports.c.id, ids)
    }
