"""Recognizes the exports that exports.toml describes."""

from collections.abc import Iterable, Sequence
from functools import cache
from importlib.resources import files

import msgspec
from msgspec import Struct

from meterbook.ingest.files.columns import folded


class Export(Struct, frozen=True, forbid_unknown_fields=True):
    """Names of columns match whatever their case and punctuation."""

    name: str
    columns: list[str]  # a file that has all of these is this export
    occurred_at: str
    # The numbers that make up the bill with no overlap, each with the units that a price is for.
    billed: dict[str, int]
    is_utc: bool = False  # its times name no zone, and are in UTC
    customer: list[str] = []  # the first of these that has any value
    last_of: str | None = None  # an id that stands on several lines, of which the last counts
    skip_without: list[str] = []
    note: str = ""
    # For an export with no header row: its first columns, and the values that some of them have.
    header: list[str] = []
    values: dict[str, list[str]] = {}


def with_columns(columns: Iterable[str]) -> Export | None:
    present = set(map(folded, columns))
    fitting = (export for export in _known() if present.issuperset(map(folded, export.columns)))
    return next(fitting, None)


def header_for(cells: Sequence[str]) -> list[str]:
    """The names of the first columns, if this is a row of an export that has no header."""
    for export in _known():
        row = dict(zip(export.header, cells, strict=False))
        if export.header and all(row.get(name) in known for name, known in export.values.items()):
            return export.header
    return []


def as_spelled(wanted: Iterable[str], columns: Iterable[str]) -> list[str]:
    """Those of the wanted columns that a file has, as it spells them."""
    spellings = {folded(column): column for column in columns}
    return [spellings[name] for name in map(folded, wanted) if name in spellings]


@cache
def _known() -> list[Export]:
    text = files("meterbook.drafting").joinpath("exports.toml").read_bytes()
    return msgspec.toml.decode(text, type=dict[str, list[Export]])["export"]
