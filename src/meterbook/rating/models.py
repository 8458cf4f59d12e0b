"""The four price models."""

from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from math import ceil

from meterbook.catalog.model import Price
from meterbook.core.decimals import ZERO, minus, trimmed
from meterbook.rating.lines import TierUse


def charge(price: Price, quantity: Decimal) -> Fraction:
    """What a quantity costs, before rounding. Any allowance has already been taken off it."""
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
    return quantity if price.model == "unit" else max(ZERO, quantity)


def tiers_added(before: Sequence[TierUse], after: Sequence[TierUse]) -> list[TierUse]:
    """What each tier gained or lost. A flat amount shows where a tier was entered or left."""
    old, new = {use.up_to: use for use in before}, {use.up_to: use for use in after}
    changes = []
    for bound, use in {**old, **new}.items():
        unused = TierUse(bound, ZERO, use.unit_price, ZERO)
        was, now = old.get(bound, unused), new.get(bound, unused)
        quantity, flat = trimmed(minus(now.quantity, was.quantity)), minus(now.flat, was.flat)
        if quantity or flat:
            changes.append(TierUse(bound, quantity, use.unit_price, flat))
    return changes
