from decimal import Decimal

from meterbook.metering.aggregations.base import Aggregation, Partial, Tally


class UniqueCount(Aggregation):
    """Two groups may share values, so counts cannot be merged. Metering keeps the values."""

    description = "the exact number of distinct values"
    is_level = False
    reads_text = True
    counts_distinct_values = True
    prorates_allowance = False  # the count does not grow in step with time
    partial_sql = ()

    def merge(self, first: Partial, second: Partial) -> Partial:
        return ()

    def finish(self, tally: Tally, period_micros: int) -> Decimal:
        return tally.partial[0]
