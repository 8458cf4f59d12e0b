"""A meter as SQL expressions over the text of an event's fields."""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal

from meterbook import decimals, names
from meterbook.catalog.model import Filter, Meter
from meterbook.formula import Formula, field_path
from meterbook.metering.jobs import Standing

# Stands for a field that an event has only in another spelling. It is no number.
MISSPELLED = "spelled another way"
NUMBER = f"DECIMAL(38, {decimals.PLACES})"

# A value for each aggregation that has one, and the time of the latest.
AGGREGATES = {
    "sum": "sum(value), 0",
    "avg": "sum(value), 0",
    "max": "max(value), 0",
    "min": "min(value), 0",
    "latest": "(max((occurred_at, value)) FILTER (value IS NOT NULL))[2],"
    " max(occurred_at) FILTER (value IS NOT NULL)",
}

# SQL takes the plain cases. Whatever it leaves null, `formula.evaluate` decides exactly.
_PLAIN_NUMBER = r"-?[0-9]{1,18}(\.[0-9]{1,12})?"
_FINEST_SCALE = 24


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def comparable(text: str) -> str:
    """`names.comparable`, for stored events."""
    return f"""CASE
        WHEN {text} IN ('True', 'TRUE', 'False', 'FALSE') THEN lower({text})
        WHEN starts_with({text}, '-0') AND regexp_full_match({text}, {literal(names.NEGATIVE_ZERO)})
            THEN '0'
        WHEN ends_with({text}, '0') AND contains({text}, '.')
            AND regexp_full_match({text}, {literal(names.FRACTION_PATTERN)})
            THEN rtrim(rtrim({text}, '0'), '.')
        ELSE nfc_normalize({text}) END"""


def standing(rehearsed_from: int) -> str:
    """An event's `Standing`, given its job's bounds."""
    origin = "coalesce(corrects, seq)"
    waived = f"""w.after < {origin} AND {origin} <= w.through
        AND NOT list_contains(w.spared, {origin})
        AND (backfill OR w.age_cut IS NULL OR {origin} <= w.age_cut)"""
    return f"""CASE
        WHEN seq > {rehearsed_from} THEN {Standing.STAGED}
        WHEN {origin} > age_cut AND NOT backfill AND NOT list_contains(ageless, seq)
            THEN {Standing.TOO_OLD}
        WHEN waivers IS NULL OR list_contains(moved_in, seq) THEN {Standing.BILLABLE}
        WHEN len(list_filter(waivers, lambda w: {waived})) > 0 THEN {Standing.WAIVED}
        ELSE {Standing.BILLABLE} END"""


def measured(standing: str) -> str:
    """Whether its job measures an event. Staged events are there only when they are wanted."""
    return f"({standing} <= up_to OR {standing} = {Standing.STAGED})"


class Fields:
    """The fields that some meters read, each as a text column that is null when it is empty."""

    def __init__(self, meters: Sequence[Meter]) -> None:
        wanted = dict.fromkeys(name for meter in meters for name in meter.fields)
        self._columns = {name: f"f{place}" for place, name in enumerate(wanted)}
        self._defaulted = {
            name for one in meters for name in one.number_fields if name in one.default
        }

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


def _misspelled(key: str) -> str:
    """So that a default of 0 for `tokens` cannot hide an event's `Tokens`."""
    letters = "[-_ .]*".join(re.findall(r"[^\W_]", key)) or "\\b\\B"
    loosely, exactly = literal(f'(?i)"[-_ .]*{letters}[-_ .]*":'), literal(f'{key}":')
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

    def reads(self) -> str:
        """Whether the meter reads an event."""
        tests = [f"type = {literal(self.meter.event)}", self._matches(self.meter.where)]
        return " AND ".join([*tests, *(f"NOT {self._matches(one)}" for one in self.meter.unless)])

    def dimensions(self) -> list[str]:
        return [comparable(self.text(name)) for name in self.meter.dimensions]

    def value(self) -> str:
        """An event's value; null if it is unreadable, or if SQL cannot be sure of it."""
        expression = self.meter.expression
        if expression is None:
            return "1"
        if not self.meter.number_fields and isinstance(expression, str):
            return comparable(self.text(expression))
        number, scale = self._number(expression)
        if scale > _FINEST_SCALE:
            return f"CAST(NULL AS {NUMBER})"
        if not isinstance(expression, str):
            rounded = f"TRY(CAST({number} AS {NUMBER}))"
            number = f"CASE WHEN abs({rounded}) < {decimals.LIMIT} THEN {rounded} END"
        # Every field is tested first: least() and greatest() would skip a missing one.
        plain = [
            f"regexp_full_match({self.text(name)}, {literal(_PLAIN_NUMBER)})"
            for name in self.meter.value_fields
        ]
        return f"CASE WHEN {' AND '.join(plain) or 'true'} THEN {number} END"

    def _matches(self, wanted: Filter) -> str:
        tests = [
            f"coalesce({comparable(self.text(name))}, '') IN ({', '.join(map(literal, values))})"
            if values
            else "false"
            for name, values in wanted.items()
        ]
        return f"({' AND '.join(tests) or 'true'})"

    def _number(self, formula: Formula) -> tuple[str, int]:
        """An expression, and the decimal places that it needs in order to be exact."""
        if isinstance(formula, Decimal):
            places = len(format(formula, "f").partition(".")[2])
            return f"CAST('{formula:f}' AS DECIMAL(38, {places}))", places
        if isinstance(formula, str):
            return f"CAST({self.text(formula)} AS {NUMBER})", decimals.PLACES
        operands, scales = zip(*map(self._number, formula.operands), strict=True)
        if formula.name == "*":
            return f"({operands[0]} * {operands[1]})", sum(scales)
        # One type for all, or DuckDB would settle on one with fewer places and round.
        scale = max(scales)
        alike = [f"CAST({one} AS DECIMAL(38, {scale}))" for one in operands]
        if formula.name in ("+", "-"):
            return f"({alike[0]} {formula.name} {alike[1]})", scale
        return f"{'least' if formula.name == 'min' else 'greatest'}({', '.join(alike)})", scale
