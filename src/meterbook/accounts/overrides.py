"""Overrides: the prices and discounts that one subscription has agreed, in place of its plan's."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from itertools import combinations
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from meterbook.catalog import values
from meterbook.catalog.model import Meter, Plan, Price
from meterbook.catalog.multipliers import covers, matches, out_of_reach, unmarked_prefixes
from meterbook.catalog.section import Section
from meterbook.catalog.tiers import Tier, read_tiers
from meterbook.catalog.values import Filter
from meterbook.core.decimals import EXACT, ZERO, minus, plain
from meterbook.core.errors import did_you_mean, quoted
from meterbook.core.instants import EPOCH, FOREVER, rfc3339
from meterbook.core.names import is_slip_for
from meterbook.core.periods import Span


class Override(Struct, frozen=True, omit_defaults=True):
    """It has one of a price, tiers and a discount."""

    meters: tuple[str, ...] = ()  # none means all
    where: Filter = {}
    price: Decimal | None = None
    tiers: tuple[Tier, ...] = ()
    per: Decimal | None = None  # the units that the price or the tiers are for; None is 1
    discount: Decimal | None = None
    start: datetime | None = field(default=None, name="from")
    until: datetime | None = None

    def __hash__(self) -> int:
        return hash((self.meters, *self.where, self.start))

    @property
    def span(self) -> Span:
        return Span(self.start or EPOCH, self.until or FOREVER)

    @property
    def factor(self) -> Decimal:
        return minus(Decimal(1), (self.discount or ZERO).scaleb(-2, EXACT))

    def applies_to(self, meter: str, dimensions: Mapping[str, str | None]) -> bool:
        return (meter in self.meters or not self.meters) and matches(self.where, dimensions)

    def in_place_of(self, base: Price) -> Price:
        """The price keeps its allowance. A package stays one, and `per` is then its size."""
        if self.discount is not None:
            return base
        per = self.per or Decimal(1)
        if self.price is not None and base.price_model.unit_price is not None:
            return replace(base, price=self.price, per=per, size=per)
        model = "unit" if not self.tiers else base.model if base.tiers else "graduated"
        price = self.price or ZERO
        return replace(base, model=model, price=price, tiers=self.tiers, per=per, options={})

    def is_within(self, other: "Override") -> bool:
        """Whether the other takes all the usage that this one does."""
        if other.meters and not (self.meters and set(self.meters) <= set(other.meters)):
            return False
        return all(
            name in self.where
            and all(any(covers(wide, own) for wide in patterns) for own in self.where[name])
            for name, patterns in other.where.items()
        )

    def is_for_same_usage(self, other: "Override") -> bool:
        return self.is_within(other) and other.is_within(self)

    def shares_usage_with(self, other: "Override") -> bool:
        if self.meters and other.meters and set(self.meters).isdisjoint(other.meters):
            return False
        return all(
            any(covers(a, b) or covers(b, a) for a in self.where[name] for b in other.where[name])
            for name in self.where.keys() & other.where.keys()
        )

    def __str__(self) -> str:
        usage = [", ".join(self.meters) or "all usage"]
        usage += (f"{name} = {' or '.join(labels)}" for name, labels in self.where.items())
        terms = "tiers of its own" if self.tiers else f"a price of {plain(self.price or ZERO)}"
        terms += f" per {self.per:,f}" if self.per else ""
        terms = terms if self.discount is None else f"{plain(self.discount)}% off"
        dates = (("from", self.start), ("until", self.until))
        usage += (f"{word} {rfc3339(at)}" for word, at in dates if at)
        return f"{terms} for {', '.join(usage)}"


def in_force(overrides: Iterable[Override], at: datetime) -> tuple[Override, ...]:
    """Without their dates, and in order, so that usage goes to the first that applies."""
    held = [override for override in overrides if override.span.holds(at)]

    def precedence(override: Override) -> tuple[int, datetime]:
        return sum(map(override.is_within, held)), override.span.start

    ordered = sorted(held, key=precedence, reverse=True)
    return tuple(replace(override, start=None, until=None) for override in ordered)


def with_override(held: Sequence[Override], new: Override) -> tuple[Override, ...]:
    """It takes the place of one for the same usage from the same time. A repeat changes nothing."""
    same = [old for old in held if old.is_for_same_usage(new)]
    running = [old for old in same if old.span.holds(new.span.start)]
    latest = max(running, key=lambda old: old.span.start, default=None)
    if latest and replace(latest, start=new.start) == new:
        return tuple(held)
    return (*(old for old in held if not (old in same and old.start == new.start)), new)


def without_override(held: Sequence[Override], usage: Override) -> tuple[Override, ...]:
    """Those for the same usage end when `usage` starts, or go if they have not begun by then."""
    at = usage.span.start
    ended = (
        replace(old, until=min(at, old.span.end)) if old.is_for_same_usage(usage) else old
        for old in held
    )
    return tuple(override for override in ended if override.span.micros > 0)


def read_override(section: Section, instant: Callable[[object], datetime]) -> Override:
    override = Override(
        meters=tuple(sorted(section.get("meter", values.names_listed) or ())),
        tiers=read_tiers(section),
        start=section.get("from", instant),
        **section.given(
            where=values.prefix_filter,
            price=values.amount,
            per=values.positive,
            discount=values.portion,
            until=instant,
        ),
    )
    if sum(key in section for key in ("price", "tiers", "discount")) != 1:
        section.complain(None, "an override needs one of price, tiers and discount")
    elif "discount" not in section and len(override.meters) != 1:
        section.complain("meter", "a price is for one meter; name it")
    elif "tiers" in section and not override.tiers:
        section.complain("tiers", "lists no tier")
    if "discount" in section:
        section.forbid(["per"], "is for a price or tiers, and not for a discount")
    if override.span.micros <= 0:
        section.complain("until", "must be after from")
    section.finish()
    return override


def override_table(override: Override, written: Callable[[datetime | None], object]) -> Any:
    tiers = (
        {"up_to": tier.up_to, "price": tier.price, "flat": tier.flat or None}
        for tier in override.tiers
    )
    table = {
        "meter": override.meters[0] if len(override.meters) == 1 else list(override.meters),
        "where": {name: list(labels) for name, labels in override.where.items()},
        "price": None if override.price is None else plain(override.price),
        "per": override.per and plain(override.per),
        "tiers": [{k: plain(v) for k, v in tier.items() if v is not None} for tier in tiers],
        "discount": values.written_percent(override.discount),
        "from": written(override.start),
        "until": written(override.until),
    }
    return {key: value for key, value in table.items() if value}


def problems_with(
    override: Override, plans: Sequence[Plan], meters: Mapping[str, Meter]
) -> Iterator[str]:
    """`plans` are those that the subscription has, or has had."""
    priced = {name: meters[name].labels for plan in plans for name in plan.meters}
    if missing := [name for name in override.meters if name not in priced]:
        yield f"its plan prices no meter {quoted(missing[0])}{did_you_mean(missing[0], priced)}"
        return
    chosen = {name: priced[name] for name in override.meters or priced}
    yield from out_of_reach(override.where, chosen)
    if override.discount is None:
        yield from _problems_with_price(override, plans)
    yield from unmarked_prefixes(override.where, {name for plan in plans for name in plan.prefixes})
    for name, labels in override.where.items():
        known = _labels(plans, name)
        for label in (label for label in labels if not label.endswith("*") and label not in known):
            if meant := next((other for other in sorted(known) if is_slip_for(label, other)), None):
                yield (
                    f"no price is for the {name} {quoted(label)}; did you mean {quoted(meant)}?"
                    f" If not, write {quoted(label + '*')}"
                )


def _problems_with_price(override: Override, plans: Sequence[Plan]) -> Iterator[str]:
    (meter,) = override.meters
    if override.tiers and any(meter in plan.in_advance for plan in plans):
        yield f"{meter} is billed in advance, so it takes a unit price, and no tiers"
    # Taken from the plan, the units could change with it, and the agreed price by a million times.
    units = {card.per.get(meter, 1) for plan in plans for card in plan.rate_cards}
    units |= {its.price_model.per for plan in plans for its in plan.prices if its.meter == meter}
    if override.per is None and (others := units - {1}):
        most = max(others)
        yield (
            f"the plan prices {meter} per {most:,}; say what this price is for, as in"
            f" per = {int(most):_}"
        )


def _labels(plans: Sequence[Plan], dimension: str) -> set[str]:
    """The values of a dimension that the plans' prices name."""
    found = {
        label for plan in plans for price in plan.prices for label in price.where.get(dimension, ())
    }
    for card in (card for plan in plans for card in plan.rate_cards):
        if dimension in card.dimensions:
            found |= card.table.values[card.dimensions.index(dimension)]
    return found


def ties(overrides: Sequence[Override]) -> Iterator[str]:
    for first, second in combinations(overrides, 2):
        if not (first.span.overlaps(second.span) and first.shares_usage_with(second)):
            continue
        nested = first.is_within(second), second.is_within(first)
        if all(nested) and first.start == second.start:
            yield f"{first} and {second} are for the same usage, from the same time"
        elif not any(nested) and not any(_settles(third, first, second) for third in overrides):
            yield (
                f"{first} and {second} would take some of the same usage, and neither is more"
                " specific; add one for the usage that they share"
            )


def _settles(third: Override, first: Override, second: Override) -> bool:
    """Whether it is for just what the two share, for as long as they share it."""
    meters = set(first.meters or second.meters) & set(second.meters or first.meters)
    where = first.where | second.where
    for name in first.where.keys() & second.where.keys():
        pairs = ((a, b) for a in first.where[name] for b in second.where[name])
        narrower = (b if covers(a, b) else a for a, b in pairs if covers(a, b) or covers(b, a))
        where[name] = tuple(narrower)
    shared, spans = Override(tuple(meters), where), (first.span, second.span)
    return (
        shared.is_for_same_usage(third)
        and third.span.start <= max(span.start for span in spans)
        and third.span.end >= min(span.end for span in spans)
    )
