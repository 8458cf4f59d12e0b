"""A formula as a DuckDB expression that is exact, or else null."""

from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from meterbook.core import decimals, formula
from meterbook.core.formula import CLOCKS, COMPARISONS, Formula, Operation, Text
from meterbook.metering.text_sql import comparable, is_like, literal

NUMBER = f"DECIMAL(38, {decimals.PLACES})"

_PLAIN_NUMBER = rf"-?[0-9]{{1,18}}(\.[0-9]{{1,{decimals.PLACES}}})?"
_MOST_PLACES = 2 * decimals.PLACES
_LONGEST = 100_000  # a division repeats its operands, so nested ones grow fast
# What each way of rounding adds to a quotient that was cut toward zero.
_ROUNDINGS = {
    "ceil": "CASE WHEN sign({0} % {1}) * sign({1}) > 0 THEN 1 ELSE 0 END",
    "floor": "CASE WHEN sign({0} % {1}) * sign({1}) < 0 THEN -1 ELSE 0 END",
    "round": "({0} % {1}) * 2 // {1}",
}


class _Number(NamedTuple):
    sql: str
    places: int


class _Inexact(Exception):
    pass


def clock(call: Operation) -> str:
    """The minute of the day, or the day of the week, at which an event happened."""
    (zone,) = call.operands
    local = "make_timestamp(occurred_at)"
    if isinstance(zone, Text) and zone.value != "UTC":
        local = f"timezone({literal(zone.value)}, timezone('UTC', {local}))"
    return (
        f"isodow({local})" if call.name == "weekday" else f"(60 * hour({local}) + minute({local}))"
    )


def number(tree: Formula, text_of: Callable[[str], str]) -> str:
    compiler = _Compiler(text_of)
    return compiler.guarded(tree, compiler.reading, NUMBER)


def text(tree: Formula, text_of: Callable[[str], str]) -> str:
    compiler = _Compiler(text_of)
    return compiler.guarded(tree, compiler.text, "VARCHAR")


class _Compiler:
    def __init__(self, text_of: Callable[[str], str]) -> None:
        self._text_of, self._guards = text_of, list[str]()

    def guarded(self, tree: Formula, compile_it: Callable[[Formula], str], sql_type: str) -> str:
        # Every field is tested first: least() would skip a null, and a CASE would take it as false.
        self._guards += (
            is_like(self._text_of(name), _PLAIN_NUMBER) for name in formula.number_fields(tree)
        )
        try:
            sql = compile_it(tree)
        except _Inexact:
            return f"CAST(NULL AS {sql_type})"
        if not isinstance(tree, str):
            sql = f"TRY({sql})"  # an overflow, or a division by zero
        return f"CASE WHEN {' AND '.join(self._guards) or 'true'} THEN {sql} END"

    def reading(self, tree: Formula) -> str:
        """At 12 places. A result that is too large overflows the narrower type."""
        if isinstance(tree, str):
            return self._number(tree).sql
        rounded = self._rounded("round", tree, decimals.PLACES).sql
        return f"CAST(CAST({rounded} AS DECIMAL(30, {decimals.PLACES})) AS {NUMBER})"

    def text(self, tree: Formula) -> str:
        if isinstance(tree, Text):
            return literal(tree.value)
        if not isinstance(tree, Operation):
            raise TypeError(tree)
        first, *rest = tree.operands
        if tree.name == "text":
            return f"coalesce({comparable(self._text_of(str(first)))}, '')"
        if tree.name == "spelled":
            return comparable(f"CAST({self.reading(first)} AS VARCHAR)")
        if tree.name == "if":
            return self._choice(first, *map(self.text, rest))
        inner = self.text(first)
        if tree.name == "left":
            return f"left({inner}, {int(str(rest[0]))})"
        # Beyond ASCII, DuckDB and Python differ on what lower case is.
        self._guards += (
            f"coalesce(strlen({column}) = length({column}), true)"
            for column in map(self._text_of, formula.fields(first))
        )
        return f"lower({inner})"

    def _choice(self, condition: Formula, then: str, otherwise: str) -> str:
        return f"CASE WHEN {self._condition(condition)} THEN {then} ELSE {otherwise} END"

    def _condition(self, tree: Formula) -> str:
        if not isinstance(tree, Operation):
            raise TypeError(tree)
        if tree.name == "if":
            return self._choice(tree.operands[0], *map(self._condition, tree.operands[1:]))
        if tree.name == "not":
            return f"(NOT {self._condition(tree.operands[0])})"
        if tree.name not in COMPARISONS:
            sides = [*map(self._condition, tree.operands)]
        elif formula.is_text(tree.operands[0]):
            sides = [*map(self.text, tree.operands)]
        else:
            sides = self._alike(*tree.operands)[0]
        return f"({sides[0]} {tree.name} {sides[1]})"

    def _number(self, tree: Formula) -> _Number:
        if isinstance(tree, Decimal):
            return _cast(f"'{tree:f}'", len(f"{tree:f}".partition(".")[2]))
        if not isinstance(tree, Operation):
            return _cast(self._text_of(str(tree)), decimals.PLACES)
        first, *rest = tree.operands
        if tree.name in CLOCKS:
            return _cast(clock(tree), 0)
        if tree.name in _ROUNDINGS:
            return self._rounded(tree.name, first, int(str(rest[0])) if rest else 0)
        if tree.name == "/":
            return self._number(Operation("*", (first, _reciprocal(rest[0]))))
        if tree.name == "*":
            left, right = map(self._number, tree.operands)
            return _cast(f"{left.sql} * {right.sql}", left.places + right.places)
        if tree.name == "if":
            branches, places = self._alike(*rest)
            return _cast(self._choice(first, *branches), places)
        alike, places = self._alike(*tree.operands)
        if tree.name in ("+", "-"):
            return _cast(f"{alike[0]} {tree.name} {alike[1]}", places)
        return _cast(f"{'least' if tree.name == 'min' else 'greatest'}({', '.join(alike)})", places)

    def _alike(self, *trees: Formula) -> tuple[list[str], int]:
        """In one type, or DuckDB would settle on one with fewer places and round."""
        numbers = [*map(self._number, trees)]
        places = max(number.places for number in numbers)
        return [_cast(number.sql, places).sql for number in numbers], places

    def _rounded(self, how: str, tree: Formula, places: int) -> _Number:
        if not (isinstance(tree, Operation) and tree.name == "/"):
            exact = self._number(tree).sql
            return _cast(
                f"round({exact}, {places})" if how == "round" else f"{how}({exact})", places
            )
        # DuckDB's `/` gives a float, so a quotient is worked out in whole numbers.
        dividend, divisor = map(self._number, tree.operands)
        shift = places + divisor.places - dividend.places
        sides = _digits(dividend, shift), _digits(divisor, -shift)
        quotient = _cast(f"{sides[0]} // {sides[1]} + {_ROUNDINGS[how].format(*sides)}", 0)
        step = self._number(Decimal(1).scaleb(-places, decimals.EXACT))
        return _cast(f"{quotient.sql} * {step.sql}", places)


def _digits(number: _Number, zeros: int) -> str:
    """Without its point, and with more zeros."""
    digits = f"replace(CAST({number.sql} AS VARCHAR), '.', '') || '{'0' * zeros}'"
    return f"CAST({digits} AS HUGEINT)"


def _reciprocal(divisor: Formula) -> Decimal:
    if isinstance(divisor, Decimal):
        exact = 1 / Fraction(divisor)
        if (rounded := decimals.trimmed(exact)) == exact:
            return rounded
    raise _Inexact


def _cast(sql: str, places: int) -> _Number:
    if places > _MOST_PLACES or len(sql) > _LONGEST:
        raise _Inexact
    return _Number(f"CAST({sql} AS DECIMAL(38, {places}))", places)
