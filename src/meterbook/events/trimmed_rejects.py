"""What a rejected row loses. It may have any shape, so in doubt more goes rather than less."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import msgspec

from meterbook.core import codec, names
from meterbook.core.field_sets import DroppedFields, FieldSet, leaves
from meterbook.core.formula import field_path
from meterbook.events.erasures import ERASED, Erasure, as_text
from meterbook.events.event import FIELDS, Reject
from meterbook.events.trimming import Trimming

NOT_KEPT = b"(not kept: it could hold a field that the catalog drops)"
_CUSTOMER = {"customer", "customerid", "subject", "externalcustomerid", "stripecustomerid"}
_ENVELOPE = {*map(names.letters, FIELDS), *_CUSTOMER, "time", "timestamp", "eventname"} - {"data"}
_CELL, _WORD = re.compile(r"""[^\x00-\x1f",;|{}\[\]]+"""), re.compile(r"[\w.@+-]*\w")


class RawRow:
    def __init__(self, content: bytes) -> None:
        self.text = content.decode(errors="replace")
        try:
            self.record = codec.decode_exact(self.text)
            self.leaves = [(path, as_text(value)) for path, value in leaves(self.record)]
        except (msgspec.DecodeError, RecursionError):
            self.record, self.leaves = None, [((), cell) for cell in _CELL.findall(self.text)]
        self.values = {names.comparable(text) for _, text in self.leaves}
        self.values.update(word for _, text in self.leaves for word in _WORD.findall(text))
        self.customers = {
            text for path, text in self.leaves if path and names.letters(path[-1]) in _CUSTOMER
        } - {""}

    def is_erased(self, erased: Mapping[str, Erasure]) -> bool:
        """By the erasures of the customer that it names; or of anyone, if it names none."""
        if theirs := erased.keys() & (self.customers or self.values):
            return any(erased[name].is_whole or any(self._held(erased[name])) for name in theirs)
        return not self.customers and any(
            "@" in value or not erasure.is_whole
            for erasure in erased.values()
            for value in self._held(erasure)
        )

    def _held(self, erasure: Erasure) -> Iterator[str]:
        """A short number could be any field's, so in a record it must be under the erased one."""
        for field in erasure.stand_ins:
            key = names.letters(field_path(field)[-1])
            under = {text for path, text in self.leaves if not path or _ends(path, [key])}
            for value in self.values:
                is_telling = value in under or not (value.isdigit() and len(value) < 6)
                if is_telling and erasure.stand_in_for(field, value):
                    yield value


def trimmed(reject: Reject, trimming: Trimming) -> Reject:
    if not (trimming.erased or trimming.rules):
        return reject
    if (row := RawRow(reject.content)).is_erased(trimming.erased):
        return Reject(reject.row, ERASED, ERASED.encode())  # the reason may quote the row
    # A row that names no type that we know may be of any.
    kinds = (trimming.rules.keys() | trimming.meters.keys()) & row.values or trimming.rules.keys()
    if not (ruled := [kind for kind in kinds if kind in trimming.rules]):
        return reject
    # A table's row with too few or too many cells is a list of them, with no names.
    records = record if isinstance(record := row.record, list) else [record]
    if not all(isinstance(its, dict) for its in records):
        return Reject(reject.row, reject.reason, NOT_KEPT)
    for kind in ruled:
        if (rule := trimming.rules[kind]).keep is None:
            record = _without(record, DroppedFields(rule.drop))
        else:
            read = (name for meter in trimming.meters.get(kind, ()) for name in meter.fields)
            keys = {names.letters(field_path(name)[-1]) for name in (*rule.keep, *read)}
            record = _only(record, keys | _ENVELOPE)
    return Reject(reject.row, reject.reason, codec.encode(record).encode())


def _ends(path: tuple[str, ...], keys: Collection[str]) -> bool:
    return names.letters(path[-1].rpartition(".")[2]) in keys


def _without(value: Any, dropped: FieldSet) -> Any:
    """At any depth, since a row's data may be under `data`, `properties` or `payload`."""
    if isinstance(value, list):
        return [_without(item, dropped) for item in value]
    if isinstance(value, dict):
        return {key: _without(item, dropped) for key, item in dropped.without(value).items()}
    # In a table, the data may be JSON in one cell.
    return NOT_KEPT.decode() if isinstance(value, str) and value.startswith("{") else value


def _only(value: Any, keys: Collection[str]) -> Any:
    if isinstance(value, list):
        return [_only(item, keys) for item in value if isinstance(item, dict)]
    return {
        key: _only(item, keys) if is_nested else item
        for key, item in value.items()
        if (is_nested := isinstance(item, dict | list)) or _ends((key,), keys)
    }
