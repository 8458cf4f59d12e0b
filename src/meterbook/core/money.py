"""Currencies, and the one place where an amount is rounded."""

from collections.abc import Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import TypeVar

import iso4217
from msgspec import Struct

from meterbook.core import decimals
from meterbook.core.errors import quoted

K = TypeVar("K")


class Currency(Struct, frozen=True):
    code: str
    places: int  # frozen with each invoice, since ISO 4217 is revised

    @classmethod
    def of(cls, code: str) -> "Currency":
        try:
            places = iso4217.Currency(code.upper()).exponent
        except ValueError:
            places = None
        if places is None:
            raise ValueError(f"{quoted(code)} is not an ISO 4217 currency, such as USD or JPY")
        return cls(code.upper(), places)

    def round(self, amount: Fraction | Decimal) -> Decimal:
        return decimals.round_half_up(amount, self.places)

    def total(self, amounts: Iterable[Decimal]) -> Decimal:
        return self.round(decimals.total(amounts))

    def allocate(
        self, amount: Decimal, weights: Mapping[K, Decimal | Fraction]
    ) -> dict[K, Decimal]:
        """In proportion to the weights, in parts that add up to the amount."""
        whole = sum(Fraction(weight) for weight in weights.values())
        parts, reached, given = {}, Fraction(), decimals.ZERO
        for key, weight in weights.items():
            reached += Fraction(weight)
            so_far = self.round(Fraction(amount) * reached / whole)
            parts[key], given = decimals.minus(so_far, given), so_far
        return parts

    def minor(self, amount: Decimal) -> int:
        return int(self.round(amount).scaleb(self.places, decimals.EXACT))

    def from_minor_units(self, units: int) -> Decimal:
        return self.round(Fraction(units, 10**self.places))


def percent_of(amount: Decimal, percent: Decimal) -> Fraction:
    return Fraction(amount) * Fraction(percent) / 100
