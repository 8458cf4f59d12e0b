"""A meter as DuckDB expressions over the text of an event's fields.

SQL takes the plain cases. Whatever it leaves null, `Meter.value_of` decides.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

from meterbook.catalog.model import Meter
from meterbook.catalog.values import Filter
from meterbook.core import decimals, names
from meterbook.core.formula import Formula, field_path
from meterbook.metering.queries import FilteredOut

# Stands for a field that an event has only in another spelling. It is no number.
MISSPELLED = "spelled another way"
TOO_LONG = "(too long)"
NUMBER = f"DECIMAL(38, {decimals.PLACES})"


class Size(NamedTuple):
    """Of a number: its most digits before the point, and after."""

    whole: int
    places: int


# What SQL takes as a plain number in a field.
_FIELD_SIZE = Size(18, decimals.PLACES)
_PLAIN_NUMBER = rf"-?[0-9]{{1,{_FIELD_SIZE.whole}}}(\.[0-9]{{1,{_FIELD_SIZE.places}}})?"


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _is_like(text: str, pattern: str) -> str:
    return f"regexp_full_match({text}, {literal(pattern)})"


def comparable(text: str) -> str:
    """`names.comparable`, for stored events."""
    return f"""CASE
        WHEN {text} IN ('True', 'TRUE', 'False', 'FALSE') THEN lower({text})
        WHEN {text} LIKE '-0%' AND {_is_like(text, names.NEGATIVE_ZERO)} THEN '0'
        WHEN {text} LIKE '%0' AND {text} LIKE '%.%' AND {_is_like(text, names.FRACTION_PATTERN)}
            THEN rtrim(rtrim({text}, '0'), '.')
        ELSE nfc_normalize({text}) END"""


class Fields:
    """The fields that some meters read, each as a text column that is null when it is empty."""

    def __init__(self, meters: Sequence[Meter]) -> None:
        wanted = dict.fromkeys(name for meter in meters for name in meter.fields)
        self._columns = {name: f"f{place}" for place, name in enumerate(wanted)}
        self._defaulted = {
            name for meter in meters for name in meter.number_fields if name in meter.default
        }

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __getitem__(self, name: str) -> str:
        return self._columns[name]

    def added_to(self, events: str) -> str:
        """A query for the events with these columns in place of `data`."""
        if not self._columns:
            return f"FROM {events}"
        pointers: list[str] = []
        columns = ["* EXCLUDE (data, found)"]
        for name, column in self._columns.items():
            path = field_path(name)
            # A table has no nesting, so there a dotted name is one column's header.
            ways = dict.fromkeys([_pointer(path), _pointer([".".join(path)])])
            text = ", ".join(f"found[{n}]" for n, _ in enumerate(ways, len(pointers) + 1))
            text += f", {_misspelled(path[-1])}" * (name in self._defaulted)
            pointers += ways
            columns.append(f"nullif(trim(coalesce({text})), '') AS {column}")
        found = f"json_extract_string(data, [{', '.join(pointers)}])"
        return f"SELECT {', '.join(columns)} FROM (SELECT *, {found} AS found FROM {events})"


def any_spelling(key: str) -> str:
    letters = "[-_ .]*".join(re.findall(r"[^\W_]", key)) or "\\b\\B"
    return f"[-_ .]*{letters}[-_ .]*"


def _misspelled(key: str) -> str:
    """So that a default of 0 for `tokens` cannot hide an event's `Tokens`."""
    loosely, exactly = literal(f'(?i)"{any_spelling(key)}":'), literal(f'{key}":')
    other = f"regexp_matches(data, {loosely}) AND NOT contains(data, {exactly})"
    return f"CASE WHEN {other} THEN {literal(MISSPELLED)} END"


def _pointer(path: Iterable[str]) -> str:
    return literal("".join("/" + key.replace("~", "~0").replace("/", "~1") for key in path))


class _Inexact(Exception):
    pass


class MeterSql:
    def __init__(self, meter: Meter, fields: Fields) -> None:
        self.meter, self._fields = meter, fields

    def text(self, field: str) -> str:
        column, default = self._fields[field], self.meter.default.get(field)
        return column if default is None else f"coalesce({column}, {literal(default)})"

    def _comparable(self, field: str) -> str:
        return comparable(self.text(field))

    def reads(self) -> str:
        """Whether the meter reads an event."""
        tests = [f"type = {literal(self.meter.event)}", self._matches(self.meter.where)]
        tests += (f"NOT {self._matches(excluded)}" for excluded in self.meter.unless)
        for other in self.meter.meters if isinstance(self.meter, FilteredOut) else ():
            tests.append(f"NOT ({MeterSql(other, self._fields).reads()})")
        return " AND ".join(tests)

    def dimensions(self) -> list[str]:
        return [
            f"CASE WHEN {too_long} THEN {literal(TOO_LONG)} ELSE {self._comparable(name)} END"
            if (too_long := self._too_long(name))
            else self._comparable(name)
            for name in self.meter.dimensions
        ]

    def _too_long(self, field: str) -> str | None:
        longest = self.meter.longest_text
        return None if longest is None else f"char_length({self.text(field)}) > {longest}"

    def unless_too_long(self, value: str) -> str:
        """The value, or null for an event that has more text than the meter may keep."""
        tests = list(filter(None, map(self._too_long, self.meter.text_fields)))
        if not tests or isinstance(self.meter, FilteredOut):  # which must count every event
            return value
        return f"CASE WHEN NOT coalesce({' OR '.join(tests)}, false) THEN {value} END"

    def value(self) -> str:
        """An event's value; null if it is unreadable, or if SQL cannot be sure of it."""
        return self.unless_too_long(self._plain_value() or f"CAST(NULL AS {NUMBER})")

    def _plain_value(self) -> str | None:
        """None if SQL could never be sure of it."""
        expression = self.meter.expression
        if expression is None:
            return "1"
        if not self.meter.number_fields and isinstance(expression, str):
            return self._comparable(expression)
        try:
            number, _ = _number(expression, self.text)
        except _Inexact:
            return None
        if not isinstance(expression, str):
            rounded = f"TRY(CAST({number} AS {NUMBER}))"
            number = f"CASE WHEN abs({rounded}) < {decimals.LIMIT} THEN {rounded} END"
        if self.meter.refuses_negative:
            number = f"CASE WHEN {number} >= 0 THEN {number} END"
        # Every field is tested first: least() and greatest() would skip a missing one.
        plain = (_is_like(self.text(field), _PLAIN_NUMBER) for field in self.meter.value_fields)
        return f"CASE WHEN {' AND '.join(plain) or 'true'} THEN {number} END"

    def _matches(self, wanted: Filter) -> str:
        tests = [
            f"coalesce({self._comparable(name)}, '') IN ({', '.join(map(literal, values))})"
            if values
            else "false"
            for name, values in wanted.items()
        ]
        return f"({' AND '.join(tests) or 'true'})"


def _number(formula: Formula, text_of: Callable[[str], str]) -> tuple[str, Size]:
    """An expression, and the size that it needs in order to be exact."""
    if isinstance(formula, Decimal):
        whole, _, places = f"{formula:f}".partition(".")
        size = Size(len(whole), len(places))
        return _cast(f"'{formula:f}'", size), size
    if isinstance(formula, str):
        return _cast(text_of(formula), _FIELD_SIZE), _FIELD_SIZE
    operands, sizes = zip(*(_number(operand, text_of) for operand in formula.operands), strict=True)
    wholes, scales = zip(*sizes, strict=True)
    if formula.name == "*":
        size = Size(sum(wholes) + 1, sum(scales))
        return _cast(f"{operands[0]} * {operands[1]}", size), size
    # One type for all, or DuckDB would settle on one with fewer places and round.
    size = Size(max(wholes), max(scales))
    alike = [_cast(operand, size) for operand in operands]
    if formula.name in ("+", "-"):
        size = Size(size.whole + 1, size.places)
        return _cast(f"{alike[0]} {formula.name} {alike[1]}", size), size
    return f"{'least' if formula.name == 'min' else 'greatest'}({', '.join(alike)})", size


def _cast(number: str, size: Size) -> str:
    if size.places > 2 * decimals.PLACES:
        raise _Inexact
    return f"CAST({number} AS DECIMAL(38, {size.places}))"
