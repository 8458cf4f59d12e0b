"""What billing needs of an event's data: the fields that a meter reads, or ever did."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from meterbook.catalog.model import Meter
from meterbook.core import decimals, names
from meterbook.core.field_sets import FieldSet, leaves
from meterbook.core.formula import field_path


class MeteredFields:
    """For one type of event."""

    def __init__(self, meters: Collection[Meter], also_kept: Iterable[str] = ()) -> None:
        read = {name for meter in meters for name in meter.fields}
        self.read, self._kept = FieldSet(read), FieldSet([*read, *also_kept])
        numbers = {name for meter in meters for name in meter.number_fields}
        self._numbers = {name: FieldSet([name]) for name in numbers}
        self._defaulted = {name for meter in meters for name in meter.default}
        # A change to one of these values would start a second count or a second level.
        self.tracked = {
            name
            for meter in meters
            if meter.carries_over or meter.value_is_text
            for name in meter.text_fields
        }

    def only(self, data: dict[str, Any], text: str) -> dict[str, Any]:
        """`text` is the data as it is stored."""
        kept = self._kept.only(data)
        for name, field in self._numbers.items():
            if all(value in (None, "") for _, value in field.values(kept)):
                kept = dict(self._misspelled(name, data, text)) | kept
        return kept

    def _misspelled(self, name: str, data: dict[str, Any], text: str) -> Iterator[tuple[str, Any]]:
        """A number under a slip for its name. It stops a default, so it must go on doing so."""
        wanted = field_path(name)[-1]
        if name in self._defaulted and f'{wanted}":' in text:  # as `metering.sql` decides
            return
        for (*_, key), value in leaves(data):
            if key != wanted and names.letters(key) == names.letters(wanted):
                yield key, "" if decimals.parse(str(value)) is None else value
