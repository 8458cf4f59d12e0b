"""Finds the header among the first rows of a table."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from msgspec import Struct

from meterbook.ingest.faults import BadRow
from meterbook.ingest.files.columns import LIKELY_NAMES, folded

ROWS_SEARCHED = 100
_SURE = 3  # so many known names are a header, whatever comes after
_NUMBER_OR_TIME = re.compile(r"[-+$]?[0-9][-0-9.,:/ +]*(?:T[0-9].*|Z|UTC|[AP]M)?").fullmatch

# A row's number, and its cells or why it has none.
Cells = tuple[int, Sequence[Any] | BadRow]


class Header(Struct, frozen=True):
    row: int
    names: list[str]
    known: int
    filled: int
    all_words: bool

    @property
    def merit(self) -> tuple[int, int]:
        return self.known, self.filled

    @property
    def is_sure(self) -> bool:
        return self.known >= _SURE


class Grid(Struct, frozen=True):
    header: Header
    delimiter: str | None  # None for a spreadsheet
    rows: Callable[[], Iterator[Cells]]  # all of them, from the top; each call starts again


def as_header(number: int, cells: Sequence[Any], known: Collection[str]) -> Header:
    names = [str(cell) for cell in cells]
    filled = [name for name in names if name]
    matches = sum(name in known or name in LIKELY_NAMES for name in set(map(folded, filled)))
    return Header(number, names, matches, len(filled), not any(map(_NUMBER_OR_TIME, filled)))


def find(rows: Iterable[Cells], known: Collection[str]) -> Header | None:
    candidates = []
    for number, cells in islice(rows, ROWS_SEARCHED):
        if not isinstance(cells, BadRow) and cells.count("") < len(cells):
            candidates.append(candidate := as_header(number, cells, known))
            if candidate.is_sure and candidate.all_words:
                return candidate
    widest = max((header.filled for header in candidates), default=0)
    # A title is narrow, and a row of usage has a number or a time.
    return max(
        candidates,
        key=lambda header: (
            2 * header.filled > widest,
            header.all_words,
            *(header.merit if header.all_words else ()),
        ),
        default=None,
    )
