"""The cells that a workbook's sheets hold, row by row, without the gaps between them."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date, time, timedelta
from decimal import Decimal
from functools import lru_cache, partial
from pathlib import Path
from zipfile import ZipFile

from python_calamine import CalamineSheet, CalamineWorkbook, CellError

from meterbook.core.errors import InvalidFile, did_you_mean, quoted
from meterbook.ingest.files.workbooks.sheet_limits import Limits
from meterbook.ingest.files.workbooks.xlsx_parts import Package

_DIGITS_KEPT = 10**15  # by a spreadsheet

# A row's number, and its values by the number of their column.
SparseRow = tuple[int, dict[int, object]]
Sheets = dict[str, Callable[[], Iterator[SparseRow]]]


@contextmanager
def sheets(path: Path, name: str | None, limits: Limits) -> Iterator[Sheets]:
    """The named sheet, or else all of them. Files may be written beside `path`."""
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"  # zipfile would also find the theme inside an xls file
    if is_zip:
        with ZipFile(path) as archive:
            if (package := Package(archive, limits)).is_xlsx:
                with _xlsx_sheets(package, path.with_name("pieces.xlsx"), name, limits) as found:
                    yield found
                return
            is_ods = "content.xml" in archive.namelist()
        # Unless the name tells it the format, calamine does not say why it cannot read a file.
        path = path.rename(path.with_suffix(".ods")) if is_ods else path
    with CalamineWorkbook.from_path(path) as workbook:
        load = lru_cache(1)(partial(workbook.get_sheet_by_name, load_merged_cells=False))
        yield {
            title: partial(_whole_rows, load, title)
            for title in _titles(workbook.sheet_names, name, limits)
        }


@contextmanager
def _xlsx_sheets(
    package: Package, path: Path, name: str | None, limits: Limits
) -> Iterator[Sheets]:
    parts = package.sheets()
    titles = _titles(parts, name, limits)
    numbers = package.write_pieces([parts[title] for title in titles], path)
    with CalamineWorkbook.from_path(path) as workbook, ZipFile(path) as archive:
        yield {
            title: partial(_pieced_rows, workbook, archive, pieces)
            for title, pieces in zip(titles, numbers, strict=True)
        }


def _titles(titles: Collection[str], name: str | None, limits: Limits) -> list[str]:
    if not titles:
        raise ValueError("it has no sheets")
    if name and name not in titles:
        raise InvalidFile(f"{limits.name}: has no sheet {quoted(name)}{did_you_mean(name, titles)}")
    return [name] if name else list(titles)


def _whole_rows(load: Callable[[str], CalamineSheet], title: str) -> Iterator[SparseRow]:
    return _sparse(load(title).iter_rows(preserve_errors=True, empty_as_none=True), 1, 1)


def _pieced_rows(
    workbook: CalamineWorkbook, archive: ZipFile, pieces: range
) -> Iterator[SparseRow]:
    last = 0
    for piece in pieces:
        sheet = workbook.get_sheet_by_name(str(piece), load_merged_cells=False)
        top, left = sheet.start or (0, 0)
        cells = sheet.to_python(preserve_errors=True, empty_as_none=True)
        rows = _sparse(cells, top + 1, left + 1)
        if places := array("I", archive.read(f"{piece}.places")):
            rows = _unstacked(rows, places)
        for number, values in rows:
            if number <= last:
                raise ValueError(f"row {number} is saved out of order")
            last = number
            yield number, values


def _sparse(rows: Iterable[Sequence[object]], top: int, left: int) -> Iterator[SparseRow]:
    for number, row in enumerate(rows, top):
        if row.count(None) < len(row):
            cells = enumerate(row, left)
            yield number, {column: _cell(value) for column, value in cells if value is not None}


def _unstacked(stack: Iterable[SparseRow], places: Sequence[int]) -> Iterator[SparseRow]:
    rows = defaultdict[int, dict[int, object]](dict)
    for count, values in stack:
        rows[places[2 * count - 2]][places[2 * count - 1]] = values[1]
    return iter(sorted(rows.items()))


def _cell(value: object) -> object:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float):
        # A spreadsheet holds a double; its shortest decimal is what was typed.
        return (
            int(value) if value.is_integer() and abs(value) < _DIGITS_KEPT else Decimal(repr(value))
        )
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, CellError):
        return value.value
    return str(value) if isinstance(value, timedelta) else value
