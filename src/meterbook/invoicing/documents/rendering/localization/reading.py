"""Reads the engine's English back into phrases and their values."""

import re
from collections.abc import Mapping
from functools import cache

from msgspec import Struct

from meterbook.invoicing.documents.rendering.localization.phrases import PLACEHOLDER, RULES
from meterbook.invoicing.documents.rendering.localization.values import KINDS, Days, Value
from meterbook.rating.lines import Line

_MAY_BE_BILLED_AHEAD = ("fee", "usage", "discount")
_DEEPEST = 50  # each member of a list is a level, and the stack must hold them


class Phrase(Struct, frozen=True):
    msgid: str
    values: Mapping[str, "Value | Phrase"]


def read(text: str, rule: str, line_rule: str = "", depth: int = 0) -> Phrase | None:
    """None if the rule has no such phrase. `line_rule` is what `{line}` stands for."""
    for msgid in RULES.get(rule, ()):
        if match := _pattern(msgid).fullmatch(text):
            values = {
                name: value
                for name, part in match.groupdict().items()
                if (value := _value(part, line_rule if name == "line" else name, depth)) is not None
            }
            if len(values) == len(match.groupdict()):
                return Phrase(msgid, values)
    return None


def read_item(line: Line) -> Phrase | None:
    """A line has only the phrases of its kind, so a one-off called "Monthly fee" keeps its name."""
    ref = line.reference
    # Only with a number in its ref can a line of usage name a multiplier or an override.
    rule = "rate" if ref.kind == "usage" and ref.number is not None else ref.kind
    if line.kind in _MAY_BE_BILLED_AHEAD:
        return read(line.item, "less_advance", rule)
    return read(line.item, rule)


def days_of(period: str) -> Days | None:
    """The days of a period, from its name."""
    values = phrase.values.values() if (phrase := read(period, "period")) else ()
    return next((value for value in values if isinstance(value, Days)), None)


def _value(text: str, name: str, depth: int) -> Value | Phrase | None:
    if name not in KINDS:
        return read(text, name, depth=depth + 1) if depth < _DEEPEST else text
    try:
        return KINDS[name][1](text)
    except ValueError:  # such as 31 February, in a user's text
        return None


@cache
def _pattern(msgid: str) -> re.Pattern[str]:
    return re.compile(_expression(msgid, ()), re.DOTALL)


def _expression(msgid: str, within: tuple[str, ...]) -> str:
    """Only the outermost placeholders capture. What each captures is then read by itself."""

    def slot(name: str) -> str:
        if name in KINDS:
            inner = KINDS[name][0]
        elif name == "line" or name in within:
            inner = ".+"
        else:
            inner = "|".join(_expression(other, (*within, name)) for other in RULES[name])
            inner = ".+" if "{text}" in RULES[name] else inner  # the same, with less backtracking
        return f"(?:{inner})" if within else f"(?P<{name}>{inner})"

    parts = PLACEHOLDER.split(msgid)
    return "".join(slot(part) if n % 2 else re.escape(part) for n, part in enumerate(parts))
