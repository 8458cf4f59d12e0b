"""Chooses a workbook's sheet and writes its rows to a file. This runs in a process of its own."""

import pickle
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, islice, pairwise, takewhile
from pathlib import Path
from typing import IO

from msgspec import Struct

from meterbook.core.errors import InvalidFile, quoted
from meterbook.core.runtime import temporary
from meterbook.ingest.files import headers
from meterbook.ingest.files.headers import Cells, Header
from meterbook.ingest.files.workbooks import sheet_cells
from meterbook.ingest.files.workbooks.sheet_cells import Sheets, SparseRow
from meterbook.ingest.files.workbooks.sheet_limits import (
    BATCH_BYTES,
    BATCH_ROWS,
    CELLS,
    MIB,
    Limits,
)

_WIDEST_GAP = 100  # more empty columns than this are left out, or every row would carry them
_CELL_BYTES = 8  # besides its text


class Table(Struct, frozen=True):
    header: Header
    places: dict[int, int]  # where each column of the sheet is in a row of the table

    def rows(self, saved: IO[bytes]) -> Iterator[Cells]:
        position = 0
        while True:
            saved.seek(position)
            if not (batch := pickle.load(saved)):
                return
            position = saved.tell()
            yield from _spread(batch, self.places, len(self.header.names))


def save(
    workbook: Path, target: Path, known: Collection[str], name: str | None, limits: Limits
) -> Table | None:
    limits.bind_this_process()
    try:
        with sheet_cells.sheets(workbook, name, limits) as sheets, target.open("wb") as saved:
            title = _chosen(sheets, known, limits)
            return None if title is None else _saved(sheets[title](), saved, known, limits)
    except InvalidFile:
        raise
    except MemoryError:
        raise limits.exhausted() from None
    except BaseException as error:  # a panic in calamine is no Exception
        if temporary.is_out_of_room(error):
            raise temporary.no_room() from None
        if "Cell limit exceeded" in str(error):
            raise limits.too_many_cells() from None
        raise InvalidFile(f"{limits.name}: cannot be read as a spreadsheet: {error}") from None


def _chosen(sheets: Sheets, known: Collection[str], limits: Limits) -> str | None:
    found = {}
    for title, rows in sheets.items():
        top = _top(_without_blanks(rows(), set()))
        places = _places({column for _, values in top for column in values})
        if header := headers.find(_spread(top, places, 0), known):
            found[title] = header
    if not found:
        return None
    chosen, best = max(found.items(), key=lambda option: option[1].merit)
    alike = [
        title
        for title, header in found.items()
        if header.is_sure
        or header.merit == best.merit
        or (header.filled >= best.filled and not header.all_words)
    ]
    if len(alike) > 1:
        listed = ", ".join(map(quoted, alike[:20])) + " and others" * (len(alike) > 20)
        raise InvalidFile(
            f"{limits.name}: the sheets {listed} could each be meant; name one with --sheet"
        )
    return chosen


def _saved(
    rows: Iterator[SparseRow], saved: IO[bytes], known: Collection[str], limits: Limits
) -> Table | None:
    columns, ends, top, size = set[int](), Counter[int](), list[SparseRow](), 0
    rows = _without_blanks(rows, columns)
    while True:
        batch, batch_size = _batch(rows, limits)
        limits.check_unpacked(size := size + batch_size)
        pickle.dump(batch, saved)
        if not batch:
            break
        top = top or _top(iter(batch))
        ends.update(max(values) for _, values in batch)
    places = _places(columns)
    if not (header := headers.find(_spread(top, places, 0), known)):
        return None
    width = len(header.names)
    if sum(max(width, places[end] + 1) * count for end, count in ends.items()) > CELLS:
        raise limits.too_many_cells()
    return Table(header, places)


def _batch(rows: Iterator[SparseRow], limits: Limits) -> tuple[list[SparseRow], int]:
    batch, size = list[SparseRow](), 0
    for number, values in islice(rows, BATCH_ROWS):
        batch.append((number, values))
        size += _CELL_BYTES * len(values)
        size += sum([len(value) for value in values.values() if isinstance(value, str)])
        if size > BATCH_BYTES:
            raise limits.refusal(
                f"rows {batch[0][0]} to {number} hold more than {BATCH_BYTES // MIB} MiB,"
                f" the limit for {BATCH_ROWS:,} rows"
            )
    return batch, size


def _without_blanks(rows: Iterable[SparseRow], columns: set[int]) -> Iterator[SparseRow]:
    """Adds every column that it meets to `columns`."""
    for number, values in rows:
        columns.update(values)
        if "" in values.values():
            values = {column: value for column, value in values.items() if value != ""}
        if values:
            yield number, values


def _top(rows: Iterator[SparseRow]) -> list[SparseRow]:
    """The rows that may hold the header."""
    if not (first := next(rows, None)):
        return []
    end = first[0] + headers.ROWS_SEARCHED
    return list(takewhile(lambda row: row[0] < end, chain([first], rows)))


def _places(columns: Collection[int]) -> dict[int, int]:
    places = dict.fromkeys(sorted(columns), 0)
    for before, column in pairwise(sorted(columns)):
        gap = column - before - 1
        places[column] = places[before] + 1 + (gap if gap <= _WIDEST_GAP else 0)
    return places


def _spread(rows: Iterable[SparseRow], places: Mapping[int, int], width: int) -> Iterator[Cells]:
    for number, values in rows:
        cells: list[object] = [""] * max(width, places[max(values)] + 1)
        for column, value in values.items():
            cells[places[column]] = value
        yield number, cells
