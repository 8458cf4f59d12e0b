from decimal import Decimal

from meterbook.metering.aggregations.base import Aggregation, Partial, Tally


class Count(Aggregation):
    """Every tally counts its events, so this needs no partial result."""

    description = "the number of events"
    is_level = False
    is_additive = True
    merges_by_sum = True
    takes_value = False
    partial_sql = ()

    def merge(self, first: Partial, second: Partial) -> Partial:
        return ()

    def finish(self, tally: Tally, period_micros: int) -> Decimal:
        return Decimal(tally.events)
