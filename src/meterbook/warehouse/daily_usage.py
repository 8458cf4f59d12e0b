"""The table of daily usage. A day is metered from its exported events, so the two always agree.

That also holds once the books have deleted those events. A level that carries over is taken from
the file of the day before.
"""

from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, cast

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from meterbook.catalog.model import Meter
from meterbook.core import codec
from meterbook.core.decimals import EXACT, ZERO, trimmed
from meterbook.core.instants import DAY
from meterbook.events.event import STORED
from meterbook.events.store.scope import Scope
from meterbook.metering.aggregations.base import CarriedLevel, Tally
from meterbook.metering.queries import key_of
from meterbook.metering.rollups import whole_day
from meterbook.metering.summaries import SeriesSummary, summarize
from meterbook.warehouse.destination import Destination
from meterbook.warehouse.tables import DAILY_USAGE, EVENTS, date_of

_CUSTOMERS_AT_ONCE, _ROWS_AT_ONCE = 2_000, 10_000

# A customer, a meter, and its dimensions as JSON.
Series = tuple[str, str, str]
Levels = dict[Series, Decimal]


class DailyUsage:
    """Give it every day in order."""

    def __init__(self, destination: Destination, meters: Mapping[str, Meter]) -> None:
        self._destination, self._meters = destination, meters
        self._definitions = {name: (key_of(its), its.dimensions) for name, its in meters.items()}
        self.carries_over = any(meter.carries_over for meter in meters.values())

    def write(self, day: int) -> None:
        destination, name = self._destination, DAILY_USAGE.file_of_day(day)
        events = destination.manifest.files.get(EVENTS.file_of_day(day))
        before = destination.manifest.files.get(DAILY_USAGE.file_of_day(day - 1))
        carried = before.levels if before else ""
        inputs = codec.checksum(events and events.sha256, self._definitions, carried)[:32]
        is_wanted = events or carried or name in destination.sizes
        if not is_wanted or destination.is_current(name, inputs):
            return
        levels = self._levels_after(day - 1) if carried else {}
        destination.put(
            DAILY_USAGE,
            name,
            DAILY_USAGE.in_parts(self._rows(day, bool(events), levels)),
            inputs,
            lambda: codec.checksum(sorted(levels.items()))[:32] if levels else "",
        )

    def _levels_after(self, day: int) -> Levels:
        columns = ["customer", "meter", "dimensions", "closing_level"]
        with self._destination.opened(DAILY_USAGE, DAILY_USAGE.file_of_day(day)) as file:
            return {
                (customer, meter, dimensions): trimmed(level)
                for batch in file.iter_batches(columns=columns)
                for customer, meter, dimensions, level in zip(
                    *batch.to_pydict().values(), strict=True
                )
                if level
            }

    def _rows(self, day: int, has_events: bool, levels: Levels) -> Iterator[dict[str, Any]]:
        """It moves `levels` on to the day's end."""
        unreported = set(levels)
        for series, summary in self._summaries(day) if has_events else ():
            unreported.discard(series)
            aggregator = self._meters[series[1]].aggregator
            if isinstance(aggregator, CarriedLevel):
                area, level = _carried(aggregator, levels.pop(series, ZERO), summary, day)
                levels.update({series: level} if level else {})
                value = aggregator.finish(Tally(summary.events, (area,)), DAY)
                numbers = {"day_value": trimmed(value), "closing_level": level}
            else:
                partial = aggregator.from_rollup(summary.value, summary.at)
                if aggregator.counts_distinct_values:
                    partial = (Decimal(len(summary.distinct)),)
                whole = trimmed(aggregator.finish(Tally(summary.events, partial), DAY))
                numbers = {"day_value": whole} | (
                    {"quantity": whole} if aggregator.is_additive else {}
                )
            yield self._row(day, series, summary.events) | numbers
        for series in sorted(unreported):
            steady = dict.fromkeys(["day_value", "closing_level"], levels[series])
            yield self._row(day, series, 0) | steady

    def _row(self, day: int, series: Series, events: int) -> dict[str, Any]:
        customer, meter, dimensions = series
        return {
            "day": date_of(day),
            "customer": customer,
            "meter": meter,
            "aggregation": self._meters[meter].aggregation,
            "dimensions": dimensions,
            "events": events,
        }

    def _summaries(self, day: int) -> Iterator[tuple[Series, SeriesSummary]]:
        with self._destination.opened(EVENTS, EVENTS.file_of_day(day)) as file:
            events = _ExportedEvents(file)
            for first in range(0, len(events.customers), _CUSTOMERS_AT_ONCE):
                some = events.customers[first : first + _CUSTOMERS_AT_ONCE]
                found = summarize(events, self._meters, [whole_day(name, day) for name in some])
                for meter, piece in sorted(found, key=lambda key: key[::-1]):
                    fields = self._meters[meter].dimensions
                    for summary in found[meter, piece].series:
                        dimensions = dict(zip(fields, summary.dimensions, strict=True))
                        yield (piece[0], meter, codec.encode(dimensions)), summary


def _carried(
    aggregator: CarriedLevel, opening: Decimal, summary: SeriesSummary, day: int
) -> tuple[Decimal, Decimal]:
    """The area under a day's level, and the level at its end."""
    last = cast(Decimal, summary.value)
    if aggregator.event_replaces_level:
        return EXACT.fma(opening, summary.at - day * DAY, summary.area), trimmed(last)
    # A summary counts from 0, so the opening level lies under all of it.
    return EXACT.fma(opening, DAY, summary.area), trimmed(EXACT.add(opening, last))


class _ExportedEvents:
    """A day's file, as metering reads it. It is in the order of customers."""

    def __init__(self, file: pq.ParquetFile) -> None:
        self._file = file
        self._groups: list[set[str]] = [
            {*pc.unique(file.read_row_group(number, ["customer"])["customer"]).to_pylist()}
            for number in range(file.num_row_groups)
        ]
        self.customers = sorted(set[str]().union(*self._groups))

    def standing(self, scope: Scope, columns: Sequence[str]) -> Iterator[pa.Table]:
        wanted = scope.times or self.customers
        groups = [number for number, its in enumerate(self._groups) if not its.isdisjoint(wanted)]
        stored = pa.schema(map(STORED.field, columns))
        for batch in self._file.iter_batches(_ROWS_AT_ONCE, groups, [*columns]):
            yield pa.table(batch).cast(stored)
