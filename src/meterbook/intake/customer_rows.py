"""Customers and their subscriptions from a CSV file or a spreadsheet."""

from typing import Any

from msgspec import Struct

from meterbook.errors import InvalidTerms, did_you_mean
from meterbook.intake import files, table_rows
from meterbook.intake.faults import BadRow
from meterbook.intake.files import FilePath
from meterbook.intake.options import FileOptions, Wanted
from meterbook.intake.scalars import name_from

_DETAILS = ("name", "address", "tax_id", "po_number", "note", "hold", "timezone", "tax")
_SUBSCRIPTION = ("plan", "start", "end", "align", "discount", "bill_from")
_COLUMNS = ("customer", "id", *_DETAILS, *_SUBSCRIPTION)
_TABLES = ("external_ids", "metadata")


class CustomerRow(Struct, frozen=True):
    where: str
    customer: str
    details: dict[str, Any]
    subscription: dict[str, Any]


def read(path: FilePath, encoding: str | None) -> list[CustomerRow]:
    found, problems = [], dict[str, None]()
    with files.opened(path, encoding) as file:
        options, wanted = FileOptions(), Wanted(everything_is_text=True)
        for number, record in table_rows.rows(file, _COLUMNS, options, wanted):
            where = f"{file.name}, row {number}"
            try:
                if isinstance(record, BadRow):
                    raise record
                found.append(_row(where, record))
            except BadRow as fault:
                problems[f"{file.name if fault.cause == 'column' else where}: {fault}"] = None
    if problems:
        raise InvalidTerms(list(problems))
    return found


def _row(where: str, record: dict[str, Any]) -> CustomerRow:
    details = {key: record[key] for key in _DETAILS if key in record}
    for column, value in record.items():
        table, _, key = column.partition(".")
        if table in _TABLES and key:
            details.setdefault(table, {})[key] = value
        elif column not in _COLUMNS:
            hint = did_you_mean(column, _COLUMNS) or f"; to keep it, call it metadata.{column}"
            raise BadRow(f"unknown column {column!r}{hint}", "column")
    if not (customer := name_from(record.get("customer") or record.get("id"), "customer")):
        raise BadRow("customer: is missing")
    return CustomerRow(
        where, customer, details, {k: record[k] for k in _SUBSCRIPTION if k in record}
    )
