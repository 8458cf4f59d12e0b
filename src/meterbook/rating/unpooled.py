"""One price, where a parent and its children each have their own tiers, allowance, or both."""

from collections.abc import Callable, Collection, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from meterbook.accounts.account import Pooled
from meterbook.catalog.tiers import TierUse
from meterbook.core.decimals import ZERO, minus, total, trimmed

# A quantity before each slice, and after the last. Of a level, only the last counts.
Running = list[Decimal]
Cost = tuple[Fraction, Sequence[TierUse]]


class OwnCharge(NamedTuple):
    amount: Fraction
    tiers: Sequence[TierUse]
    included: Decimal  # as much of an allowance as they used


def charges_apart(
    unpooled: Collection[Pooled],
    used: Mapping[str | None, Running],
    beyond_allowance: Callable[[Running], Running],
    cost: Callable[[Running, Running], Cost],
    place: int | None,
) -> dict[str | None, OwnCharge]:
    """`cost` takes what is billable and what was used. `place` is the slice's; None for a level."""
    together = _together(used)
    if "allowances" in unpooled:
        billable = {customer: beyond_allowance(own) for customer, own in used.items()}
    else:
        whole = beyond_allowance(together)
        billable = {customer: _part_of(whole, own, together) for customer, own in used.items()}
    if "tiers" in unpooled:
        costs = {customer: cost(billable[customer], own) for customer, own in used.items()}
    else:
        costs = _shared(cost(_together(billable), together), billable, place)
    return {
        customer: OwnCharge(*costs[customer], minus(own[-1], billable[customer][-1]))
        for customer, own in used.items()
    }


def _together(quantities: Mapping[str | None, Running]) -> Running:
    return [*map(total, zip(*quantities.values(), strict=True))]


def _part_of(billable: Running, own: Running, together: Running) -> Running:
    """A pooled allowance goes to each in proportion to their usage."""
    steps = zip(billable, own[-len(billable) :], together[-len(billable) :], strict=True)
    return [
        trimmed(Fraction(paid) * Fraction(part) / Fraction(whole)) if whole else ZERO
        for paid, part, whole in steps
    ]


def _shared(
    cost: Cost, billable: Mapping[str | None, Running], place: int | None
) -> dict[str | None, Cost]:
    """By what each adds to the billable quantity. The tiers are noted once, with the first."""
    added = {
        customer: Fraction(own[-1] if place is None else minus(own[place + 1], own[place]))
        for customer, own in billable.items()
    }
    weights = added if sum(added.values()) else dict.fromkeys(added, Fraction(1))
    (amount, tiers), whole = cost, sum(weights.values())
    return {
        customer: (amount * weight / whole, () if n else tiers)
        for n, (customer, weight) in enumerate(weights.items())
    }
