"""How late events are: percentiles and a histogram."""

from collections.abc import Sequence
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction

from msgspec import Struct

from meterbook.core.decimals import round_half_up, trimmed
from meterbook.core.instants import MICROSECOND, format_duration, parse_duration
from meterbook.core.runtime.duckdb_sessions import DuckDBSession

BINS = {"100ms": timedelta(milliseconds=100)} | {
    text: parse_duration(text)
    for text in ("1s", "10s", "1m", "10m", "1h", "6h", "1d", "3d", "7d", "30d")
}


class Spread(Struct, frozen=True, kw_only=True):
    """A percentile is the least lateness that so many of the events do not exceed."""

    name: str
    events: int = 0
    p50_seconds: Decimal | None = None
    p95_seconds: Decimal | None = None
    p99_seconds: Decimal | None = None
    max_seconds: Decimal | None = None


class Bin(Struct, frozen=True):
    label: str
    up_to_seconds: Decimal | None
    events: int


def seconds(micros: int) -> Decimal:
    return trimmed(Fraction(micros, 10**6))


def in_words(lateness: Decimal | None) -> str:
    if lateness is None:
        return "-"
    if lateness < 60:
        return f"{trimmed(round_half_up(lateness, 3)):f}s"
    return format_duration(
        timedelta(seconds=int(lateness) // 60 * 60 if lateness >= 3_600 else int(lateness))
    )


def spreads(session: DuckDBSession, name: str, where: str) -> list[Spread]:
    """A spread for each value of the SQL expression `name`."""
    query = f"""
        SELECT {name}, count(*), quantile_disc(late, [0.5, 0.95, 0.99]), max(late)
        FROM arrivals WHERE {where} GROUP BY 1 ORDER BY 1"""
    return [
        Spread(
            name=key,
            events=events,
            p50_seconds=seconds(p50),
            p95_seconds=seconds(p95),
            p99_seconds=seconds(p99),
            max_seconds=seconds(most),
        )
        for key, events, (p50, p95, p99), most in session.execute(query).fetchall()
    ]


def histogram(session: DuckDBSession, where: str) -> Sequence[Bin]:
    limits = [duration // MICROSECOND for duration in BINS.values()]
    place = " + ".join(f"CAST(late > {limit} AS INTEGER)" for limit in limits)
    counts = dict(
        session.execute(
            f"SELECT {place}, count(*) FROM arrivals WHERE {where} GROUP BY 1"
        ).fetchall()
    )
    bins = [(f"up to {label}", seconds(limit)) for label, limit in zip(BINS, limits, strict=True)]
    every: list[tuple[str, Decimal | None]] = [*bins, ("later", None)]
    return [
        Bin(*edges, counts.get(n, 0))
        for n, edges in enumerate(every)
        if counts and min(counts) <= n <= max(counts)
    ]
