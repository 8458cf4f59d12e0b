"""Exact numbers. Nothing here touches a float or the caller's decimal context."""

import re
from collections.abc import Iterable, Mapping
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import reduce
from typing import TypeVar

K = TypeVar("K")

# Wide enough that adding and multiplying never round. Never divide in it: use a Fraction.
EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN, rounding=ROUND_HALF_UP)

PLACES = 12
LIMIT = 10**18
ZERO = Decimal(0)

_STEP = Decimal(f"1e-{PLACES}")
_LONGEST = 400
_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]{1,4})?")


def parse(text: str) -> Decimal | None:
    """The number that `text` spells. Unlike `Decimal`, it takes no `1_000`, `NaN` or `Infinity`."""
    text = text.strip()
    return Decimal(text) if len(text) <= _LONGEST and _NUMBER.fullmatch(text) else None


def as_reading(number: Decimal) -> Decimal | None:
    """A field's value or a formula's result at 12 places, or None if it is too large."""
    if not -LIMIT < number < LIMIT:
        return None
    rounded = number.quantize(_STEP, context=EXACT)
    return rounded if -LIMIT < rounded < LIMIT else None


def round_half_up(number: Fraction | Decimal, places: int) -> Decimal:
    """Round away from zero at the half, and never give a negative zero."""
    numerator, denominator = number.as_integer_ratio()
    units = (2 * abs(numerator) * 10**places + denominator) // (2 * denominator)
    return Decimal(units if numerator >= 0 else -units).scaleb(-places, EXACT)


def trimmed(number: Fraction | Decimal) -> Decimal:
    """A quantity as people write it: no trailing zeros, at most 12 places."""
    if (whole := int(number)) == number:
        return Decimal(whole)
    return Decimal(plain(round_half_up(number, PLACES).normalize(EXACT)))


def plain(number: Decimal) -> str:
    """The number without an exponent, unless that would take hundreds of zeros."""
    text = EXACT.to_sci_string(number)  # several times quicker than `format`
    return format(number, "f") if "E" in text and abs(number.adjusted()) < _LONGEST // 4 else text


def total(numbers: Iterable[Decimal], start: Decimal = ZERO) -> Decimal:
    return reduce(EXACT.add, numbers, start)


def minus(left: Decimal, right: Decimal) -> Decimal:
    return EXACT.subtract(left, right)


def summed(*tables: Mapping[K, Decimal]) -> dict[K, Decimal]:
    """Key by key."""
    sums: dict[K, Decimal] = {}
    for table in tables:
        for key, amount in table.items():
            sums[key] = total([amount], sums.get(key, ZERO))
    return sums


def negated(table: Mapping[K, Decimal]) -> dict[K, Decimal]:
    return {key: minus(ZERO, amount) for key, amount in table.items()}
