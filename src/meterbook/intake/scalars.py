"""Reads the names and the data of one event."""

import re
from decimal import Decimal
from typing import Any

from meterbook import codec, names
from meterbook.errors import quoted
from meterbook.event import DEEPEST_NESTING, LARGEST_EVENT, MOST_FIELDS
from meterbook.intake.faults import BadRow

_ROUNDED_BY_A_SPREADSHEET = re.compile(r"[0-9][.,][0-9]+E\+[0-9]+").fullmatch
_EXACT_IN_A_DOUBLE = 1 << 53


def name_from(value: object, field: str, longest: int = names.LONGEST_NAME) -> str:
    """An id, a customer or a type. It may be blank."""
    if isinstance(value, str):
        if "E+" in value and _ROUNDED_BY_A_SPREADSHEET(value):
            raise _rounded(value, field)
    elif value is None:
        return ""
    elif isinstance(value, float | Decimal):
        if not -_EXACT_IN_A_DOUBLE < value < _EXACT_IN_A_DOUBLE:
            raise _rounded(value, field)
        value = names.comparable(Decimal(str(value)))
    elif isinstance(value, bool | dict | list):
        raise BadRow(f"{field}: must be text or a number, not {quoted(value)}", f"bad {field}")
    try:
        return names.clean(str(value), longest)
    except ValueError as error:
        raise BadRow(f"{field}: {error}", f"bad {field}") from None


def _rounded(value: object, field: str) -> BadRow:
    # Different ids would be taken for one, and all but the first dropped as repeats.
    problem = f"{field}: {quoted(value)} has lost digits; export the column as text"
    return BadRow(problem, f"rounded {field}")


def encoded(data: dict[str, Any]) -> bytes:
    try:
        text = codec.encode_sorted(data)
    except RecursionError:
        raise too_deep() from None
    except (TypeError, ValueError) as error:
        raise BadRow(f"data: cannot be stored as JSON: {error}", "bad data") from None
    if len(text) > LARGEST_EVENT:
        raise too_large()
    # Most events are too short to be past either limit.
    if len(text) > 2 * MOST_FIELDS or text.count(b"{") + text.count(b"[") > DEEPEST_NESTING:
        _check_shape(data)
    return text


def _check_shape(data: dict[str, Any]) -> None:
    level: list[Any] = [data]
    fields = 0
    for _ in range(DEEPEST_NESTING):
        fields += sum(len(one) for one in level if isinstance(one, dict))
        inner = (item for one in level for item in (one.values() if isinstance(one, dict) else one))
        level = [item for item in inner if isinstance(item, dict | list)]
    if level:
        raise too_deep()
    if fields > MOST_FIELDS:
        raise BadRow(f"data: has more than {MOST_FIELDS:,} fields", "too wide")


def too_deep(content: str | None = None) -> BadRow:
    return BadRow(f"data: nests more than {DEEPEST_NESTING} deep", "too deep", content=content)


def too_large(content: str | None = None) -> BadRow:
    return BadRow(
        f"the event is larger than {LARGEST_EVENT >> 20} MiB", "too large", content=content
    )
