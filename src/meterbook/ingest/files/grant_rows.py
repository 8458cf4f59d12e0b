"""Prepaid balances and other grants from a file."""

import re
from typing import Any

from meterbook.catalog import values
from meterbook.core.errors import InvalidFile, did_you_mean, quoted
from meterbook.core.instants import zone_named
from meterbook.ingest.files import input_files, money_rows
from meterbook.ingest.files.input_files import FilePath
from meterbook.ingest.files.money_rows import Row
from meterbook.ingest.options import FileOptions

_FLAGS = ("free", "carried_over", "usage_only")
_SAID = dict.fromkeys(["yes", "y", "1"], True) | dict.fromkeys(["no", "n", "0"], False)
_FIELDS: money_rows.Fields = {
    "customer": ["customer_id"],
    "amount": ["balance", "opening_balance"],
    "reference": ["id"],
    "expires": ["expires_at", "expiry"],
    "meters": ["meter"],
    **dict.fromkeys(["credits", "currency", "start", "priority", "alert_below", "reason"], ()),
    **dict.fromkeys(_FLAGS, ()),
}
# To pass over such a column could give away credit that has a limit, or has ended.
_MAY_BE_A_LIMIT = re.compile(r"(?i)expir|valid|until|\bend|void|status|scope|product|where").search


def read(path: FilePath, options: FileOptions) -> tuple[str, list[Row]]:
    """The file's name, and its rows by field."""
    with input_files.opened(path, options.encoding) as file:
        records = list(money_rows.records(file, _FIELDS, options))
    if not records:
        raise InvalidFile(f"{file.name}: has no rows")
    try:
        headers = money_rows.headers_of(records, _FIELDS, options)
        for header in {header for _, cells in records for header in cells} - {*headers.values()}:
            if (hint := did_you_mean(header, _FIELDS)) or _MAY_BE_A_LIMIT(header):
                hint = hint or "; take it out, or name it with --map"
                raise ValueError(f"unknown column {quoted(header)}{hint}")
        rows = money_rows.by_field(records, headers, options)
        money_rows.read_amounts(rows, ["amount", "credits", "alert_below"], options.decimal)
        money_rows.read_dates(rows, ["start", "expires"], options)
        for number, cells in rows:
            _read_the_rest(number, cells, options)
    except ValueError as error:
        raise InvalidFile(f"{file.name}, {error}") from None
    return file.name, rows


def _read_the_rest(number: int, cells: dict[str, Any], options: FileOptions) -> None:
    for field in cells.keys() & _FLAGS:
        try:
            cells[field] = values.flag(_SAID.get(str(cells[field]).lower(), cells[field]))
        except ValueError as error:
            raise ValueError(f"row {number}: {field}: {error}") from None
    for field in cells.keys() & {"start", "expires"} if options.timezone else ():
        at = cells[field]
        cells[field] = at if at.tzinfo else at.replace(tzinfo=zone_named(options.timezone or ""))
    if isinstance(meters := cells.get("meters"), str):
        cells["meters"] = [name.strip() for name in meters.split(",")]
