from decimal import Decimal
from fractions import Fraction

from meterbook.catalog.price_models.base import PriceModel


class Unit(PriceModel):
    description = "`price` for every `per` units; a negative quantity gives a credit"
    required_keys = ("price",)
    optional_keys = ("per",)
    is_proportional = True

    def charge(self, quantity: Decimal) -> Fraction:
        return Fraction(quantity) * Fraction(self.keys.price) / Fraction(self.keys.per)
