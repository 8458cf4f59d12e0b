"""Finds the lines of a file that share an id, and says how they differ."""

import pickle
import sqlite3
from collections.abc import Collection, Iterable
from contextlib import closing
from datetime import timedelta
from decimal import Decimal
from itertools import groupby, islice, pairwise
from operator import itemgetter

from msgspec import Struct

from meterbook.core import decimals
from meterbook.core.names import NO_ID
from meterbook.drafting import words
from meterbook.drafting.times import instant_in, time_column
from meterbook.ingest.options import FileOptions
from meterbook.ingest.shapes import Record

_MOST_GROUPS = 10_000
_LONGEST_REQUEST = timedelta(hours=1)
_is_input = words.has("input prompt context in")
_REPEATED = """
    SELECT id, line FROM lines WHERE id IN (SELECT id FROM lines GROUP BY id HAVING count(*) > 1)
    ORDER BY id, rowid
"""


class Repeats(Struct, frozen=True):
    column: str
    groups: list[list[Record]]  # the lines of each id that has several, in the file's order
    blanks: int  # lines with no id

    @property
    def differing(self) -> list[str]:
        """The columns in which the lines of some id differ."""
        names = (
            name
            for lines in self.groups
            for name in dict.fromkeys(name for line in lines for name in line)
            if any(line.get(name) != lines[0].get(name) for line in lines)
        )
        return list(dict.fromkeys(names))

    def are_told_apart_by(self, column: str) -> bool:
        """Whether the lines of an id that agree in this column agree in all."""
        return all(
            len({str(line.get(column)) for line in lines}) == len(set(map(str, lines)))
            for lines in self.groups
        )

    def restate_usage(self, quantities: Collection[str], options: FileOptions) -> bool:
        """Whether each line gives its request's usage so far, as a stream's lines do."""
        return all(
            _are_close(lines, options) and _restate(lines, quantities) for lines in self.groups
        )

    def are_separate(self, quantities: Collection[str]) -> bool:
        """Whether some line's numbers fall, in a way that no stream's could in either order."""
        rising = all(_never_fall(lines, quantities) for lines in self.groups)
        return not (rising or any(_repeat_an_input(lines, quantities) for lines in self.groups))

    def repeat_an_input(self, quantities: Collection[str]) -> bool:
        return all(_repeat_an_input(lines, quantities) for lines in self.groups)


def repeats_in(rows: Iterable[Record], column: str, options: FileOptions) -> Repeats:
    customer, blanks = options.map.get("customer", "customer"), 0
    with closing(sqlite3.connect("")) as seen:  # on disk, so that memory stays level
        seen.execute("CREATE TABLE lines (id, line)")
        for row in rows:
            if str(row.get(column)).lower() in NO_ID:
                blanks += 1
            else:
                key = ascii((str(row.get(customer)), str(row[column])))
                seen.execute("INSERT INTO lines VALUES (?, ?)", (key, pickle.dumps(row)))
        repeated = islice(groupby(seen.execute(_REPEATED), itemgetter(0)), _MOST_GROUPS)
        groups = [[pickle.loads(line) for _, line in lines] for _, lines in repeated]
    return Repeats(column, groups, blanks)


def _series(lines: list[Record], name: str) -> list[Decimal]:
    return [decimals.parse(str(line.get(name))) or decimals.ZERO for line in lines]


def _never_fall(lines: list[Record], quantities: Collection[str]) -> bool:
    steps = (step for name in quantities for step in pairwise(_series(lines, name)))
    return all(before <= after for before, after in steps)


def _restate(lines: list[Record], quantities: Collection[str]) -> bool:
    if all(len(set(_series(lines, name))) == 1 for name in quantities):
        return True
    # Numbers that only grow could also be parts to add up, but a request's input is never split.
    return _never_fall(lines, quantities) and _repeat_an_input(lines, quantities)


def _repeat_an_input(lines: list[Record], quantities: Collection[str]) -> bool:
    inputs = [set(_series(lines, name)) for name in filter(_is_input, quantities)]
    return any(len(values) == 1 and any(values) for values in inputs)


def _are_close(lines: list[Record], options: FileOptions) -> bool:
    times = [time for line in lines if (time := instant_in(line, time_column(options), options))]
    return not times or max(times) - min(times) <= _LONGEST_REQUEST
