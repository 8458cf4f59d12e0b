from decimal import Decimal

from meterbook.metering.aggregations.base import Aggregation, Partial, Tally


class Maximum(Aggregation):
    description = "the greatest value"
    is_level = True
    partial_sql = ("max(value)",)
    merge_sql = ("max(partial0)",)

    def merge(self, first: Partial, second: Partial) -> Partial:
        return max(first, second)

    def finish(self, tally: Tally, period_micros: int) -> Decimal:
        return tally.partial[0]
