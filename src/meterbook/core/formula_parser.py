"""Reads a formula into its tree, and checks that numbers, text and conditions are not mixed up."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import Literal

from meterbook.core import decimals, instants, names
from meterbook.core.errors import did_you_mean, quoted
from meterbook.core.formula import CLOCKS, COMPARISONS, Formula, Operation, Text, field_name

Kind = Literal["a number", "text", "a condition"]

_LONGEST = 2_000
_DEEPEST = 32
_MOST_TERMS = 100
_PART = r"(?:`[^`]+`|[^\W\d]\w*)"
_TOKEN = re.compile(
    r"\s*(?:(?P<number>(?:[0-9][0-9_]*(?:\.[0-9]+)?|\.[0-9]+)(?:[eE][+-]?[0-9]{1,2})?)"
    rf"|(?P<field>{_PART}(?:\.(?:{_PART}|[0-9]+))*)|(?P<text>\"[^\"\0]*\"|'[^'\0]*')"
    r"|(?P<symbol>[<>=!]=|\S))"
)
# Each function as it is called, and its least and most arguments.
_FUNCTIONS = {
    "if": ("if(condition, then, otherwise)", 3, 3),
    "not": ("not(condition)", 1, 1),
    "min": ("min(a, b)", 2, _MOST_TERMS),
    "max": ("max(a, b)", 2, _MOST_TERMS),
    "ceil": ("ceil(number)", 1, 1),
    "floor": ("floor(number)", 1, 1),
    "round": ("round(number, places)", 1, 2),
    "lower": ("lower(text)", 1, 1),
    "left": ("left(text, length)", 2, 2),
    "time": ('time("Europe/London")', 1, 1),
    "weekday": ('weekday("Europe/London")', 1, 1),
}


@lru_cache(maxsize=4_096)
def parse(text: str) -> Formula:
    """A formula that gives a number."""
    return _as(_tree(text), "a number")


@lru_cache(maxsize=4_096)
def parse_dimension(text: str) -> Formula:
    """A formula that gives text. A number or a condition is spelled out."""
    tree = _tree(text)
    if (kind := _kind(tree)) == "a condition":
        return Operation("if", (_as(tree, kind), Text("true"), Text("false")))
    return Operation("spelled", (_as(tree, kind),)) if kind == "a number" else _as(tree, "text")


def _tree(text: str) -> Formula:
    if len(text) > _LONGEST:
        raise ValueError(f"a formula is at most {_LONGEST:,} characters")
    parser = _Parser(text)
    tree = parser.formula(depth=0)
    parser.expect("")
    return tree


def _kind(tree: Formula) -> Kind | None:
    """None for a field, which is read as whatever is wanted of it."""
    if not isinstance(tree, Operation):
        return None if isinstance(tree, str) else "text" if isinstance(tree, Text) else "a number"
    if tree.name == "if":
        return _kind(tree.operands[1]) or _kind(tree.operands[2])
    if tree.name in ("and", "or", "not", *COMPARISONS):
        return "a condition"
    return "text" if tree.name in ("lower", "left") else "a number"


def _as(tree: Formula, wanted: Kind) -> Formula:
    """The tree, checked, with each field marked that is read as text."""
    if (kind := _kind(tree)) not in (wanted, None):
        raise ValueError(f"expected {wanted} but found {kind}")
    if isinstance(tree, str) and wanted == "a condition":
        raise ValueError(f"{tree} is no condition; compare it, as in {tree} == true")
    if isinstance(tree, str) and wanted == "text":
        return Operation("text", (tree,))
    if not isinstance(tree, Operation) or tree.name in CLOCKS:
        return tree
    if tree.name in COMPARISONS:
        return _comparison(tree)
    first, *rest = tree.operands
    if tree.name == "if":
        return Operation("if", (_as(first, "a condition"), *(_as(part, wanted) for part in rest)))
    if tree.name in ("round", "left"):
        return Operation(tree.name, (_as(first, wanted), *rest))
    return Operation(tree.name, tuple(_as(part, wanted) for part in tree.operands))


def _comparison(tree: Operation) -> Formula:
    sides = tree.operands
    if any(isinstance(side, Operation) and side.name == "time" for side in sides):
        sides = tuple(map(_minutes, sides))
    elif tree.name in ("==", "!="):
        sides = tuple(Text(str(side)) if side in ("true", "false") else side for side in sides)
        if all(isinstance(side, str) for side in sides):
            raise ValueError(
                f'{sides[0]} and {sides[1]} are both fields. For text, write "{sides[1]}";'
                f" to compare the fields, write {sides[0]} - {sides[1]} == 0, or use lower"
            )
        if "a number" not in map(_kind, sides):
            return Operation(tree.name, tuple(_as(side, "text") for side in sides))
    return Operation(tree.name, tuple(_as(side, "a number") for side in sides))


def _minutes(side: Formula) -> Formula:
    if isinstance(side, Operation) and side.name == "time":
        return side
    clock = r"([01]?[0-9]|2[0-3]|24(?=:00)):([0-5][0-9])"
    if not (isinstance(side, Text) and (found := re.fullmatch(clock, side.value))):
        raise ValueError('compare a time with one in quotes, such as "08:30"')
    return Decimal(60 * int(found[1]) + int(found[2]))


class _Parser:
    def __init__(self, text: str) -> None:
        found = [(m.lastgroup or "", m.group().strip()) for m in _TOKEN.finditer(text.rstrip())]
        self._tokens = [("end", ""), *reversed(found)]
        self._terms = 0

    def formula(self, depth: int, binding: int = 0) -> Formula:
        """Operators that come later in the list bind tighter."""
        levels = [("or",), ("and",), ("=", *COMPARISONS), ("+", "-"), ("*", "/")]
        if binding == len(levels):
            return self._term(depth)
        tree = self.formula(depth, binding + 1)
        while operator := self._take(*levels[binding]):
            right = self.formula(depth, binding + 1)
            if operator == "/" and right == decimals.ZERO:
                raise ValueError("it divides by zero")
            tree = Operation("==" if operator == "=" else operator, (tree, right))
        return tree

    def expect(self, symbol: str) -> None:
        if (found := self._tokens.pop()[1]) != symbol:
            raise ValueError(f"expected {_shown(symbol)} but found {_shown(found)}")

    def _term(self, depth: int) -> Formula:
        self._terms += 1
        if depth > _DEEPEST or self._terms > _MOST_TERMS:
            raise ValueError(f"a formula has at most {_MOST_TERMS} terms, {_DEEPEST} deep")
        if self._take("-"):
            return Operation("-", (decimals.ZERO, self._term(depth + 1)))
        if self._take("("):
            inner = self.formula(depth + 1)
            self.expect(")")
            return inner
        kind, text = self._tokens.pop()
        if kind == "number":
            return Decimal(text.replace("_", ""))
        if kind == "text":
            return Text(names.comparable(text[1:-1]))
        if kind != "field":
            raise ValueError(f"expected a number or a field but found {_shown(text)}")
        return self._call(text, depth + 1) if self._take("(") else field_name(text)

    def _call(self, name: str, depth: int) -> Formula:
        if name not in _FUNCTIONS:
            hint = did_you_mean(name, _FUNCTIONS) or f"; there are {', '.join(_FUNCTIONS)}"
            raise ValueError(f"{quoted(name)} is not a function{hint}")
        operands = [] if self._tokens[-1][1] == ")" else [self.formula(depth)]
        while self._take(","):
            operands.append(self.formula(depth))
        self.expect(")")
        usage, least, most = _FUNCTIONS[name]
        if not least <= len(operands) <= most:
            raise ValueError(f"{name} is written {usage}")
        if name in CLOCKS:
            if not isinstance(zone := operands[0], Text):
                raise ValueError(f"{name} is written {usage}")
            operands = [Text(instants.zone_named(zone.value).key)]
        elif name in ("round", "left"):
            operands = [operands[0], _count(name, *operands[1:])]
        return Operation(name, tuple(operands))

    def _take(self, *symbols: str) -> str | None:
        return self._tokens.pop()[1] if self._tokens[-1][1] in symbols else None


def _count(function: str, given: Formula = decimals.ZERO) -> Decimal:
    most = decimals.PLACES if function == "round" else names.LONGEST_NAME
    if not (isinstance(given, Decimal) and given <= most and given == int(given)):
        raise ValueError(f"the second value of {function} must be a whole number up to {most}")
    return given


def _shown(token: str) -> str:
    return quoted(token) if token else "the end"
