"""Formulas over an event's fields: their tree, and their exact result."""

import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

from msgspec import Struct

from meterbook.core import decimals, names
from meterbook.core.errors import quoted

CLOCKS = ("time", "weekday")
COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **COMPARISONS,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "not": operator.not_,
    "min": min,
    "max": max,
    "ceil": lambda number: Fraction(math.ceil(number)),
    "floor": lambda number: Fraction(math.floor(number)),
    "round": lambda number, places: Fraction(decimals.round_half_up(number, int(places))),
    "lower": str.lower,
    "left": lambda text, length: text[: int(length)],
    "spelled": lambda number: decimals.plain(decimals.trimmed(_as_reading(number))),
}


class Text(Struct, frozen=True):
    value: str


class Operation(Struct, frozen=True):
    """An operator or a function. The one named "text" reads its field as text."""

    name: str
    operands: tuple["Formula", ...]


# A constant, the name of a field that is read as a number, or an operation.
Formula = Decimal | Text | str | Operation
# What a formula reads of an event: the text of each field, and the result of each of its `clocks`.
Inputs = Mapping[Any, Any]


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


def fields(formula: Formula) -> tuple[str, ...]:
    return tuple(dict.fromkeys(part for part in _parts(formula) if isinstance(part, str)))


def number_fields(formula: Formula) -> tuple[str, ...]:
    if isinstance(formula, Operation) and formula.name != "text":
        found = (name for part in formula.operands for name in number_fields(part))
        return tuple(dict.fromkeys(found))
    return (formula,) if isinstance(formula, str) else ()


def clocks(formula: Formula) -> list[Operation]:
    """Its calls that read when the event happened."""
    calls = (part for part in _parts(formula) if isinstance(part, Operation))
    return list(dict.fromkeys(call for call in calls if call.name in CLOCKS))


def _parts(formula: Formula) -> Iterator[Formula]:
    yield formula
    for operand in formula.operands if isinstance(formula, Operation) else ():
        yield from _parts(operand)


def labels(formula: Formula) -> tuple[str, ...] | None:
    """All the texts that it can give; None if those depend on the event."""
    if isinstance(formula, Operation) and formula.name == "if":
        then, otherwise = map(labels, formula.operands[1:])
        return then and otherwise and tuple(dict.fromkeys([*then, *otherwise]))
    return (formula.value,) if isinstance(formula, Text) else None


def is_text(formula: Formula) -> bool:
    if not isinstance(formula, Operation):
        return isinstance(formula, Text)
    if formula.name == "if":
        return is_text(formula.operands[1])
    return formula.name in ("text", "spelled", "lower", "left")


def evaluate(formula: Formula, inputs: Inputs) -> Decimal:
    """The exact result for one event. A ValueError says why the event is unreadable."""
    return _as_reading(_compute(formula, inputs))


def evaluate_text(formula: Formula, inputs: Inputs) -> str:
    return str(_compute(formula, inputs))


def _as_reading(number: Fraction) -> Decimal:
    if (reading := decimals.as_reading(decimals.round_half_up(number, decimals.PLACES))) is None:
        raise ValueError("the formula's result is 10^18 or more in size")
    return reading


def _compute(formula: Formula, inputs: Inputs) -> Any:
    if isinstance(formula, Decimal):
        return Fraction(formula)
    if isinstance(formula, Text):
        return formula.value
    if isinstance(formula, str):
        return Fraction(_number_in(formula, inputs[formula]))
    first, *rest = formula.operands
    if formula.name == "text":
        return names.comparable(inputs[first] or "")
    if formula.name in CLOCKS:
        return Fraction(inputs[formula])
    # What a condition rules out is not read, so it may be missing.
    if formula.name == "if":
        return _compute(rest[0] if _compute(first, inputs) else rest[1], inputs)
    operands = (_compute(operand, inputs) for operand in formula.operands)
    if formula.name in ("and", "or"):
        return (all if formula.name == "and" else any)(operands)
    try:
        return _OPERATIONS[formula.name](*operands)
    except ZeroDivisionError:
        raise ValueError("the formula divides by zero") from None


def _number_in(field: str, text: str | None) -> Decimal:
    if text is None:
        raise ValueError(f"the field {field} is missing")
    if (number := decimals.parse(text)) is None:
        raise ValueError(f"the field {field} is {quoted(text)}, which is not a number")
    if (reading := decimals.as_reading(number)) is None:
        raise ValueError(f"the field {field} is 10^18 or more in size")
    return reading
