"""The conditions that raise alerts. Each is about a shift, never about one event."""

from collections.abc import Collection, Iterator
from datetime import datetime, timedelta
from typing import Literal

from meterbook.instants import MICROSECOND, to_micros
from meterbook.monitor.spread import in_words, seconds
from meterbook.workbench import Workbench

Kind = Literal["source_shift", "customer_shift", "always_late", "stalled", "volume_drop"]
# An alert's kind, and the source or customer that it is about.
Subject = tuple[Kind, str]

_DAY, _HOUR, _MINUTE = (
    one // MICROSECOND for one in (timedelta(days=1), timedelta(hours=1), timedelta(minutes=1))
)
WINDOW = timedelta(days=8)  # the last day, and a week to compare it with
_FEWEST_EVENTS = 20
_FEWEST_LATE = 5
# Standard errors by which the share of late events must have grown, to fire and to stay open.
_FIRES, _STAYS = 4, 2


def shifts(
    bench: Workbench, now: datetime, firing: Collection[Subject]
) -> Iterator[tuple[Subject, str]]:
    """Sources and customers whose p95 or p99 has doubled against their own past."""
    kinds: dict[str, Kind] = {"source": "source_shift", "customer": "customer_shift"}
    for column, kind in kinds.items():
        for name, recent, past, *by_percentile in bench.execute(
            _shift_query(column, now)
        ).fetchall():
            margin = _STAYS if (kind, name) in firing else _FIRES
            for label, (was, is_now, limit, over, were_over) in zip(
                ("p95", "p99"), by_percentile, strict=True
            ):
                if is_now > limit and _has_grown(over, recent, were_over, past, margin):
                    change = f"from {in_words(seconds(was))} to {in_words(seconds(is_now))}"
                    yield (
                        (kind, name),
                        f"the {label} lateness of the {column} {name} has gone {change}",
                    )
                    break


def _shift_query(column: str, now: datetime) -> str:
    # The last day, but never more than half, so that a young source has a past too.
    def figures(n: int) -> str:
        limit = f"greatest(2 * was[{n}], was[{n}] + {_MINUTE})"
        return f"""(
            any_value(was[{n}]), quantile_disc(late, {(0.95, 0.99)[n - 1]}) FILTER (recent),
            any_value({limit}), count(*) FILTER (recent AND late > {limit}),
            count(*) FILTER (NOT recent AND late > {limit}))"""

    return f"""
        WITH middles AS (
            SELECT {column} AS name, quantile_disc(seq, 0.5) AS middle FROM watched GROUP BY 1
        ), sided AS (
            SELECT name, late, ingested_at > {to_micros(now) - _DAY} AND seq > middle AS recent
            FROM watched JOIN middles ON {column} = name
        ), past AS (
            SELECT name, quantile_disc(late, [0.95, 0.99]) AS was FROM sided WHERE NOT recent
            GROUP BY name
        )
        SELECT name, count(*) FILTER (recent) AS n, count(*) - n, {figures(1)}, {figures(2)}
        FROM sided JOIN past USING (name)
        GROUP BY name HAVING n >= {_FEWEST_EVENTS} ORDER BY name"""


def _has_grown(over: int, recent: int, were_over: int, past: int, margin: int) -> bool:
    """A test of two proportions: in a few hundred events, a percentile can double by chance."""
    pooled = (over + were_over) / (recent + past)
    error = (pooled * (1 - pooled) * (1 / recent + 1 / past)) ** 0.5
    return over >= _FEWEST_LATE and bool(over / recent - were_over / past > margin * error)


def always_late(bench: Workbench) -> Iterator[tuple[Subject, str]]:
    """Customers with nine events in ten over an hour late, unless all customers are like that."""
    query = "SELECT customer, count(*), quantile_disc(late, [0.1, 0.5]) FROM watched GROUP BY 1"
    found = sorted(bench.execute(query).fetchall())
    medians = sorted(median for _, _, (_, median) in found)
    usual = medians[(len(medians) - 1) // 2] if len(medians) > 1 else 0
    for name, events, (least, median) in found:
        if events >= _FEWEST_EVENTS and least > _HOUR and median > 2 * usual:
            yield (
                ("always_late", name),
                f"the customer {name} is nearly always late,"
                f" typically by {in_words(seconds(median))}",
            )


def volume_drops(
    bench: Workbench, now: datetime, active: Collection[str]
) -> Iterator[tuple[Subject, str]]:
    """Sources that delivered under a quarter of their quietest day, of at least three before."""
    days_ago = f"({to_micros(now)} - ingested_at) // {_DAY}"
    days: dict[str, dict[int, int]] = {}
    for name, day, events in bench.execute(
        f"SELECT source, {days_ago}, count(*) FROM watched GROUP BY ALL"
    ).fetchall():
        days.setdefault(name, {})[day] = events
    for name, counts in sorted(days.items()):
        # Its first day may be partial. Days of silence since it last spoke belong to the drop.
        latest = max(min(counts), 1) + (min(counts) > 0)
        earlier = [counts.get(day, 0) for day in range(latest, max(counts))]
        quietest, today = min(earlier, default=0), counts.get(0, 0)
        if (
            name in active
            and len(earlier) >= 3
            and quietest >= _FEWEST_EVENTS
            and 4 * today < quietest
        ):
            yield (
                ("volume_drop", name),
                f"the source {name} delivered {today:,} events in a day,"
                f" against at least {quietest:,} before",
            )
