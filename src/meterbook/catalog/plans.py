"""Reads `[plans.*]`: prices, inheritance and dated replacements."""

from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from msgspec.structs import replace

from meterbook.catalog import values
from meterbook.catalog.model import (
    Adjustments,
    FeeTiming,
    Filter,
    Issue,
    Meter,
    Plan,
    Policy,
    Price,
    PriceModel,
    Replacement,
    Tier,
)
from meterbook.catalog.section import Section
from meterbook.decimals import ZERO
from meterbook.errors import did_you_mean, quoted
from meterbook.instants import in_zone
from meterbook.money import Currency
from meterbook.periods import Interval

_UNKNOWN_CURRENCY = Currency("", 2)  # stands in while the mistake is being reported
_KEYS_OF_MODEL = {
    "unit": ("price", "per"),
    "package": ("price", "size"),
    "graduated": ("tiers", "per"),
    "volume": ("tiers", "per"),
}


def read_policy(section: Section, inherited: Policy) -> Policy:
    given = section.given(
        grace=values.duration,
        max_age_periods=values.whole(0, 100_000),
        review_above=values.percent,
        review_floor=values.amount,
        adjustments=values.choice(Adjustments),
        issue=values.choice(Issue),
    )
    section.finish()
    return replace(inherited, **given)


def read_plans(
    sections: Mapping[str, Section], meters: Mapping[str, Meter], policy: Policy
) -> tuple[dict[str, Plan], tuple[Replacement, ...]]:
    plans: dict[str, Plan] = {}
    for name, parent in _linked(sections, "extends").items():
        base = plans[parent] if parent else Plan(name, _UNKNOWN_CURRENCY, policy=policy)
        plans[name] = _read_plan(sections[name], replace(base, name=name), meters)
    replacements = _read_replacements(sections, plans)
    for section in sections.values():
        section.finish()
    return plans, replacements


def _linked(sections: Mapping[str, Section], key: str) -> dict[str, str | None]:
    """Each plan with the one that its `key` names, the named one first."""
    links = {name: one.get(key, values.one_of(sections, "plan")) for name, one in sections.items()}
    while True:
        graph = TopologicalSorter({name: [to] if to else [] for name, to in links.items()})
        try:
            return {name: links[name] for name in graph.static_order()}
        except CycleError as error:
            circle = error.args[1]
            sections[circle[0]].complain(key, f"goes in a circle: {' > '.join(circle)}")
            links[circle[0]] = None


def _read_plan(section: Section, base: Plan, meters: Mapping[str, Meter]) -> Plan:
    if "currency" not in section and "extends" not in section:
        section.complain("currency", "is required")
    given = section.given(
        currency=lambda value: Currency.of(values.text(value)),
        interval=values.choice(Interval),
        fee=values.amount,
        fee_timing=values.choice(FeeTiming),
        minimum=values.amount,
        description=values.text,
    )
    own = [_read_price(one, meters) for one in section.listed_tables("prices")]
    kept: dict[str, list[Filter]] = {}
    prices = []
    for price in [*own, *base.prices]:
        earlier = kept.setdefault(price.meter, [])
        if not _covered(price.where, [one for one in earlier if one.keys() <= price.where.keys()]):
            earlier.append(price.where)
            prices.append(price)
    policy = read_policy(section.table("policy"), base.policy)
    return replace(base, prices=tuple(prices), policy=policy, **{"description": None, **given})


def _covered(wanted: Filter, earlier: Sequence[Filter]) -> bool:
    """Whether the earlier filters, between them, take all that `wanted` would."""
    if not earlier or not wanted:
        return bool(earlier)
    (name, options), *rest = wanted.items()
    return all(
        _covered(dict(rest), [one for one in earlier if option in one.get(name, options)])
        for option in options
    )


def _read_price(section: Section, meters: Mapping[str, Meter]) -> Price:
    price = Price(
        meter=section.need("meter", values.one_of(meters, "meter")) or "",
        tiers=_read_tiers(section),
        **section.given(
            model=values.choice(PriceModel),
            where=values.field_filter,
            price=values.amount,
            per=values.positive,
            size=values.positive,
            included=values.amount,
            description=values.text,
        ),
    )
    if "model" not in section or section.holds("model", price.model):  # else the model is a slip
        keys = _KEYS_OF_MODEL[price.model]
        unused = [key for key in ("price", "per", "size", "tiers") if key not in keys]
        section.forbid(unused, f"the {price.model} model does not use it; is model right?")
        for key in keys:
            if key != "per" and (key not in section or (key == "tiers" and not price.tiers)):
                section.complain(key, f"is required by the {price.model} model")
    if meter := meters.get(price.meter):
        for name in price.where:
            if name not in meter.dimensions:
                hint = did_you_mean(name, meter.dimensions) or "; add it to the meter's dimensions"
                section.complain("where", f"{quoted(name)} is no dimension of {price.meter}{hint}")
    section.finish()
    return price


def _read_tiers(price: Section) -> tuple[Tier, ...]:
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


def _read_replacements(
    sections: Mapping[str, Section], plans: Mapping[str, Plan]
) -> tuple[Replacement, ...]:
    found: dict[str, Replacement] = {}
    for name, old in _linked(sections, "replaces").items():
        section, new = sections[name], plans[name]
        if "replaces" not in section:
            section.forbid(["from"], "needs replaces, the plan that gives way on that date")
        at = (section.need if old else section.get)("from", values.when)
        if not old or not at:
            continue
        if (new.currency, new.interval) != (plans[old].currency, plans[old].interval):
            section.complain("replaces", f"{old} has another currency or interval")
        if old in found and in_zone(at) <= in_zone(found[old].at):
            section.complain("from", f"must be after {old} itself begins")
        for other in found.values():
            if (other.old, other.at) == (old, at):
                section.complain("from", f"{other.new} replaces {old} at the same time")
        found[name] = Replacement(old, name, at)
    return tuple(found.values())
