"""Takes divisions by constants out of a formula, so that a sum can divide once, at the end.

Otherwise each event's third would be rounded, and three of them would not make a whole.
"""

from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from math import lcm

from meterbook.core.decimals import trimmed
from meterbook.core.formula import Formula, Operation


@lru_cache(maxsize=4_096)
def without_divisor(formula: Formula) -> tuple[Formula, int]:
    """A formula whose result is so many times this one's."""
    if not isinstance(formula, Operation):
        return formula, 1
    name, (first, *rest) = formula.name, formula.operands
    if name == "/" and isinstance(rest[0], Decimal):
        (dividend, divisor), by = without_divisor(first), Fraction(rest[0])
        if trimmed(1 / by) == 1 / by:  # it is as good as a product, and keeps large values small
            return Operation(name, (dividend, rest[0])), divisor
        return _times(dividend, by.denominator), divisor * by.numerator
    if name == "*":
        (left, its), (right, other) = map(without_divisor, formula.operands)
        return Operation(name, (left, right)), its * other
    if name in ("+", "-", "min", "max", "if"):
        condition, parts = ((first,), rest) if name == "if" else ((), [first, *rest])
        divided = [without_divisor(part) for part in parts]
        common = lcm(*(divisor for _, divisor in divided))
        alike = (_times(part, common // divisor) for part, divisor in divided)
        return Operation(name, (*condition, *alike)), common
    return formula, 1


def _times(formula: Formula, factor: int) -> Formula:
    return formula if factor == 1 else Operation("*", (formula, Decimal(factor)))
