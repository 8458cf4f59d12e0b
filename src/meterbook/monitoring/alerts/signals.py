"""The conditions that raise alerts. Each is about a shift, never about one event."""

from collections.abc import Collection, Iterator, Mapping
from datetime import datetime, timedelta
from itertools import starmap
from statistics import median_low
from typing import Literal

from meterbook.core.instants import DAY, HOUR, MINUTE, to_micros
from meterbook.core.runtime.duckdb_sessions import DuckDBSession
from meterbook.monitoring.lateness.spread import in_words, seconds

Kind = Literal[
    "source_shift",
    "customer_shift",
    "always_late",
    "stalled",
    "volume_drop",
    "task_failing",
    "webhook_failing",
    "events_missing",
    "differences",
    "offsets_lost",
    "messages_rejected",
    "restored",
    "damaged",
    "prepaid_low",
    "sync_failing",
    "filtered",
    "not_in_plan",
]
# An alert's kind, and the source or customer that it is about.
Subject = tuple[Kind, str]
# The figures that a subject must come back to.
Normal = dict[str, int]
Signal = tuple[Subject, tuple[str, Normal]]

WINDOW = timedelta(days=10)  # the last day, and enough to see a whole week before it
FEWEST_EVENTS = 20
_FEWEST_LATE = 5
_STANDARD_ERRORS = 4
_PERCENTILES = {"p95": 0.95, "p99": 0.99}


def shifts(
    session: DuckDBSession, now: datetime, firing: Mapping[Subject, Normal]
) -> Iterator[Signal]:
    """Sources and customers whose p95 or p99 has doubled against their own past."""
    kinds: dict[str, Kind] = {"source": "source_shift", "customer": "customer_shift"}
    for column, kind in kinds.items():
        for name, recent, past, *found in session.execute(_shift_query(column, now)).fetchall():
            normal = firing.get((kind, name), {})
            for label, (was, is_now, limit, over, were_over) in zip(
                _PERCENTILES, found, strict=True
            ):
                goes_on = label in normal and is_now > normal[label]
                if goes_on or (is_now > limit and has_grown(over, recent, were_over, past)):
                    change = f"from {in_words(seconds(was))} to {in_words(seconds(is_now))}"
                    words = f"the {label} lateness of the {column} {name} has gone {change}"
                    yield (kind, name), (words, {label: limit})
                    break


def _shift_query(column: str, now: datetime) -> str:
    def figures(n: int, percentile: float) -> str:
        limit = f"greatest(2 * was[{n}], was[{n}] + {MINUTE})"
        return f"""(
            any_value(was[{n}]), quantile_disc(late, {percentile}) FILTER (recent),
            any_value({limit}), count(*) FILTER (recent AND late > {limit}),
            count(*) FILTER (NOT recent AND late > {limit}))"""

    # Recent is the last day, or the last few events of a quiet one. It is never more than half, so
    # that a young source has a past too.
    return f"""
        WITH marks AS (
            SELECT {column} AS name, quantile_disc(seq, 0.5) AS middle,
                max(seq, {FEWEST_EVENTS})[-1] AS last_few
            FROM watched GROUP BY 1
        ), sided AS (
            SELECT name, late,
                seq > middle AND (ingested_at > {to_micros(now) - DAY} OR seq >= last_few)
                    AS recent
            FROM watched JOIN marks ON {column} = name
        ), past AS (
            SELECT name, quantile_disc(late, {list(_PERCENTILES.values())}) AS was
            FROM sided WHERE NOT recent GROUP BY name
        )
        SELECT name, count(*) FILTER (recent) AS n, count(*) - n,
            {", ".join(starmap(figures, enumerate(_PERCENTILES.values(), 1)))}
        FROM sided JOIN past USING (name)
        GROUP BY name HAVING n >= {FEWEST_EVENTS} ORDER BY name"""


def has_grown(over: int, recent: int, were_over: int, past: int) -> bool:
    """A test of two proportions: in a few hundred events, a percentile can double by chance."""
    pooled = (over + were_over) / (recent + past)
    error = (pooled * (1 - pooled) * (1 / recent + 1 / past)) ** 0.5
    return over >= _FEWEST_LATE and bool(
        over / recent - were_over / past > _STANDARD_ERRORS * error
    )


def always_late(session: DuckDBSession) -> Iterator[Signal]:
    """Customers with nine events in ten over an hour late, unless all customers are like that."""
    query = "SELECT customer, count(*), quantile_disc(late, [0.1, 0.5]) FROM watched GROUP BY 1"
    found = sorted(session.execute(query).fetchall())
    usual = median_low(median for _, _, (_, median) in found) if len(found) > 1 else 0
    for name, events, (least, median) in found:
        if events >= FEWEST_EVENTS and least > HOUR and median > 2 * usual:
            typical = in_words(seconds(median))
            yield (
                ("always_late", name),
                (f"the customer {name} is always late, by about {typical}", {}),
            )


def volume_drops(
    session: DuckDBSession, now: datetime, active: Collection[str], firing: Mapping[Subject, Normal]
) -> Iterator[Signal]:
    """Sources whose last day has under a quarter of the events that it should have."""
    age = f"({to_micros(now)} - ingested_at) // {DAY}"
    query = f"SELECT source, {age}, sum(events) FROM volumes GROUP BY ALL"
    days: dict[str, dict[int, int]] = {name: {} for name in active}
    for name, days_ago, events in session.execute(query).fetchall():
        days.get(name, {})[days_ago] = events
    for name, counts in sorted(days.items()):
        usual = firing.get(("volume_drop", name), {}).get("events") or _usual_volume(counts)
        if usual >= FEWEST_EVENTS and 4 * (today := counts.get(0, 0)) < usual:
            words = (
                f"the source {name} delivered {today:,} events in a day, against {usual:,} before"
            )
            yield ("volume_drop", name), (words, {"events": usual})


def _usual_volume(counts: Mapping[int, int]) -> int:
    """From the events of each day ago. It errs low, so that a weekend is no drop."""
    first = max(counts, default=0)  # that day may be partial
    # Days of silence since it last spoke belong to the drop.
    earlier = [counts.get(day, 0) for day in range(max(min(counts, default=0), 1), first)]
    if len(earlier) < 3:
        return 0
    return max(min(earlier), min(counts.get(7, 0), median_low(earlier)))
