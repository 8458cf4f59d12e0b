"""Formulas over an event's fields: `+ - *`, `min`, `max`, constants and field names."""

import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import lru_cache, reduce
from typing import Any

from msgspec import Struct

from meterbook.core import decimals
from meterbook.core.decimals import EXACT
from meterbook.core.errors import quoted

_LONGEST = 2_000
_DEEPEST = 32
_MOST_TERMS = 100
_PART = r"(?:`[^`]+`|[^\W\d]\w*)"
_TOKEN = re.compile(
    r"\s*(?:(?P<number>(?:[0-9][0-9_]*(?:\.[0-9]+)?|\.[0-9]+)(?:[eE][+-]?[0-9]{1,2})?)"
    rf"|(?P<field>{_PART}(?:\.(?:{_PART}|[0-9]+))*)|(?P<symbol>\S))"
)
_OPERATIONS: dict[str, Callable[[Decimal, Decimal], Decimal]] = {
    "+": EXACT.add,
    "-": EXACT.subtract,
    "*": EXACT.multiply,
    "min": EXACT.min,
    "max": EXACT.max,
}


class Operation(Struct, frozen=True):
    name: str
    operands: tuple["Formula", ...]


# A constant, a field's name, or an operation.
Formula = Decimal | str | Operation


def field_path(name: str) -> tuple[str, ...]:
    """The keys that lead to a field: dots nest, except inside backticks."""
    if not re.fullmatch(r"(?:`[^`]+`|[^`.]+)(?:\.(?:`[^`]+`|[^`.]+))*", name):
        raise ValueError(f"{quoted(name)} is not a field name; put an odd name in `backticks`")
    return tuple(part.strip("`") for part in re.findall(r"`[^`]+`|[^`.]+", name))


def field_name(written: str) -> str:
    """The one spelling of a field's name: backticks only where a key holds a dot."""
    return ".".join(f"`{key}`" if "." in key else key for key in field_path(written))


def field_value(data: Mapping[str, Any], header: str) -> Any:
    """A field of decoded data, by the header that it would have in a table."""
    value: Any = data
    for key in header.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return data.get(header, value)


@lru_cache(maxsize=4_096)
def parse(text: str) -> Formula:
    if len(text) > _LONGEST:
        raise ValueError(f"a formula is at most {_LONGEST:,} characters")
    parser = _Parser(text)
    formula = parser.sum(depth=0)
    parser.expect("")
    return formula


def fields(formula: Formula) -> tuple[str, ...]:
    if isinstance(formula, Operation):
        return tuple(dict.fromkeys(name for part in formula.operands for name in fields(part)))
    return (formula,) if isinstance(formula, str) else ()


def evaluate(formula: Formula, texts: Mapping[str, str | None]) -> Decimal:
    """The exact result for one event's fields. A ValueError says why the event is unreadable."""
    result = decimals.as_reading(_compute(formula, texts))
    if result is None:
        raise ValueError("the formula's result is 10^18 or more in size")
    return result


def _compute(formula: Formula, texts: Mapping[str, str | None]) -> Decimal:
    if isinstance(formula, Decimal):
        return formula
    if isinstance(formula, Operation):
        operands = (_compute(operand, texts) for operand in formula.operands)
        return reduce(_OPERATIONS[formula.name], operands)
    text = texts[formula]
    if text is None:
        raise ValueError(f"the field {formula} is missing")
    if (number := decimals.parse(text)) is None:
        raise ValueError(f"the field {formula} is {quoted(text)}, which is not a number")
    if (reading := decimals.as_reading(number)) is None:
        raise ValueError(f"the field {formula} is 10^18 or more in size")
    return reading


class _Parser:
    def __init__(self, text: str) -> None:
        found = [(m.lastgroup or "", m.group().strip()) for m in _TOKEN.finditer(text.rstrip())]
        self._tokens = [("end", ""), *reversed(found)]
        self._terms = 0

    def sum(self, depth: int) -> Formula:
        formula = self._product(depth)
        while sign := self._take("+", "-"):
            formula = Operation(sign, (formula, self._product(depth)))
        return formula

    def expect(self, symbol: str) -> None:
        found = self._tokens[-1][1]
        if found == "/":
            raise ValueError("formulas do not divide; multiply by a constant, or use a price's per")
        if found != symbol:
            raise ValueError(f"expected {_shown(symbol)} but found {_shown(found)}")
        self._tokens.pop()

    def _product(self, depth: int) -> Formula:
        formula = self._term(depth)
        while self._take("*"):
            formula = Operation("*", (formula, self._term(depth)))
        return formula

    def _term(self, depth: int) -> Formula:
        self._terms += 1
        if depth > _DEEPEST or self._terms > _MOST_TERMS:
            raise ValueError(f"a formula has at most {_MOST_TERMS} terms, {_DEEPEST} deep")
        if self._take("-"):
            return Operation("-", (decimals.ZERO, self._term(depth + 1)))
        if self._take("("):
            inner = self.sum(depth + 1)
            self.expect(")")
            return inner
        kind, text = self._tokens.pop()
        if kind == "number":
            return Decimal(text.replace("_", ""))
        if kind != "field":
            raise ValueError(f"expected a number or a field but found {_shown(text)}")
        return self._call(text, depth + 1) if self._take("(") else field_name(text)

    def _call(self, name: str, depth: int) -> Formula:
        if name not in ("min", "max"):
            raise ValueError(f"{quoted(name)} is not a function; there are min and max")
        operands = [self.sum(depth)]
        while self._take(","):
            operands.append(self.sum(depth))
        self.expect(")")
        if len(operands) < 2:
            raise ValueError(f"{name} needs at least two values")
        return Operation(name, tuple(operands))

    def _take(self, *symbols: str) -> str | None:
        kind, text = self._tokens[-1]
        return self._tokens.pop()[1] if kind == "symbol" and text in symbols else None


def _shown(token: str) -> str:
    return quoted(token) if token else "the end"
