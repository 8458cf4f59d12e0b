"""Lines and terms as they would be with an erasure's stand-ins.

Documents keep the values that they were issued with, so they are compared in this form.
"""

from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import asdict, replace
from sqlalchemy import Connection

from meterbook.accounts.terms import Level, Terms
from meterbook.core.decimals import ZERO, total, trimmed
from meterbook.events import erasures
from meterbook.rating.lines import OTHERS, DimensionUse, Line

T = TypeVar("T")
# From a field and its value. None if that has not been erased.
StandInFor = Callable[[str, str], str | None]
ByPayer = Mapping[str, StandInFor]


def by_payer(tx: Connection) -> ByPayer:
    merged = erasures.merged(erasures.load(tx), "payers")
    return {payer: erasure.stand_in_for for payer, erasure in merged.items()}


def with_stand_ins(record: T, stand_in_for: StandInFor | None) -> T:
    """For any record that holds lines or terms, however deep."""

    def walk(value: Any) -> Any:
        if isinstance(value, Line):
            return replace(value, breakdown=_breakdown(value, shown)) if value.breakdown else value
        if isinstance(value, Terms):
            return replace(value, levels=_levels(value, shown)) if value.levels else value
        if isinstance(value, Struct):
            fields = asdict(value)
            new = {name: walk(item) for name, item in fields.items()}
            return value if new == fields else replace(value, **new)
        return type(value)(map(walk, value)) if type(value) in (tuple, list) else value

    def shown(field: str, value: str | None) -> str | None:
        return (value and stand_in_for and stand_in_for(field, value)) or value

    return walk(record) if stand_in_for else record


def erased_values_in(record: object, stand_in_for: StandInFor) -> dict[str, dict[str, str]]:
    """By field, each with its stand-in."""
    found: dict[str, dict[str, str]] = {}

    def note(field: str, value: str) -> None:
        if (stand_in := stand_in_for(field, value)) and stand_in != value:
            found.setdefault(field, {})[value] = stand_in

    with_stand_ins(record, note)
    return found


_Shown = Callable[[str, str | None], str | None]


def _breakdown(line: Line, shown: _Shown) -> tuple[DimensionUse, ...]:
    fields = line.breakdown[0].dimensions
    if not line.has_whole_breakdown:  # values decide between equal rows which of them are left out
        return (DimensionUse(dict.fromkeys(fields, OTHERS), line.quantity or ZERO),)
    # Two children's usage may have had one value, of which only one child's was erased.
    sums: dict[tuple[tuple[str, str | None], ...], Decimal] = {}
    for use in line.breakdown:
        key = tuple((field, shown(field, value)) for field, value in use.dimensions.items())
        sums[key] = total([use.quantity], sums.get(key, ZERO))
    in_order = sorted(sums, key=lambda key: [value or "" for _, value in key])
    return tuple(DimensionUse(dict(key), trimmed(sums[key])) for key in in_order if sums[key])


def _levels(terms: Terms, shown: _Shown) -> tuple[Level, ...]:
    def changed(level: Level) -> Level:
        fields = terms.meters[level.meter].dimensions
        own, child = level.dimensions[: len(fields)], level.dimensions[len(fields) :]
        return replace(level, dimensions=(*map(shown, fields, own), *child))

    def as_the_log_gives(level: Level) -> Any:
        is_a_childs = len(level.dimensions) > len(terms.meters[level.meter].dimensions)
        series = [(value is None, value) for value in level.dimensions]
        return meters.index(level.meter), is_a_childs, series, level.since

    meters = [*dict.fromkeys(level.meter for level in terms.levels)]
    return tuple(sorted(map(changed, terms.levels), key=as_the_log_gives))
