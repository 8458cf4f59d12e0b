"""Which price, multipliers and override apply to some usage."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

from naive.arithmetic import percent
from naive.terms import OVERRIDE_PER, Override, Price

PER = {"unit": 3, "package": 5, "volume": 1, "graduated": 2}


def cost(price, q):
    """The prices that `histories.PRICES` writes, each times its scale."""
    per = price.per or PER[price.model]
    if price.model == "unit":
        return price.scale * Fraction(q, per)
    q = max(q, 0)
    if price.model == "package":
        return price.scale * 4 * math.ceil(Fraction(q, per))
    if price.model == "volume" and price.has_own_tiers:
        return price.scale * (Fraction(q * 4, per) + 3 if q <= 3 else Fraction(q, per) + 1)
    if price.model == "volume":
        return price.scale * (q * 2 + 1 if q <= 20 else q)
    beyond = 1 + Fraction(q - 3, per) if q > 3 else 0
    return price.scale * (3 + min(q, 3) * Fraction(4, per) + beyond)


def matches(where, values):
    values = dict(values)
    return all(
        (values.get(name) or "").startswith(wanted[:-1])
        if wanted.endswith("*")
        else values.get(name) == wanted
        for name, wanted in where
    )


def specificity(where):
    """Enough where one of any two that overlap lies inside the other, as the catalog demands."""
    return sum(len(wanted) if wanted.endswith("*") else 100 for _, wanted in where)


@dataclass(frozen=True)
class Rate:
    """How one line is priced."""

    price: Price  # before any override
    origin: tuple  # the card and its row or override; nothing for a plan's own price
    multipliers: tuple  # each with its factor
    override: Override | None

    @property
    def factor(self):
        discount = self.override.discount if self.override else 0
        return percent(math.prod(factor for _, factor in self.multipliers), 100 - discount)

    @property
    def agreed(self):
        """The price after the override, which keeps the allowance."""
        price, override = self.price, self.override
        if not override or override.discount:
            return price
        if override.price and price.model == "package":
            return replace(price, scale=Fraction(override.price, 4))
        per = OVERRIDE_PER
        if override.price:
            return replace(price, model="unit", scale=override.price, per=per)
        model = "volume" if price.model == "volume" else "graduated"
        return replace(price, model=model, scale=override.tiers, per=per, has_own_tiers=True)


def price_changes(rows):
    """The rows, without those that only repeat a price."""
    last, changes = {}, []
    for row in sorted(rows, key=lambda row: row.since):
        if last.get((row.meter, row.where)) != row.price:
            changes.append(row)
        last[row.meter, row.where] = row.price
    return changes


def dates_of(plan, meters):
    rows = (row for card in plan.cards for row in price_changes(card.rows))
    return {row.since for row in rows if row.meter in meters}


def row_for(card, meter, values, at):
    rows = [
        row
        for row in price_changes(row for row in card.rows if row.meter == meter)
        if row.since <= at and matches(row.where, values)
    ]
    return max(rows, key=lambda row: (specificity(row.where), row.since), default=None)


def override_for(overrides, meter, values):
    return max(
        (
            override
            for override in overrides
            if override.meter in (None, meter) and matches(override.where, values)
        ),
        key=lambda override: (specificity(override.where), bool(override.meter), override.since),
        default=None,
    )


def factors(multipliers, meter, values):
    """Those other than 1. A value that a table lacks has the factor None."""
    found = []
    for multiplier in multipliers:
        if multiplier.meter in (None, meter) and matches(multiplier.where, values):
            factor = multiplier.times
            if multiplier.by:
                table, value = dict(multiplier.times), dict(values).get(multiplier.by)
                value = value if value in table else "*"
                multiplier, factor = (multiplier, value), table.get(value)
            found += [(multiplier, factor)] * (factor != 1)
    return tuple(found)


def rate_for(plan, overrides, meter, values, at):
    """None if that usage is unpriced."""
    override, multipliers = override_for(overrides, meter, values), plan.multipliers_for(meter)
    price, origin = plan.price_for(meter, dict(values).get("size")), ()
    if not price:
        cards = [card for card in plan.cards if meter in card.meters]
        rows = [(card, row) for card in cards if (row := row_for(card, meter, values, at))]
        if override and not override.discount:
            card = rows[0][0] if rows else next(iter(cards), None)
            price = Price(meter, "unit", 0, is_listed=True)
            origin = card and card.name, override
        elif rows:
            card, row = rows[0]
            price, origin = (
                Price(meter, "unit", row.price, per=card.per, is_listed=True),
                (card.name, row),
            )
        else:
            return None
    applied = factors(multipliers, meter, values)
    if any(factor is None for _, factor in applied):
        return None
    return Rate(price, origin, applied, override)
