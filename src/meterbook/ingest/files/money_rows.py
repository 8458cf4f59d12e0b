"""Rows of amounts and dates, as people save them. A column's style is settled from all of it."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from decimal import Context, Decimal
from typing import Any

from meterbook.core import decimals
from meterbook.core.errors import InvalidFile, Refused, did_you_mean, quoted
from meterbook.core.instants import EARLIEST, from_micros
from meterbook.ingest.faults import BadRow
from meterbook.ingest.files import columns, json_rows, number_styles, parquet_rows, table_rows
from meterbook.ingest.files.input_files import InputFile
from meterbook.ingest.files.statement_amounts import (
    Currencies,
    currencies_of,
    digits_of,
    taken_apart,
)
from meterbook.ingest.options import DecimalMark, FileOptions, Wanted
from meterbook.ingest.times import TimeReader

# A row's number, and those of its cells that are not blank.
Row = tuple[int, dict[str, Any]]
# Each field, with the other headers that it may have, the likeliest first.
Fields = Mapping[str, Sequence[str]]

CURRENCIES = "currencies"  # what `read_amounts` adds to a row: those that it could be in
_AS_A_SHEET_SHOWS = Context(prec=15)
_MONTH = re.compile(r"20[0-9]{2}-[0-9]{2}").fullmatch
_NAMED_MONTH = re.compile(r"[A-Za-z]{3,9} 20[0-9]{2}").fullmatch


def records(file: InputFile, fields: Fields, options: FileOptions) -> Iterator[Row]:
    """Under the file's own headers."""
    for field in sorted(options.map.keys() - fields.keys()):
        raise Refused(f"--map: there is no field {quoted(field)}{did_you_mean(field, fields)}")
    known = {*fields, *options.columns, *(name for names in fields.values() for name in names)}
    if file.format == "json":
        found = json_rows.rows(file, known)
    elif file.format == "parquet":
        found = parquet_rows.rows(file, known)
    else:
        found = table_rows.rows(file, known, options, Wanted(everything_is_text=True))
    for number, record in found:
        if not isinstance(record, dict):
            problem = record if isinstance(record, BadRow) else "is not an object"
            raise InvalidFile(f"{file.name}, row {number}: {problem}")
        yield number, record


def headers_of(rows: Sequence[Row], fields: Fields, options: FileOptions) -> dict[str, str]:
    """The header that holds each field, for those that the file has."""
    present = {columns.folded(header): header for _, cells in rows for header in cells}
    for header in options.map.values():
        if rows and columns.folded(header) not in present:
            raise ValueError(f"no row has the column {quoted(header)}")
    found = {field: present.get(columns.folded(its), its) for field, its in options.map.items()}
    for field, others in fields.items():
        headers = (present.get(columns.folded(name)) for name in (field, *others))
        if free := [its for its in headers if its and its not in found.values()]:
            found.setdefault(field, free[0])
    return found


def by_field(rows: Sequence[Row], headers: Mapping[str, str], options: FileOptions) -> list[Row]:
    def cells_of(record: Mapping[str, Any]) -> dict[str, Any]:
        cells = {field: record.get(header) for field, header in headers.items()}
        return {**options.set} | {
            field: cell for field, cell in cells.items() if cell not in ("", None)
        }

    found = [(number, cells_of(record)) for number, record in rows]
    return found[:-1] if len(found) > 1 and _is_a_sum(found[-1][1]) else found


def _is_a_sum(cells: Mapping[str, Any]) -> bool:
    """The last row of a sheet often is. It has no words but that, and a currency."""
    said = (str(cell).lower() for field, cell in cells.items() if field != "currency")
    words = {text.strip(":") for text in said if not taken_apart(text)}
    is_anyones = "customer" in cells and str(cells["customer"]).lower().strip(":") not in words
    return bool(words) and words <= {"total", "totals", "sum", "grand total"} and not is_anyones


def read_amounts(rows: Sequence[Row], fields: Sequence[str], given: DecimalMark | None) -> None:
    """In place. A sign of a currency narrows the row's `CURRENCIES`, as its `currency` does."""
    numbers = ((row, [digits_of(cells.get(field, "")) for field in fields]) for row, cells in rows)
    marks = number_styles.marks_of_amounts(numbers, dict(enumerate(fields)), given)
    for number, cells in rows:
        said = list[Currencies]()
        if "currency" in cells:
            if not (unit := currencies_of(str(cells["currency"]))):
                code = quoted(cells["currency"])
                raise ValueError(f"row {number}: {code} is not a currency, such as USD")
            said.append(unit)
        for place, field in enumerate(fields):
            if field in cells:
                written = taken_apart(cells[field])
                if not written or (size := size_of(written.number, marks[place])) is None:
                    cell = quoted(cells[field])
                    raise ValueError(f"row {number}: {field}: {cell} is not an amount")
                cells[field] = size.copy_negate() if written.is_out and size else size
                said += filter(None, [written.currencies])
        if said and not cells.setdefault(CURRENCIES, frozenset.intersection(*said)):
            raise ValueError(f"row {number}: names two currencies")


def size_of(number: str | Decimal, mark: DecimalMark) -> Decimal | None:
    """Of an amount that has been taken apart. None if it is no number."""
    if isinstance(number, Decimal):  # a sum in a sheet has a double's last digits
        size = decimals.parse(str(number.normalize(_AS_A_SHEET_SHOWS)))
        size = size and decimals.trimmed(size)
    else:
        text = number_styles.plain(number, mark)
        is_misread = mark == "," and "." in text and text == number
        size = None if is_misread else decimals.parse(text)
    return size if size is not None and size < decimals.LIMIT else None


def read_dates(rows: Sequence[Row], fields: Collection[str], options: FileOptions) -> None:
    """In place. Each has no zone if it names none, and a month stands for its first day."""
    first_rows = {
        (field, str(cells[field])): (number, cells[field])
        for number, cells in reversed(rows)
        for field in fields
        if field in cells
    }

    def dates(times: TimeReader) -> dict[tuple[str, str], datetime]:
        return {key: _date(times, key[0], *first) for key, first in first_rows.items()}

    read = dates(times := TimeReader(options.timezone, options.date_order))
    if order := times.dates.settled_order():
        read = dates(TimeReader(options.timezone, order))
    for _, cells in rows:
        cells.update({field: read[field, str(cells[field])] for field in fields if field in cells})


def _date(times: TimeReader, field: str, number: int, cell: object) -> datetime:
    text = str(cell)
    day = f"{text}-01" if _MONTH(text) else f"1 {text}" if _NAMED_MONTH(text) else cell
    with suppress(ValueError, ArithmeticError, BadRow):
        written = times.as_written(day, field, number)
        if (at := written if isinstance(written, datetime) else from_micros(written)).year >= (
            EARLIEST.year
        ):
            return at
    raise ValueError(f"row {number}: {field}: {quoted(cell)} is not a date, such as 2026-04-16")
