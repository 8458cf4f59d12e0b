"""Customers and their subscriptions from a CSV file or a spreadsheet."""

import re
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from msgspec import Struct

from meterbook.core.errors import InvalidFile, InvalidTerms, did_you_mean, quoted
from meterbook.ingest.faults import BadRow
from meterbook.ingest.files import input_files, table_rows
from meterbook.ingest.files.input_files import FilePath
from meterbook.ingest.options import FileOptions, Wanted
from meterbook.ingest.scalars import required_name
from meterbook.ingest.shapes import as_object
from meterbook.ingest.times import TimeReader
from meterbook.ingest.validation import Row

_DETAILS = (
    "parent",
    "combine_invoices",
    "name",
    "address",
    "country",
    "locale",
    "email",
    "tax_id",
    "po_number",
    "note",
    "hold",
    "timezone",
    "tax",
    "skip_zero_invoices",
    "spend_limit",
    "prepaid_only",
    "invoice_threshold",
)
_TABLES = ("external_ids", "metadata", "quotas", "top_up")
_SUBSCRIPTION = ("plan", "start", "end", "align", "discount", "bill_from")
_COLUMNS = ("customer", "id", *_DETAILS, *_TABLES, *_SUBSCRIPTION)


class CustomerRow(Struct, frozen=True):
    where: str
    customer: str
    details: dict[str, Any]
    subscription: dict[str, Any]


def read(path: FilePath, options: FileOptions) -> list[CustomerRow]:
    with input_files.opened(path, options.encoding) as file:
        rows = list(table_rows.rows(file, _COLUMNS, options, Wanted(everything_is_text=True)))
    times = TimeReader(None, options.date_order)
    found, problems = _rows(file.name, rows, times)
    try:
        if order := times.dates.settled_order():
            found, problems = _rows(file.name, rows, TimeReader(None, order))
    except ValueError as error:
        raise InvalidFile(f"{file.name}, {error}") from None
    if problems:
        raise InvalidTerms(problems)
    return found


def _rows(name: str, rows: Iterable[Row], times: TimeReader) -> tuple[list[CustomerRow], list[str]]:
    found, problems = [], dict[str, None]()
    said: dict[tuple[str, str], object] = {}
    for number, record in rows:
        where = f"{name}, row {number}"
        try:
            if isinstance(record, BadRow):
                raise record
            row = _row(
                where, {key: _cell(key, value, number, times) for key, value in record.items()}
            )
            for key, value in row.details.items():
                if said.setdefault((row.customer, key), value) != value:
                    raise BadRow(f"{key}: an earlier row gives {row.customer} another")
            found.append(row)
        except BadRow as fault:
            problems[f"{name if fault.cause == 'column' else where}: {fault}"] = None
    return found, list(problems)


def _cell(column: str, value: Any, row: int, times: TimeReader) -> object:
    if column in ("start", "end", "bill_from"):
        try:
            written = times.as_written(value, column, row)
        except (ValueError, ArithmeticError):
            written = None
        if not isinstance(written, datetime):
            raise BadRow(f"{column}: {quoted(value)} is not a date, such as 2026-03-01")
        return written
    if column in ("tax", "discount"):
        if not isinstance(value, str) and value:
            raise BadRow(
                f"{column}: {value} may be a fraction or a percentage; save it as text, as in 8.5%"
            )
        return re.sub(r"(?<=[0-9]),(?=[0-9])", ".", str(value))
    return value


def _row(where: str, record: dict[str, Any]) -> CustomerRow:
    details = {key: record[key] for key in _DETAILS if key in record}
    for column, value in record.items():
        table, _, key = column.partition(".")
        if table in _TABLES and (
            entries := {key: value} if key else as_object(value if value != "[]" else None)
        ):
            details.setdefault(table, {}).update(entries)
        elif column not in _COLUMNS:
            hint = did_you_mean(column, _COLUMNS) or f"; to keep it, call it metadata.{column}"
            raise BadRow(f"unknown column {column!r}{hint}", "column")
    customer = required_name(record.get("customer") or record.get("id"), "customer")
    return CustomerRow(
        where, customer, details, {k: record[k] for k in _SUBSCRIPTION if k in record}
    )
