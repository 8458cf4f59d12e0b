"""The rate card's rows: list prices from a cutoff on, and before it whatever the card had."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from itertools import product
from typing import Protocol

from meterbook.catalog.rate_cards.rows import FROM, UNPRICED
from meterbook.catalog.rate_cards.table import Pattern, RateTable, Row, in_order
from meterbook.core import codec, decimals
from meterbook.core.instants import rfc3339

DIMENSIONS = ("provider", "model", "context", "hours")
METERS = ("input", "cache_read", "cache_write", "output")
PER = 1_000_000
# A day early, because 2026 begins before midnight UTC for customers to the east.
START = datetime(2025, 12, 31, tzinfo=UTC)

Name = tuple[str, str]  # a provider, and a model's name or a prefix with a star
Band = tuple[str, str]  # the labels of a context and of hours; either may be blank
Prices = tuple[Decimal, ...] | None  # for each of METERS; None is unpriced
Schedule = dict[datetime, Prices]  # by the time from which they hold


class Source(Protocol):
    def bands(self) -> set[Band]: ...

    def schedule(self, band: Band) -> Schedule: ...


def rows_for(
    sources: Mapping[Name, Source | None], old_rows: Sequence[Row] = (), cutoff: datetime = START
) -> list[Row]:
    """`sources` has every name of the old rows too, with None if the package no longer knows it."""
    old = RateTable(codec.encode(in_order(old_rows)))
    old_starts = {row.pattern: row.start or START for row in reversed(old.rows)}
    schedules, with_gaps = dict[Pattern, Schedule](), set[Name]()
    for name, band in _patterns(sources, old_rows):
        source, pattern = sources[name], Pattern((*name, *band))
        listed: Schedule = source.schedule(band) if source else {START: None}
        had = _schedule_in(old, pattern)
        schedules[pattern] = schedule = {}
        for at in sorted({cutoff, *listed, *had}):
            kept = _at(had, at) if at < cutoff else None
            schedule[at] = kept or _at(listed, at)
            if at < cutoff and not kept and schedule[at]:
                with_gaps.add(name)

    rows = list[Row]()
    for pattern, schedule in schedules.items():
        # A new row that reached back would split a line of past usage, and change its rounding.
        fills_a_gap = any((pattern[0], wider) in with_gaps for wider in covering(pattern[1]))
        start = START if fills_a_gap else min(old_starts.get(pattern, cutoff), cutoff)
        for at in sorted({start, *(at for at in schedule if at > start)}):
            prices = dict(zip(METERS, _at(schedule, at) or [None] * len(METERS), strict=True))
            if at == start or prices != rows[-1].prices:
                rows.append(Row(pattern, at, prices))
    return in_order(rows)


def _patterns(
    sources: Mapping[Name, Source | None], old_rows: Sequence[Row]
) -> Iterator[tuple[Name, Band]]:
    """A name also has the bands of any prefix that it is under, since the card refuses ties."""
    bands = defaultdict[Name, set[Band]](set)
    for name, source in sources.items():
        bands[name] |= source.bands() if source else {("", "")}
    for provider, model, context, hours in (row.pattern for row in old_rows):
        bands[provider, model].add((context, hours))
    for name in sources:
        needed = [band for wider in covering(name[1]) for band in bands.get((name[0], wider), ())]
        for band in product({band[0] for band in needed}, {band[1] for band in needed}):
            yield name, band


def covering(model: str) -> list[str]:
    """The name, and then each prefix that would match it, from the longest."""
    stem = model.removesuffix("*")
    return [model, *(f"{stem[:length]}*" for length in range(len(stem), 0, -1))]


def _schedule_in(table: RateTable, pattern: Pattern) -> Schedule:
    def prices_at(at: datetime) -> Prices:
        rates = [table.rate(meter, pattern, at, UTC) for meter in METERS]
        prices = tuple(rate.price for rate in rates if rate and rate.price is not None)
        return prices if len(prices) == len(METERS) else None

    matching = (rates for meter in METERS for rates in table.matching(meter, pattern))
    starts = {START, *(rate.start or START for rates in matching for rate in rates)}
    return {start: prices_at(start) for start in starts}


def _at(schedule: Schedule, at: datetime) -> Prices:
    return schedule[max(start for start in schedule if start <= at)]


def as_csv(rows: Sequence[Row]) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow([*DIMENSIONS, FROM, *METERS])
    for row in rows:
        prices = (
            UNPRICED if price is None else decimals.plain(price.normalize(decimals.EXACT))
            for price in map(row.prices.get, METERS)
        )
        writer.writerow([*row.pattern, rfc3339(row.start or START), *prices])
    return text.getvalue()
