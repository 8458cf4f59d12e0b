"""The tiers of a price, and the part of a quantity that each one prices."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise

from msgspec import Struct

from meterbook.catalog import values
from meterbook.catalog.section import Section
from meterbook.core.decimals import ZERO, minus, total, trimmed


class Tier(Struct, frozen=True):
    up_to: Decimal | None
    price: Decimal
    flat: Decimal


class TierUse(Struct, frozen=True, gc=False):
    """The part of a line's quantity that one tier priced."""

    up_to: Decimal | None
    quantity: Decimal
    unit_price: Decimal
    flat: Decimal


def read_tiers(price: Section) -> tuple[Tier, ...]:
    sections, tiers = list(price.listed_tables("tiers")), []
    for section in sections:
        if section is sections[-1]:
            section.forbid(["up_to"], "the last tier must have no bound, or usage could pass it")
        elif "up_to" not in section:
            section.complain("up_to", "is required on every tier but the last")
        if "price" not in section and "flat" not in section:
            section.complain("price", "a tier needs a price, a flat amount or both")
        given = section.given(up_to=values.amount, price=values.amount, flat=values.amount)
        tiers.append(Tier(**{"up_to": None, "price": ZERO, "flat": ZERO, **given}))
        section.finish()
    bounds = [tier.up_to for tier in tiers if tier.up_to is not None]
    if any(low >= high for low, high in pairwise(bounds)):
        price.complain("tiers", "each up_to is cumulative, so it must exceed the one before")
    return tuple(tiers)


def cost_of(uses: Iterable[TierUse], per: Decimal) -> Fraction:
    """`per` is the number of units that each tier's price is for."""
    costs = (
        Fraction(use.quantity) * Fraction(use.unit_price) / Fraction(per) + Fraction(use.flat)
        for use in uses
    )
    return sum(costs, Fraction())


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


def summed(uses: Iterable[TierUse]) -> list[TierUse]:
    """One for each tier, where several customers have each gone through them."""
    found: dict[Decimal | None, TierUse] = {}
    for use in uses:
        so_far = found.get(use.up_to) or TierUse(use.up_to, ZERO, use.unit_price, ZERO)
        quantity, flat = total([so_far.quantity, use.quantity]), total([so_far.flat, use.flat])
        found[use.up_to] = TierUse(use.up_to, trimmed(quantity), use.unit_price, flat)
    return sorted(found.values(), key=lambda use: (use.up_to is None, use.up_to))
