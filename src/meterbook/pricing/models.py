"""The four price models."""

from decimal import Decimal
from fractions import Fraction
from math import ceil

from meterbook.catalog.model import Price
from meterbook.decimals import ZERO, minus
from meterbook.pricing.lines import TierUse


def charge(price: Price, quantity: Decimal) -> Fraction:
    """What a quantity costs, before rounding."""
    billable = _billable(price, quantity)
    if price.model == "unit":
        return Fraction(billable) * Fraction(price.price) / Fraction(price.per)
    if price.model == "package":
        return ceil(Fraction(billable) / Fraction(price.size)) * Fraction(price.price)
    return sum(
        (
            Fraction(use.quantity) * Fraction(use.unit_price) / Fraction(price.per)
            + Fraction(use.flat)
            for use in tiers_used(price, quantity)
        ),
        Fraction(),
    )


def tiers_used(price: Price, quantity: Decimal) -> list[TierUse]:
    """The tiers that a quantity pays for. The first is entered even at 0."""
    billable, below, used = _billable(price, quantity), ZERO, list[TierUse]()
    for tier in price.tiers:
        if tier.up_to is None or billable <= tier.up_to:
            if price.model == "volume":
                return [TierUse(tier.up_to, billable, tier.price, tier.flat)]
            return [*used, TierUse(tier.up_to, minus(billable, below), tier.price, tier.flat)]
        used.append(TierUse(tier.up_to, minus(tier.up_to, below), tier.price, tier.flat))
        below = tier.up_to
    return used


def _billable(price: Price, quantity: Decimal) -> Decimal:
    if price.included is not None:
        return max(ZERO, minus(quantity, price.included))
    return quantity if price.model == "unit" else max(ZERO, quantity)
