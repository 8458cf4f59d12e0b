from decimal import Decimal
from fractions import Fraction

from meterbook.catalog.price_models.base import PriceModel
from meterbook.catalog.tiers import TierUse, cost_of
from meterbook.core.decimals import ZERO, minus


class Graduated(PriceModel):
    description = "each of the `tiers` prices the part of the quantity that is inside it"
    required_keys = ("tiers",)
    optional_keys = ("per",)

    def charge(self, quantity: Decimal) -> Fraction:
        return cost_of(self.tiers_used(quantity), self.keys.per)

    def tiers_used(self, quantity: Decimal) -> list[TierUse]:
        """The first tier is entered even at 0."""
        billable, below, used = max(ZERO, quantity), ZERO, list[TierUse]()
        for tier in self.keys.tiers:
            if tier.up_to is None or billable <= tier.up_to:
                return [*used, TierUse(tier.up_to, minus(billable, below), tier.price, tier.flat)]
            used.append(TierUse(tier.up_to, minus(tier.up_to, below), tier.price, tier.flat))
            below = tier.up_to
        return used
