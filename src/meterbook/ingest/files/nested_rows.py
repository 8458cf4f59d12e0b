"""Rows that are nested in buckets or groups, each with the fields that it inherits from them."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct

from meterbook.core import codec, decimals
from meterbook.core.errors import quoted
from meterbook.events.event import FIELDS
from meterbook.ingest.faults import BadRow
from meterbook.ingest.files import json_rows
from meterbook.ingest.options import FileOptions
from meterbook.ingest.shapes import Record, is_blank
from meterbook.ingest.validation import Row

EVERY_GROUP = "*"
_IDS = ("id", "request_id")


class Parent(Struct, frozen=True):
    """An object around a row."""

    name: str  # the key that it stands under
    fields: Record
    group: str | None  # the key that * stood for


def rows(outermost: Iterable[Row], options: FileOptions) -> Iterator[Row]:
    """The rows at the path `options.rows`, numbered afresh."""
    columns = (*options.map.values(), *options.id)
    parts = {part for column in columns for part in (column, *column.split("+"))}
    named = {*FIELDS, *parts, *(part.split(".")[0] for part in parts)} - {"data"}
    return json_rows.numbered(
        with_inherited(row, parents, named) if isinstance(row, dict) else row
        for _, value in outermost
        for row, parents in within(value, options.rows or ".")
    )


def within(
    value: Any, path: str, parents: Sequence[Parent] = (), name: str = "group"
) -> Iterator[tuple[object, Sequence[Parent]]]:
    """Each value at the path, with its parents from the outermost on."""
    key, _, rest = path.strip(".").partition(".")
    if isinstance(value, list):
        for member in value:
            yield from within(member, path, parents, name)
    elif not (key and isinstance(value, dict)):
        if value is not None:
            yield value, parents
    elif key == EVERY_GROUP:
        groups = groups_of(value)
        fields = {field: value[field] for field in value if field not in groups}
        for group, member in groups.items():
            around = [*parents, Parent(name, fields, group)]
            yield from within(member, rest, around, f"group_{len(around) + 1}")
    elif key in value:
        fields = {field: value[field] for field in value if field != key}
        yield from within(value[key], rest, [*parents, Parent(name, fields, None)], key)
    else:
        remedy = f"check --rows; the fields are {quoted(', '.join(value))}"
        yield BadRow(f"there is no {quoted(key)}", "no rows", remedy, codec.encode(value)), parents


def groups_of(value: Record) -> Record:
    """What * stands for: the object's lists or, if it has none, its objects."""
    lists = {key: member for key, member in value.items() if isinstance(member, list)}
    return lists or {key: member for key, member in value.items() if isinstance(member, dict)}


def with_inherited(row: Record, parents: Sequence[Parent], named: Collection[str] | None) -> Record:
    """The row with its parents' text and their `named` fields, or with None all their fields."""
    row = dict(row)
    for parent in reversed(parents):
        if parent.group is not None:
            row[f"{parent.name}_key" if parent.name in row else parent.name] = parent.group
        if parent is parents[0] and named and not json_rows.is_event(parent.fields, named):
            continue  # a wrapper's fields, such as the next page, differ between downloads
        for key, value in parent.fields.items():
            name = f"{parent.name}_{key}"
            # Under its own name, a parent's id would make all its rows repeats of one event.
            if is_blank(row.get(key)) and key not in _IDS and name not in (named or ()):
                name = key
            # A parent's number is usually a total, which each of its rows would bill again.
            is_text = isinstance(value, str) and decimals.parse(value) is None
            if (is_text or named is None or name in named) and is_blank(row.get(name)):
                row[name] = value
    return row
