"""The kinds of value in a catalog. Each reader raises a ValueError that says what is wanted."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import date, datetime, timedelta, tzinfo
from decimal import Decimal
from typing import Any, get_args

from meterbook.core import codec, decimals, formula, instants, names
from meterbook.core.errors import did_you_mean, quoted

# Each field must have one of its values.
Filter = dict[str, tuple[str, ...]]

_MOST_PLACES = 30
_OPERATOR = re.compile(r"(?i)\.(\$\w+|[<>=!]+|[gl]te?|[gln]e|n?eq|like|regex|contains|between)$")
_NOT_A_PREFIX = re.compile(r"^(?!<[^<>]*>$)[<>=≤≥≠!]|^[0-9][0-9.,_]*\+$|\*.|\|")
_NOT_PLAIN_TEXT = re.compile(
    r"""
      ^(?!<[^<>]*>$) [<>=≤≥≠~^!]    # >5, != ok; but <unknown> is a label
    | ^[0-9][0-9.,_]*\+$           # 200000+
    | [*|]                          # gpt-*, a|b
    | ^%. | [^0-9 ]%$ | .\$$        # %mini, gpt%, mini$; but 10% is a label
    | \[\^?\w-\w | \\[dws]\b        # [0-9], \d
    | ^-?[0-9.]*[0-9]\ *\.\.+[=<]?\ *-?[0-9.]*$    # 1..5
    """,
    re.VERBOSE,
)


def text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError("must be text")
    if "\0" in str(value):
        raise ValueError("holds a NUL character")
    return str(value)


def lines(value: object) -> str:
    return "\n".join(map(text, value)) if isinstance(value, list | tuple) else text(value)


def name(value: object) -> str:
    if not (cleaned := names.clean(text(value))):
        raise ValueError("must not be blank")
    return cleaned


def names_by_name(value: object) -> dict[str, str]:
    if not isinstance(value, dict):
        raise ValueError('must be a table, such as { tokens = "account_id" }')
    return {name(key): name(item) for key, item in by_field(value)}


def folder(value: object) -> str:
    place = text(value).rstrip("/")
    # Servers, commands and Flink each run in a folder of their own.
    if not re.fullmatch(r"([A-Za-z]:)?[/\\].+|s3://[a-z0-9][^\s?#@]+", place):
        raise ValueError('must be an absolute path, or an address such as "s3://bucket/archive"')
    return place


def flag(value: object) -> bool:
    spelled = str(value).lower()
    if spelled not in ("true", "false"):
        raise ValueError("must be true or false")
    return spelled == "true"


def amount(value: object) -> Decimal:
    """Money or a quantity: a number, or a number in quotes. It is never negative."""
    number = decimals.parse(str(value)) if isinstance(value, str | int | Decimal) else None
    if number is None:
        raise ValueError(f'{quoted(value)} is not an exact number; write one like 49 or "0.50"')
    if number < 0:
        raise ValueError("must not be negative")
    if number >= decimals.LIMIT or number != decimals.round_half_up(number, _MOST_PLACES):
        raise ValueError(f"must be below 10^18, with at most {_MOST_PLACES} decimal places")
    return Decimal(decimals.plain(number.copy_abs()))


def positive(value: object) -> Decimal:
    if not (number := amount(value)):
        raise ValueError("must be greater than 0")
    return number


def amounts(value: object) -> tuple[Decimal, ...]:
    return tuple(sorted(set(map(positive, one_or_many(value)))))


def whole(least: int, most: int) -> Callable[[object], int]:
    def read(value: object) -> int:
        number = amount(value)
        if number != int(number) or not least <= number <= most:
            raise ValueError(f"must be a whole number from {least} to {most:,}")
        return int(number)

    return read


def percent(value: object) -> Decimal:
    spelled = str(value).strip()
    if not spelled.endswith("%") and decimals.parse(spelled) != 0:
        # 0.2 could be a fifth or a five-hundredth.
        raise ValueError(f'{quoted(value)} needs its percent sign, as in "20%"')
    return amount(spelled.removesuffix("%"))


def written_percent(number: Decimal | None) -> str | None:
    """As `percent` reads it."""
    return None if number is None else f"{decimals.plain(number)}%"


def portion(value: object) -> Decimal:
    if (number := percent(value)) > 100:
        raise ValueError("must be at most 100%")
    return number


def duration(value: object) -> timedelta:
    return instants.parse_duration(str(value))


def when(value: object) -> datetime:
    return instants.as_written(value if isinstance(value, date) else str(value))


def instant_in(zone: tzinfo) -> Callable[[object], datetime]:
    """A reader that takes a time with no offset to be in that zone."""
    return lambda value: instants.in_zone(when(value), zone)


def zone(value: object) -> str:
    return instants.zone_named(text(value)).key


def choice(options: object) -> Callable[[object], Any]:
    """A reader for one of a Literal's values."""
    allowed = get_args(options)

    def read(value: object) -> Any:
        if value not in allowed:
            hint = did_you_mean(str(value), allowed)
            raise ValueError(f"{quoted(value)} is not one of {', '.join(allowed)}{hint}")
        return value

    return read


def one_of(known: Collection[str], what: str) -> Callable[[object], str]:
    def read(value: object) -> str:
        if (given := name(value)) not in known:
            raise ValueError(f"there is no {what} {quoted(given)}{did_you_mean(given, known)}")
        return given

    return read


def some_of(known: Collection[str], what: str) -> Callable[[object], tuple[str, ...]]:
    def read(value: object) -> tuple[str, ...]:
        if not (found := tuple(dict.fromkeys(map(one_of(known, what), one_or_many(value))))):
            raise ValueError(f"lists no {what}")
        return found

    return read


def names_listed(value: object) -> tuple[str, ...]:
    return tuple(map(name, one_or_many(value)))


def field(value: object) -> str:
    return formula.field_name(name(value))


def fields(value: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(field, one_or_many(value))))


def field_filter(value: object) -> Filter:
    for key, _ in by_field(value):
        if _OPERATOR.search(key) and isinstance(value, Mapping) and key not in value:
            raise ValueError(
                f"{key} looks like a comparison, but a filter only lists whole values. If events"
                f" have this very field, put its whole name in quotes: {codec.encode(key)}"
            )
    wanted = {
        key: tuple(dict.fromkeys(map(_filter_value, one_or_many(item))))
        for key, item in by_field(value)
    }
    if empty := [key for key, options in wanted.items() if not options]:
        raise ValueError(f"{empty[0]} lists no value")
    return wanted


def prefix_filter(value: object) -> Filter:
    """As `field_filter`, but a value that ends in a star is a prefix."""
    wanted = {
        key: tuple(sorted({*map(pattern, one_or_many(item))})) for key, item in by_field(value)
    }
    if empty := [key for key, options in wanted.items() if not options]:
        raise ValueError(f"{empty[0]} lists no value")
    return dict(sorted(wanted.items()))


def pattern(value: object) -> str:
    if _NOT_A_PREFIX.search(text := label(value)):
        raise ValueError(
            f"{quoted(text)} looks like a comparison or a pattern. Give a whole value, or a prefix"
            " that ends in a star; for a range, derive a dimension in the meter"
        )
    return text


def field_filters(value: object) -> tuple[Filter, ...]:
    return tuple(filter(None, map(field_filter, one_or_many(value))))


def field_defaults(value: object) -> dict[str, str]:
    return {key: label(item) for key, item in by_field(value)}


def one_or_many(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]


def by_field(value: object, parent: str = "") -> Iterator[tuple[str, object]]:
    if not isinstance(value, Mapping):
        raise ValueError("must be a table, as in { field = value }")
    for key, item in value.items():
        if isinstance(item, Mapping):  # TOML reads a.b = 1 as a nested table
            yield from by_field(item, f"{parent}{key}.")
        else:
            yield field(parent + key), item


def looks_like_a_test(text: str) -> bool:
    """Whether a filter's value reads as a comparison or a pattern, which filters do not have."""
    return bool(_NOT_PLAIN_TEXT.search(text))


def _filter_value(value: object) -> str:
    if isinstance(value, Mapping) and value.keys() == {"label"}:
        return label(value["label"])
    if looks_like_a_test(text := label(value)):
        raise ValueError(
            f"{quoted(text)} looks like a comparison or a pattern, but a filter only lists whole"
            f" values. If events hold this very text, write [{{ label = {codec.encode(text)} }}]"
        )
    return text


def label(value: object) -> str:
    if not isinstance(value, str | int | Decimal) or "\0" in str(value):
        raise ValueError(f"{quoted(value)} must be text, a number, true or false")
    return names.comparable(value)
