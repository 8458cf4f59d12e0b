"""Values as a person reads them, in a terminal, a page or a document."""

from collections.abc import Mapping, Sequence
from datetime import date, datetime
from decimal import Decimal


def shown(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S}Z"
    if isinstance(value, Decimal):
        return f"{value:,f}"
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {shown(its)}" for key, its in value.items()) + " }"
    if isinstance(value, list | tuple):
        return ", ".join(map(shown, value))
    return f"{value:,}" if isinstance(value, int) else str(value)


def day(when: date) -> str:
    return f"{when.day} {when:%B %Y}"


def counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'' if number == 1 else 's'}"


def some(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (
        f" and {len(names) - most:,} more" if len(names) > most else ""
    )


def named(dimensions: Mapping[str, str | None]) -> str:
    return ", ".join(f"{name}: {value or '(none)'}" for name, value in dimensions.items())
