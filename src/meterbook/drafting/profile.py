"""What the events of a file hold, type by type, in bounded memory."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from msgspec import Struct

from meterbook.core import codec, decimals, names
from meterbook.ingest.files.spool import SpooledFile

FEW = 20
_MOST_TYPES = 50
_MOST_FIELDS = 200


class FieldProfile(Struct):
    present: int = 0
    numbers: int = 0
    largest: Decimal = decimals.ZERO
    has_negative: bool = False
    words: set[str] = set()  # values that are no number; one more than FEW means many

    def see(self, value: str | int | Decimal) -> None:
        self.present += 1
        text = names.comparable(value)
        number = decimals.parse(text)
        if number is not None and decimals.as_reading(number) is not None:
            self.numbers += 1
            self.largest = max(self.largest, number)
            self.has_negative |= number < 0
        elif len(self.words) <= FEW:
            self.words.add(text)


class TypeProfile(Struct):
    events: int = 0
    fields: dict[str, FieldProfile] = {}


def profile(import_file: SpooledFile) -> dict[str, TypeProfile]:
    types: dict[str, TypeProfile] = {}
    for number in range(len(import_file)):
        events = import_file.chunk(number).events
        for kind, data in zip(events["type"].to_pylist(), events["data"].to_pylist(), strict=True):
            if kind not in types and len(types) == _MOST_TYPES:
                continue
            found = types.setdefault(kind, TypeProfile())
            found.events += 1
            for name, value in _leaves(codec.decode_exact(data), ""):
                if name in found.fields or len(found.fields) < _MOST_FIELDS:
                    found.fields.setdefault(name, FieldProfile()).see(value)
    return types


def _leaves(data: dict[str, Any], parent: str) -> Iterator[tuple[str, Any]]:
    for key, value in data.items():
        if "`" in key or not key.isprintable() or key != key.strip() or not key:
            continue  # no meter could name it
        name = parent + (f"`{key}`" if "." in key else key)
        if isinstance(value, dict):
            yield from _leaves(value, f"{name}.")
        elif not isinstance(value, list) and value is not None and str(value).strip():
            yield name, value
