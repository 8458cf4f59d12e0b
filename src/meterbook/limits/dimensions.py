"""What the dimensions in a check say of the usage to come."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import product
from math import prod
from zoneinfo import ZoneInfo

from meterbook.accounts.overrides import Override
from meterbook.catalog.model import Meter, Plan
from meterbook.core import formula
from meterbook.core.errors import Refused, did_you_mean, quoted
from meterbook.rating.routing import price_of

_MOST_TRIED = 2_000  # combinations of the dimensions that were left out


def dimensions_of(name: str, meter: Meter, given: Mapping[str, str]) -> dict[str, str]:
    """As the meter would read them from an event with these fields."""
    read = {its: formula.fields(tree) for its, tree in meter.derivations.items()}
    known = {*meter.dimensions, *(field for its in read.values() for field in its)}
    for odd in (its for its in given if its not in known):
        hint = did_you_mean(odd, known)
        raise Refused(f"the meter {name} has no dimension {quoted(odd)}{hint}")
    found = {its: given[its] for its in meter.dimensions if its in given}
    for its, tree in meter.derivations.items():
        if read[its] and given.keys() >= {*read[its]} and not formula.clocks(tree):
            with suppress(ValueError):
                found[its] = formula.evaluate_text(tree, {**given})
    return found


def lacks_price(
    name: str,
    meter: Meter,
    given: Mapping[str, str],
    plan: Plan,
    overrides: Sequence[Override],
    at: datetime,
    zone: ZoneInfo,
) -> bool:
    """Whatever the dimensions that were left out turn out to be."""
    possible = [
        [given[its] or None] if its in given else [None, *_named(its, name, plan, overrides)]
        for its in meter.dimensions
    ]
    return prod(map(len, possible)) <= _MOST_TRIED and not any(
        price_of(plan, overrides, name, meter.named(values), at, zone)
        for values in product(*possible)
    )


def _named(
    dimension: str, meter: str, plan: Plan, overrides: Sequence[Override]
) -> Collection[str]:
    """The values that some price or factor is for. A prefix is matched by its own text."""
    filters = [*(its.where for its in plan.prices), *(its.where for its in overrides)]
    found = {value for where in filters for value in where.get(dimension, ())}
    found.update(value for its in plan.multipliers if its.by == dimension for value in its.times)
    for card in plan.rate_cards:
        if meter in card.per and dimension in card.dimensions:
            found |= card.table.values[card.dimensions.index(dimension)]
    return found
