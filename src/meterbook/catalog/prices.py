"""Reads a plan's prices, and puts them in the order in which they take usage."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from msgspec.structs import replace

from meterbook.catalog import values
from meterbook.catalog.model import Meter, Price
from meterbook.catalog.multipliers import out_of_reach
from meterbook.catalog.price_models import PriceModelName
from meterbook.catalog.section import Section
from meterbook.catalog.tiers import read_tiers
from meterbook.catalog.values import Filter
from meterbook.core.errors import did_you_mean, quoted

# What a price does about the more specific prices that its plan inherits.
Inherited = Literal["keep", "replace"]


def read_prices(
    plan: Section, inherited: Sequence[Price], meters: Mapping[str, Meter]
) -> tuple[Price, ...]:
    """The plan's own, and then those that it inherits and has not replaced."""
    prices: list[Price] = []
    for section in plan.listed_tables("prices"):
        mistakes = len(section.problems)
        choice = section.get("inherited", values.choice(Inherited))
        price = _read_price(section, meters)
        if len(section.problems) > mistakes:
            continue  # a price that was misread would bring mistakes that are not there
        if why := _why_unreachable(price, prices, meters[price.meter]):
            section.complain(None, f"no usage can reach this price: {why}")
        hidden = list(_hidden_by(price, prices, inherited))
        if hidden and not choice:
            section.complain(
                None,
                f"it would also take the usage of the inherited price for {_words(hidden[0])}."
                ' Add inherited = "keep" to leave more specific prices as they are, or'
                ' inherited = "replace" to charge this price in their place',
            )
        prices += [*hidden, price] if choice == "keep" else [price]
    for price in inherited:
        if not _is_taken(price, prices):
            prices.append(price)
    return tuple(prices)


def _why_unreachable(price: Price, earlier: Sequence[Price], meter: Meter) -> str | None:
    if _is_taken(price, earlier):
        return (
            f"prices before it take all of {_words(price)}. Usage goes to the first price that"
            " matches, so put the more specific one first, or remove one"
        )
    read = _both(price.where, meter.where)
    if read is None or _covered(
        read, [condition for condition in meter.unless if condition.keys() <= read.keys()]
    ):
        return f"the meter's own filters leave out {_words(price)}"
    return None


def _hidden_by(price: Price, own: Sequence[Price], inherited: Sequence[Price]) -> Iterator[Price]:
    """The more specific inherited prices, each narrowed to the usage that this would take."""
    # Those that came before the price that this overrides took part of its usage, too.
    overridden = next((n for n, other in enumerate(inherited) if other.is_for_same_usage(price)), 0)
    for place, other in enumerate(inherited):
        if other.meter != price.meter or other.where.keys() <= price.where.keys():
            continue
        is_more_specific = other.where.keys() > price.where.keys() or place < overridden
        if is_more_specific and (shared := _both(other.where, price.where)):
            part = replace(other, where=shared)
            if not _is_taken(part, [*own, *inherited[:place]]):
                yield part


def _both(first: Filter, other: Filter) -> Filter | None:
    """The filter of what matches both; None if nothing can."""
    merged = {
        name: tuple(value for value in options if value in other.get(name, options))
        for name, options in first.items()
    }
    merged |= {name: options for name, options in other.items() if name not in first}
    return merged if all(merged.values()) else None


def _is_taken(price: Price, earlier: Sequence[Price]) -> bool:
    keys = price.where.keys()
    wider = [
        other.where
        for other in earlier
        if other.meter == price.meter and other.where.keys() <= keys
    ]
    return _covered(price.where, wider)


def _covered(wanted: Filter, earlier: Sequence[Filter]) -> bool:
    """Whether the earlier filters, between them, take all that `wanted` would."""
    if not earlier or not wanted:
        return bool(earlier)
    (name, options), *rest = wanted.items()
    return all(
        _covered(
            dict(rest),
            [condition for condition in earlier if option in condition.get(name, options)],
        )
        for option in options
    )


def _words(price: Price) -> str:
    which = " and ".join(f"{name} = {' or '.join(labels)}" for name, labels in price.where.items())
    return f"{price.meter} where {which}" if which else price.meter


def _read_price(section: Section, meters: Mapping[str, Meter]) -> Price:
    price = Price(
        meter=section.need("meter", values.one_of(meters, "meter")) or "",
        tiers=read_tiers(section),
        **section.given(
            model=values.choice(PriceModelName),
            where=values.field_filter,
            price=values.amount,
            per=values.positive,
            size=values.positive,
            included=values.amount,
            description=values.text,
            tax_category=values.name,
        ),
    )
    if "model" not in section or section.holds("model", price.model):  # else the model is a slip
        price = replace(price, options=price.price_model.read_options(section))
        price.price_model.check_keys(section, price.model)
    if meter := meters.get(price.meter):
        if not meter.billable:
            section.complain("meter", f"{price.meter} has billable = false, so it takes no price")
        for name in price.where:
            if name not in meter.dimensions:
                hint = did_you_mean(name, meter.dimensions) or "; add it to the meter's dimensions"
                section.complain("where", f"{quoted(name)} is no dimension of {price.meter}{hint}")
        derived = {name: price.where[name] for name in price.where.keys() & meter.derive.keys()}
        for problem in out_of_reach(derived, {price.meter: meter.labels}):
            section.complain("where", problem)
    section.finish()
    return price
