"""What the rows or the events of a file hold, field by field, in bounded memory."""

from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

from msgspec import Struct

from meterbook.core import codec, decimals, names
from meterbook.core.errors import InvalidFile
from meterbook.ingest.files.spool import SpooledFile
from meterbook.ingest.shapes import Record, is_blank

FEW = 20
_EXAMPLES = 200
_MOST_TYPES = 50
_MOST_FIELDS = 1_000


class FieldProfile(Struct):
    present: int = 0
    numbers: int = 0
    largest: Decimal = decimals.ZERO
    has_negative: bool = False
    words: set[str] = set()  # values that are no number; one more than FEW means many
    examples: list[str] = []  # its first values
    lists_numbers: bool = False

    def see(self, value: Any) -> None:
        if isinstance(value, list):
            self.lists_numbers = self.lists_numbers or _holds_numbers(value)
            return
        self.present += 1
        text = names.comparable(value)
        if len(self.examples) < _EXAMPLES:
            self.examples.append(text)
        number = decimals.parse(text)
        if number is not None and decimals.as_reading(number) is not None:
            self.numbers += 1
            self.largest = max(self.largest, number)
            self.has_negative |= number < 0
        elif len(self.words) <= FEW:
            self.words.add(text)


class Profile(Struct):
    rows: int = 0
    fields: dict[str, FieldProfile] = {}
    is_partial: bool = False  # there are more fields than it keeps

    def see(self, leaves: Iterable[tuple[str, Any]]) -> None:
        self.rows += 1
        for name, value in leaves:
            if name not in self.fields and len(self.fields) < _MOST_FIELDS:
                self.fields[name] = FieldProfile()
            if name in self.fields:
                self.fields[name].see(value)
            else:
                self.is_partial = True


def of_rows(rows: Iterable[Record]) -> Profile:
    found = Profile()
    for row in rows:
        found.see(row.items())
    return found


def by_type(import_file: SpooledFile) -> dict[str, Profile]:
    """The data of the file's events, with each field under the name that a meter would give it."""
    types: dict[str, Profile] = {}
    for chunk in import_file.chunks():
        events = chunk.events
        for kind, data in zip(events["type"].to_pylist(), events["data"].to_pylist(), strict=True):
            types.setdefault(kind, Profile()).see(
                (".".join(f"`{key}`" if "." in key else key for key in path), value)
                for path, value in _leaves(codec.decode_exact(data))
            )
            if len(types) > _MOST_TYPES:
                raise InvalidFile(
                    f"{import_file.name}: has more than {_MOST_TYPES} types of event;"
                    " make them one with --set type=usage"
                )
    return types


def flattened(record: Record) -> Record:
    """The values that are not blank, each under the name that an option would give its column."""
    return {".".join(path): value for path, value in _leaves(record)}


def _leaves(data: Record, parents: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in data.items():
        if isinstance(value, dict):
            yield from _leaves(value, (*parents, str(key)))
        elif not is_blank(value):
            yield (*parents, str(key)), value


def _holds_numbers(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_numbers, value.values() if isinstance(value, dict) else value))
    return decimals.parse(str(value)) is not None
