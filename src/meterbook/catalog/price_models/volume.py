from decimal import Decimal
from fractions import Fraction

from meterbook.catalog.price_models.base import PriceModel
from meterbook.catalog.tiers import TierUse, cost_of
from meterbook.core.decimals import ZERO


class Volume(PriceModel):
    description = "the one of the `tiers` that holds the quantity prices all of it"
    required_keys = ("tiers",)
    optional_keys = ("per",)
    reprices_earlier_usage = True

    def charge(self, quantity: Decimal) -> Fraction:
        return cost_of(self.tiers_used(quantity), self.keys.per)

    def tiers_used(self, quantity: Decimal) -> list[TierUse]:
        billable = max(ZERO, quantity)
        for tier in self.keys.tiers:
            if tier.up_to is None or billable <= tier.up_to:
                return [TierUse(tier.up_to, billable, tier.price, tier.flat)]
        return []
