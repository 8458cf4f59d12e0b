from decimal import Decimal

from meterbook.core.decimals import EXACT
from meterbook.metering.aggregations.base import Aggregation, Partial, StoredPartial, Tally


class Latest(Aggregation):
    """The partial result is a time and then a value, so the greater of two is the later."""

    description = "the value of the last event, or the greatest of several at that instant"
    is_level = True
    partial_sql = (
        "max(occurred_at) FILTER (value IS NOT NULL)",
        "(max((occurred_at, value)) FILTER (value IS NOT NULL))[2]",
    )
    merge_sql = ("max(partial0)", "(max((partial0, partial1)) FILTER (partial0 IS NOT NULL))[2]")

    def merge(self, first: Partial, second: Partial) -> Partial:
        return max(first, second)

    def finish(self, tally: Tally, period_micros: int) -> Decimal:
        _, value = tally.partial
        return value

    def to_rollup(self, partial: Partial) -> StoredPartial:
        at, value = partial
        return value.normalize(EXACT), int(at)

    def from_rollup(self, value: Decimal | Partial, at: int) -> Partial:
        return Decimal(at), *super().from_rollup(value, at)
