from collections import Counter
from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from itertools import accumulate
from math import ceil
from typing import Any

from meterbook.catalog import values
from meterbook.catalog.section import Section
from meterbook.metering.aggregations.base import Aggregation, Partial, StoredPartial, Tally


class Percentile(Aggregation):
    """No summary of a group gives an exact rank, so the partial result has all its values.

    Each distinct value is followed by the number of events that have it.
    """

    description = "the least value that `percentile` of the values do not exceed"
    is_level = True
    required_keys = ("percentile",)
    partial_sql = ("histogram(value)",)

    @classmethod
    def read_options(cls, section: Section) -> dict[str, Decimal]:
        return section.given(percentile=_percentile)

    def partial_of(self, row: Sequence[Any]) -> Partial:
        return _flat(row[0])

    def merge(self, first: Partial, second: Partial) -> Partial:
        return first + second

    def finish(self, tally: Tally, period_micros: int) -> Decimal:
        counts = _counted(tally.partial)
        rank, ordered = (
            ceil(Fraction(self.options["percentile"]) * tally.events / 100),
            sorted(counts),
        )
        so_far = accumulate(counts[value] for value in ordered)
        return next(value for value, seen in zip(ordered, so_far, strict=True) if seen >= rank)

    def to_rollup(self, partial: Partial) -> StoredPartial:
        return super().to_rollup(_flat(_counted(partial)))


def _counted(partial: Partial) -> Counter[Decimal]:
    counts = Counter[Decimal]()
    for value, count in zip(partial[::2], partial[1::2], strict=True):
        counts[value] += int(count)
    return counts


def _flat(counts: Mapping[Decimal, int]) -> Partial:
    return tuple(part for value in sorted(counts) for part in (value, Decimal(counts[value])))


def _percentile(value: object) -> Decimal:
    number = values.amount(str(value).strip().removesuffix("%"))
    if not 1 <= number <= 100:  # 0.99 is far more likely a slip for 99
        raise ValueError("must be from 1 to 100, as in 99 or 99.9")
    return number
