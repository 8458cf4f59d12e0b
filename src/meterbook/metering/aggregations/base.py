"""What an aggregation must say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, ClassVar

from msgspec import Struct

from meterbook.catalog.section import Section
from meterbook.core.decimals import EXACT, ZERO

# What an aggregation keeps of some events, so that it need not read them again.
Partial = tuple[Decimal, ...]
# A partial result as a rollup stores it: its number or numbers, and a time in microseconds.
StoredPartial = tuple[Decimal | Partial, int]


class Tally(Struct, gc=False):
    """Some readable events: how many there are, and their partial result."""

    events: int = 0
    partial: Partial = ()


class Aggregation(ABC):
    """How a meter's events become one quantity. Its file's name is its name in the catalog.

    Events are never read all at once. They come in groups: a part of the log, a slice of a
    period, a combination of dimensions, a day of the rollups. So there are three steps:

    1. `partial_sql` reduces one group to a partial result.
    2. `merge` makes one partial result of two.
    3. `finish` makes the quantity from the partial result of all the groups.

    The quantity must be the same however the events are grouped, and in whatever order the groups
    are merged. A subclass defines these three, `description` and `is_level`, or Meterbook refuses
    to start. The other members have defaults that suit an aggregation of numbers.
    """

    # Whether the meter needs a `value` or a `formula`. If not, it may have neither.
    takes_value: ClassVar[bool] = True
    # Whether a value is a label, such as a user's id, and not an amount.
    reads_text: ClassVar[bool] = False
    # If set, metering keeps the distinct values, and the partial result that `finish` gets is
    # their number.
    counts_distinct_values: ClassVar[bool] = False
    # Whether a value may always be negative. `allow_negative` is then about the level they make.
    takes_negatives: ClassVar[bool] = False
    # Whether the quantity of two groups together is the sum of their quantities.
    is_additive: ClassVar[bool] = False
    # Whether `merge` adds partial results number by number. SQL then merges them, which is quicker.
    merges_by_sum: ClassVar[bool] = False
    # Whether part of a period brings only part of an allowance. A level's is always whole.
    prorates_allowance: ClassVar[bool] = True
    # Those of the keys of `read_options` that the meter's table must have.
    required_keys: ClassVar[tuple[str, ...]] = ()

    def __init__(self, options: Mapping[str, Decimal], divisor: int = 1) -> None:
        self.options = options
        self.divisor = divisor  # what a sum is still to be divided by, of its meter's formula

    @property
    @abstractmethod
    def description(self) -> str:
        """What the quantity is, for the reference of catalog keys."""

    @property
    @abstractmethod
    def is_level(self) -> bool:
        """How a period is billed when a change of plan cuts it into slices.

        True, as for a maximum: each slice prices the whole period's quantity, for its part of the
        time. False, as for a sum: each slice prices what its own events added to the quantity.
        """

    @property
    @abstractmethod
    def partial_sql(self) -> Sequence[str]:
        """DuckDB aggregates over a group, one for each number of the partial result.

        They can use `value`, a DECIMAL that is null where an event is unreadable, and
        `occurred_at`, in microseconds. The result for a group with no readable event is dropped.
        """

    @abstractmethod
    def merge(self, first: Partial, second: Partial) -> Partial:
        """The partial result of two groups together. Use `core.decimals`, since `+` rounds."""

    @property
    def merge_sql(self) -> Sequence[str] | None:
        """`merge` as DuckDB aggregates over `partial0`, `partial1`, ..., which may be null.

        With it, the summaries of a stream shrink as they are merged.
        """
        numbers = range(len(self.partial_sql))
        return [f"sum(partial{n})" for n in numbers] if self.merges_by_sum or not numbers else None

    @abstractmethod
    def finish(self, tally: Tally, period_micros: int) -> Decimal | Fraction:
        """The exact quantity, given the whole period's length. The caller rounds it to 12 places.

        It is not called where there is no usage: the quantity is then 0.
        """

    @classmethod
    def read_options(cls, section: Section) -> dict[str, Decimal]:
        """Reads any keys of its own from the meter's table. They become `self.options`."""
        return {}

    def partial_of(self, row: Sequence[Any]) -> Partial:
        """The partial result, from what DuckDB gave for `partial_sql`."""
        if float in map(type, row):
            raise TypeError(f"the SQL of {type(self).__name__} gives a float; divide in `finish`")
        return tuple(map(Decimal, row))

    def to_rollup(self, partial: Partial) -> StoredPartial:
        """A rollup is stored, so what this gives must not change once it is released."""
        numbers = tuple(number.normalize(EXACT) for number in partial or [ZERO])
        return numbers if len(numbers) > 1 else numbers[0], 0

    def from_rollup(self, value: Decimal | Partial, at: int) -> Partial:
        return value if isinstance(value, tuple) else (value,)


class CarriedLevel(Aggregation):
    """The time-weighted average of a level that lasts between events, and from period to period.

    Such a quantity depends on the order of events, and on those before the period, so no group
    gives it alone. The partial result is the area under the level, in level times microseconds.
    It starts at 0, and `metering/levels.py` adds the area, with the help of the two members that
    a subclass defines here.
    """

    is_level = False  # the area grows with time, so a slice prices its own part
    is_additive = True
    partial_sql = ("0",)

    @property
    @abstractmethod
    def event_replaces_level(self) -> bool:
        """Whether an event states the whole level. If not, it adds to the level before it."""

    @abstractmethod
    def level_sql(self, value: str, so_far: str) -> str:
        """The level after an instant, as an aggregate over the column `value` of its events.

        `so_far` is a window, for use after OVER, of the series' instants up to this one.
        """

    def merge(self, first: Partial, second: Partial) -> Partial:
        return (EXACT.add(first[0], second[0]),)

    def finish(self, tally: Tally, period_micros: int) -> Fraction:
        return Fraction(tally.partial[0]) / period_micros

    def from_rollup(self, value: Decimal | Partial, at: int) -> Partial:
        return (ZERO,)  # the stored value is the last level, and the area is added apart
