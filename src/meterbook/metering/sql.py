"""A meter as DuckDB expressions over the text of an event's fields.

SQL takes the plain cases. Whatever it leaves null, `core.formula` decides.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from meterbook.catalog.model import Meter
from meterbook.catalog.values import Filter
from meterbook.core import formula
from meterbook.core.formula import Formula, field_path
from meterbook.metering import formula_sql
from meterbook.metering.queries import FilteredOut
from meterbook.metering.text_sql import comparable, literal

# Stands for a field that an event has only in another spelling. It is no number.
MISSPELLED = "spelled another way"
TOO_LONG = "(too long)"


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

    def dimension(self, name: str) -> str:
        """A derived one is null if SQL cannot be sure of it, and else empty if it has no value."""
        derivation = self.meter.derivations.get(name)
        text = formula_sql.text(derivation, self.text) if derivation else self._comparable(name)
        fields = formula.fields(derivation) if derivation else [name]
        if too_long := " OR ".join(filter(None, map(self._too_long, fields))):
            return f"CASE WHEN {too_long} THEN {literal(TOO_LONG)} ELSE {text} END"
        return text

    def inputs(self, expression: Formula) -> dict[object, str]:
        """All that a formula reads of an event."""
        return {
            **{name: self.text(name) for name in formula.fields(expression)},
            **{call: formula_sql.clock(call) for call in formula.clocks(expression)},
        }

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
        meter, expression = self.meter, self.meter.expression
        if expression is None:
            return "1"
        if meter.value_is_text:
            return self._comparable(str(expression))
        number = formula_sql.number(expression, self.text)
        return f"CASE WHEN {number} >= 0 THEN {number} END" if meter.refuses_negative else number

    def _matches(self, wanted: Filter) -> str:
        tests = [
            f"coalesce({self._comparable(name)}, '') IN ({', '.join(map(literal, values))})"
            if values
            else "false"
            for name, values in wanted.items()
        ]
        return f"({' AND '.join(tests) or 'true'})"
