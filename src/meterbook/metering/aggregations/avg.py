from fractions import Fraction

from meterbook.core.decimals import EXACT
from meterbook.metering.aggregations.base import Aggregation, Partial, Tally


class Average(Aggregation):
    description = "the mean of the values"
    is_level = True
    merges_by_sum = True
    partial_sql = ("sum(value)",)  # averages cannot be merged, and totals can

    def merge(self, first: Partial, second: Partial) -> Partial:
        return (EXACT.add(first[0], second[0]),)

    def finish(self, tally: Tally, period_micros: int) -> Fraction:
        return Fraction(tally.partial[0]) / tally.events
