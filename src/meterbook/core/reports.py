"""Results as JSON and as CSV."""

import csv
import re
from collections.abc import Iterable
from typing import IO, Any

import msgspec

from meterbook.core import codec

_STARTS_LIKE_A_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]").match
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(?:\.[0-9]+)?").fullmatch


def write_json(value: object, stream: IO[str]) -> None:
    stream.write(msgspec.json.format(codec.encode(value), indent=2) + "\n")


def as_plain(value: object) -> Any:
    """The value as its JSON has it."""
    return codec.decode_exact(codec.encode(value))


def write_csv(rows: Iterable[object], stream: IO[str], kind: type | None = None) -> None:
    """A row for each record. What is nested stays JSON, in one cell."""
    records = [as_plain(row) for row in rows]
    known = [field.encode_name for field in msgspec.structs.fields(kind)] if kind else []
    columns = list(dict.fromkeys([*known, *(key for record in records for key in record)]))
    writer = csv.writer(stream)
    if columns:
        writer.writerow(map(cell, columns))
    writer.writerows([cell(record.get(column)) for column in columns] for record in records)


def cell(value: object) -> str:
    """The value as text that no spreadsheet will run."""
    text = "" if value is None else value if isinstance(value, str) else codec.encode(value)
    return f"'{text}" if _is_risky(text) else text


def from_cell(text: str) -> str:
    return text[1:] if text.startswith("'") and _is_risky(text[1:]) else text


def _is_risky(text: str) -> bool:
    return bool(_STARTS_LIKE_A_FORMULA(text.lstrip("'")) and not _NEGATIVE_NUMBER(text))
