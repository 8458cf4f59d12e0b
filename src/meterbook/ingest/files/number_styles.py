"""Works out how a table writes its numbers, and rewrites them plainly. It never guesses."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from meterbook.core.errors import quoted
from meterbook.ingest.options import DecimalMark

_SPACES = " \xa0\u202f\u2009'\u2019"


def _style(decimal: str, thousands: str) -> Callable[[str], object]:
    lakhs = r"|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}" if thousands == "," else ""
    groups = "".join(
        rf"|[1-9][0-9]{{0,2}}(?:[{separator}][0-9]{{3}})+" for separator in (thousands, _SPACES)
    )
    whole = rf"[0-9]*{groups}{lakhs}"
    return re.compile(
        rf"[+-]?(?=[{decimal}]?[0-9])(?:{whole})(?:[{decimal}][0-9]+)?(?:[eE][+-]?[0-9]+)?"
    ).fullmatch


_FITS: dict[DecimalMark, Callable[[str], object]] = {".": _style(".", ","), ",": _style(",", ".")}
_TO_PLAIN = {
    ".": str.maketrans("", "", "," + _SPACES),
    ",": str.maketrans(",", ".", "." + _SPACES),
}
_IP_ADDRESS = re.compile(r"(?:[0-9]{1,3}\.){3}[0-9]{1,3}").fullmatch
_FEW_WORDS = 3
_AT_ONCE = 10_000  # rows
_REMEDY = "say which mark starts the decimals with --decimal . or --decimal ,"


class Column:
    """What one column's cells show. Each finding is kept with its first row and cell."""

    def __init__(self, name: str, metered: bool) -> None:
        self.name, self.metered = name, metered
        self.numeric = True
        self.grouped = False  # some cell may have marks to take out
        self._words: set[str] = set()
        self.marks: dict[DecimalMark, tuple[int, str]] = {}
        self.doubts: dict[str, tuple[int, str]] = {}  # by the mark in a cell like 1,200 or 1.200

    def see(self, row: int, cell: str) -> None:
        self.grouped = self.grouped or bool(cell.strip("0123456789.+-"))
        fits = [mark for mark, fitting in _FITS.items() if fitting(cell)]
        if not self.metered and _IP_ADDRESS(cell):
            self.numeric = False
        elif not fits:
            if self.numeric:  # a column of numbers may have a few words, such as N/A
                self._words.add(cell)
                self.numeric = len(self._words) <= _FEW_WORDS
        elif len(fits) == 1:
            self.marks.setdefault(fits[0], (row, cell))
        elif mark := next((mark for mark in _FITS if mark in cell), None):
            self.doubts.setdefault(mark, (row, cell))

    def refusal(self, finding: tuple[int, str], problem: str) -> ValueError:
        return ValueError(
            f"row {finding[0]}: {self.name}: {quoted(finding[1])} {problem}; {_REMEDY}"
        )


def survey(
    rows: Iterable[tuple[int, Sequence[Any]]], columns: dict[int, Column], nulls: Collection[str]
) -> None:
    rows, watched = iter(rows), dict(columns)
    while watched and (part := list(islice(rows, _AT_ONCE))):
        for place, column in list(watched.items()):
            first_rows = {cells[place]: number for number, cells in reversed(part)}
            for cell, number in sorted(first_rows.items(), key=lambda found: found[1]):
                if isinstance(cell, str) and cell and not cell.isdecimal() and cell not in nulls:
                    column.see(number, cell)
                    if not (column.numeric or column.metered):
                        del watched[place]
                        break


def decimal_marks(
    columns: dict[int, Column], delimiter: str | None, given: DecimalMark | None, no_meters: bool
) -> dict[int, DecimalMark]:
    """The decimal mark of each column that is to be read as numbers."""
    numeric = {
        place: column for place, column in columns.items() if column.metered or column.numeric
    }
    if given:
        return dict.fromkeys(numeric, given)
    # Only what a meter reads is surely a number: 3.5 elsewhere may be a version, and 1,2 a list.
    sure = {mark for column in numeric.values() if column.metered for mark in column.marks}
    hinted = {mark for column in numeric.values() for mark in column.marks}
    if no_meters and hinted == {"," if delimiter == ";" else "."}:
        sure = hinted  # it is also what the delimiter suggests
    points_are_usual = delimiter == "," and "," not in hinted
    marks: dict[int, DecimalMark] = {}
    for place, column in numeric.items():
        if column.metered or no_meters:  # then any column of numbers may become a meter's
            marks[place] = _metered_mark(column, sure, points_are_usual)
        elif len(shown := set(column.marks) or sure or hinted) == 1:
            if (mark := next(iter(shown))) in sure or delimiter != ",":
                marks[place] = mark
        elif "." in column.doubts and not column.marks and not points_are_usual:
            # Left as it is, a meter added later would read 1.200 as 1.2.
            raise column.refusal(column.doubts["."], "could have decimals or thousands")
    return marks


def marks_of_amounts(
    rows: Iterable[tuple[int, Sequence[Any]]], names: Mapping[int, str], given: DecimalMark | None
) -> dict[int, DecimalMark]:
    """The decimal mark of each named column, all of which hold money."""
    columns = {place: Column(name, metered=True) for place, name in names.items()}
    survey(rows, columns, ())
    # The delimiter is no evidence here: 1.200 taken for 1.20 would be a wrong amount.
    return decimal_marks(columns, None, given, no_meters=False)


def _metered_mark(column: Column, sure: set[DecimalMark], points_are_usual: bool) -> DecimalMark:
    if len(column.marks) > 1:
        row, cell = column.marks["."]
        raise column.refusal(column.marks[","], f"is not written like {quoted(cell)} in row {row}")
    if len(shown := set(column.marks) or sure) == 1:
        return next(iter(shown))
    for mark, finding in column.doubts.items():
        if mark == "," or not points_are_usual:
            raise column.refusal(finding, "could have decimals or thousands")
    return "."


def plain(cell: Any, mark: DecimalMark) -> Any:
    if isinstance(cell, str) and not cell.isdecimal() and _FITS[mark](cell):
        return cell.translate(_TO_PLAIN[mark])
    return cell
