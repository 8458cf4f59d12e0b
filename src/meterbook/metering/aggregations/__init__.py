"""The aggregations, one in each file. README.md says how to add one.

The catalog and rating import this package, so it holds SQL only as text, and does no I/O.
"""

from typing import TYPE_CHECKING, Literal

from meterbook.catalog.discovery import classes_by_file
from meterbook.metering.aggregations.base import Aggregation

AGGREGATIONS: dict[str, type[Aggregation]] = classes_by_file(__name__, Aggregation)

# As a Literal, it makes decoding refuse stored terms whose aggregation has no file.
if TYPE_CHECKING:
    AggregationName = str
else:
    AggregationName = Literal[tuple(AGGREGATIONS)]
