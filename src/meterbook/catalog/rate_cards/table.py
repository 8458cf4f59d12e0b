"""A rate card's rows, and which of them prices some usage at some time."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime, tzinfo
from decimal import Decimal
from functools import cached_property
from itertools import combinations, pairwise

from msgspec import Struct

from meterbook.core import codec
from meterbook.core.instants import EPOCH, FOREVER, in_zone
from meterbook.core.periods import Span

# For each of the card's dimensions: a value, a prefix with a star, or "" for any value.
Pattern = tuple[str, ...]
# For each dimension, how much of a value a pattern fixes: 0, the length of a prefix, or all.
_Shape = tuple[int, ...]
_ALL = 1 << 20


class Row(Struct, frozen=True, array_like=True, gc=False):
    pattern: Pattern
    start: datetime | None  # with no offset, it is on each customer's own clock
    prices: dict[str, Decimal | None]  # by meter; None says that the usage has no price
    description: str | None = None


class Rate(Struct, frozen=True, gc=False):
    """One meter's price for one pattern, until its next."""

    pattern: Pattern
    start: datetime | None
    end: datetime | None
    price: Decimal | None
    description: str | None

    def span(self, zone: tzinfo) -> Span:
        start, end = self.start and in_zone(self.start, zone), self.end and in_zone(self.end, zone)
        return Span(start or EPOCH, end or FOREVER)


_Index = dict[_Shape, dict[Pattern, list[Rate]]]


class RateTable:
    """Many processes only pass a catalog along, so the rows are read when they are first needed."""

    def __init__(self, body: str) -> None:
        self.body = body
        self._indexes: dict[str, _Index] = {}
        self._changes: dict[tuple[str, tzinfo], list[datetime]] = {}

    @cached_property
    def rows(self) -> list[Row]:
        return codec.decode(self.body, list[Row])

    def rate(self, meter: str, values: Sequence[str], at: datetime, zone: tzinfo) -> Rate | None:
        """Of the most specific pattern that matches the values, and that has begun."""
        for rates in self.matching(meter, values):
            for rate in reversed(rates):
                if rate.start is None or in_zone(rate.start, zone) <= at:
                    return rate
        return None

    def matching(self, meter: str, values: Sequence[str]) -> Iterator[list[Rate]]:
        for shape, patterns in self._index(meter).items():
            if rates := patterns.get(_cut(values, shape)):
                yield rates

    def changes(self, meter: str, within: Span, zone: tzinfo) -> list[datetime]:
        """When any of the meter's prices changes, after the span has begun."""
        if (known := self._changes.get((meter, zone))) is None:
            every = (rates for shape in self._index(meter).values() for rates in shape.values())
            starts = {rate.start for rates in every for rate in rates if rate.start}
            known = self._changes[meter, zone] = sorted({in_zone(at, zone) for at in starts})
        return known[bisect_right(known, within.start) : bisect_left(known, within.end)]

    @cached_property
    def values(self) -> list[set[str]]:
        """Those that its rows name, for each dimension."""
        return [set(column) for column in zip(*(row.pattern for row in self.rows), strict=True)]

    def ties(self, meter: str) -> Iterator[tuple[Rate, Rate, Pattern]]:
        """Two rates that would both take some usage, and the pattern that would settle it."""
        index = self._index(meter)
        for first, second in combinations(index, 2):
            shared, both = tuple(map(min, first, second)), tuple(map(max, first, second))
            if both in (first, second):
                continue
            alike = defaultdict(list)
            for pattern, rates in index[second].items():
                alike[_cut(pattern, shared)].append(rates[0])
            for pattern, (rate, *_) in index[first].items():
                for other in alike.get(_cut(pattern, shared), ()):
                    sides = zip(first, second, pattern, other.pattern, strict=True)
                    settling = tuple(mine if a >= b else theirs for a, b, mine, theirs in sides)
                    settled = index.get(both, {}).get(settling)
                    if not settled or _begins(settled[0]) > max(_begins(rate), _begins(other)):
                        yield rate, other, settling

    def _index(self, meter: str) -> _Index:
        """The most specific shapes come first."""
        if (known := self._indexes.get(meter)) is None:
            by_pattern, index = (
                defaultdict(list),
                defaultdict[_Shape, dict[Pattern, list[Rate]]](dict),
            )
            for row in self.rows:
                if meter in row.prices:
                    by_pattern[row.pattern].append(row)
            for pattern, rows in by_pattern.items():
                index[tuple(map(_fixed, pattern))][pattern] = _rates(meter, rows)
            shapes = sorted(index, key=lambda shape: (sum(shape), shape), reverse=True)
            known = self._indexes[meter] = {shape: index[shape] for shape in shapes}
        return known


def in_order(rows: Sequence[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (row.pattern, _begins(row), sorted(row.prices)))


def _begins(row: Row | Rate) -> datetime:
    return in_zone(row.start) if row.start else EPOCH


def _rates(meter: str, rows: Sequence[Row]) -> list[Rate]:
    """`rows` are in order. One that repeats a price changes nothing, so it makes no new line."""
    changed = [rows[0]]
    changed += (new for old, new in pairwise(rows) if new.prices[meter] != old.prices[meter])
    ends = [*(row.start for row in changed[1:]), None]
    described = next((row.description for row in rows if row.description), None)
    return [
        Rate(row.pattern, row.start, end, row.prices[meter], row.description or described)
        for row, end in zip(changed, ends, strict=True)
    ]


def _fixed(pattern: str) -> int:
    return len(pattern) - 1 if pattern.endswith("*") else _ALL * bool(pattern)


def _cut(values: Sequence[str], shape: _Shape) -> Pattern:
    """The pattern of that shape which would match the values."""
    return tuple(
        value if fixed == _ALL else f"{value[:fixed]}*" if fixed else ""
        for value, fixed in zip(values, shape, strict=True)
    )
