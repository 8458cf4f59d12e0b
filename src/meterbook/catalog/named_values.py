"""The values that terms choose by. If one were replaced, an amount could change."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from msgspec import Struct
from msgspec.structs import astuple

from meterbook.catalog.model import Meter
from meterbook.catalog.multipliers import ANY_OTHER, Multiplier, covers
from meterbook.catalog.rate_cards.card import RateCard
from meterbook.core import formula, names

_EVERY = "*"


class NamedValues:
    def __init__(self, *terms: object) -> None:
        """`terms` are catalogs, accounts, grants and the like, or lists of them."""
        self._patterns: dict[str, dict[str, str]] = defaultdict(dict)
        for record in _records(terms):
            for field, pattern, why in _named_by(record):
                self._patterns[field].setdefault(pattern, why)
        self._prefixes = {
            field: [pattern for pattern in patterns if pattern.endswith("*")]
            for field, patterns in self._patterns.items()
        }

    def why(self, field: str, value: str) -> str | None:
        """What names it, in words. None if nothing does."""
        if not (patterns := self._patterns.get(field)):
            return None
        wider = (patterns[its] for its in self._prefixes[field] if covers(its, value))
        return patterns.get(value) or next(wider, None)


def _records(value: object) -> Iterator[Struct]:
    if isinstance(value, Struct):
        yield value
        value = astuple(value)
    if isinstance(value, Mapping):
        value = [*value.values()]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _records(item)


def _named_by(record: Struct) -> Iterator[tuple[str, str, str]]:
    by = "a meter's filter" if isinstance(record, Meter) else "a price, a discount or a credit"
    for wanted in (getattr(record, "where", {}), *getattr(record, "unless", ())):
        for field, patterns in wanted.items():
            yield from ((field, pattern, f"{by} names it") for pattern in patterns)
    if isinstance(record, Meter):
        for field in (name for tree in record.trees for name in formula.fields(tree)):
            yield field, _EVERY, "a meter computes with that field"
        for field, default in record.default.items():
            yield field, names.comparable(default), "it is a meter's default"
    elif isinstance(record, Multiplier) and record.by:
        for value in record.times.keys() - {ANY_OTHER}:
            yield record.by, value, "a multiplier names it"
    elif isinstance(record, RateCard):
        for field in record.dimensions:
            yield field, _EVERY, f"the rate card {record.name} prices by that field"
