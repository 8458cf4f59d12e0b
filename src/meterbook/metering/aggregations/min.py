from decimal import Decimal

from meterbook.metering.aggregations.base import Aggregation, Partial, Tally


class Minimum(Aggregation):
    description = "the least value"
    is_level = True
    partial_sql = ("min(value)",)
    merge_sql = ("min(partial0)",)

    def merge(self, first: Partial, second: Partial) -> Partial:
        return min(first, second)

    def finish(self, tally: Tally, period_micros: int) -> Decimal:
        return tally.partial[0]
