from decimal import Decimal
from fractions import Fraction
from math import ceil

from meterbook.catalog.price_models.base import PriceModel
from meterbook.core.decimals import ZERO
from meterbook.core.display import shown


class Package(PriceModel):
    description = "`price` for each package of `size` units that is begun"
    required_keys = ("price", "size")

    def charge(self, quantity: Decimal) -> Fraction:
        packages = ceil(Fraction(max(ZERO, quantity)) / Fraction(self.keys.size))
        return packages * Fraction(self.keys.price)

    @property
    def per(self) -> Decimal:
        return self.keys.size

    @classmethod
    def price_words(cls, price: str, per: Decimal | None) -> str:
        return f"{price} per pack of {shown(per)}"
