from decimal import Decimal
from fractions import Fraction

from meterbook.core.decimals import EXACT
from meterbook.metering.aggregations.base import Aggregation, Partial, Tally


class Sum(Aggregation):
    description = "the total of the values"
    is_level = False
    is_additive = True
    merges_by_sum = True
    partial_sql = ("sum(value)",)

    def merge(self, first: Partial, second: Partial) -> Partial:
        return (EXACT.add(first[0], second[0]),)

    def finish(self, tally: Tally, period_micros: int) -> Decimal | Fraction:
        total = tally.partial[0]
        return total if self.divisor == 1 else Fraction(total) / self.divisor
