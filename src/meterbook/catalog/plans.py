"""Reads `[plans.*]`: policy, inheritance and dated replacements."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from meterbook.catalog import values
from meterbook.catalog.credit_terms import problems_with_scope, read_recurring_credit
from meterbook.catalog.limits import Limits, read_limits, unknown_meters
from meterbook.catalog.links import linked
from meterbook.catalog.model import (
    Adjustments,
    FeeTiming,
    Issue,
    Meter,
    Plan,
    Policy,
    Replacement,
)
from meterbook.catalog.multipliers import read_multipliers, replacing
from meterbook.catalog.prices import read_prices
from meterbook.catalog.rate_cards.reading import ReadCard
from meterbook.catalog.section import Section
from meterbook.core.errors import quoted
from meterbook.core.instants import in_zone
from meterbook.core.money import Currency
from meterbook.core.periods import Interval

_UNKNOWN_CURRENCY = Currency("", 2)  # stands in while the mistake is being reported
_BLANK = Plan(
    "", _UNKNOWN_CURRENCY, prorate_included=True, pools_included=True, rates_zero_usage=False
)


def read_policy(section: Section, inherited: Policy) -> Policy:
    given = section.given(
        grace=values.duration,
        max_age_periods=values.whole(0, 100_000),
        review_above=values.percent,
        review_floor=values.amount,
        adjustments=values.choice(Adjustments),
        issue=values.choice(Issue),
        skip_zero_invoices=values.flag,
    )
    given |= section.get("review_charge_above", _charge_bound) or {}
    section.finish()
    return replace(inherited, **given)


def _charge_bound(value: object) -> dict[str, Any]:
    limit = None
    if value not in ("automatic", "never"):
        try:
            limit = values.amount(value)
        except ValueError as error:
            raise ValueError(f'{error}; it may also be "automatic" or "never"') from None
    return {"reviews_charge": value != "never", "review_charge_above": limit}


def read_plans(
    sections: Mapping[str, Section],
    meters: Mapping[str, Meter],
    cards: Mapping[str, ReadCard],
    policy: Policy,
) -> tuple[dict[str, Plan], dict[str, Limits], tuple[Replacement, ...]]:
    plans: dict[str, Plan] = {}
    limits: dict[str, Limits] = {}
    for name, parent in linked(sections, "extends", "plan").items():
        base = plans[parent] if parent else replace(_BLANK, policy=policy)
        plans[name] = _read_plan(sections[name], replace(base, name=name), meters, cards)
        inherited = limits[parent] if parent else Limits()
        limits[name] = _read_limits(sections[name], inherited, plans[name], meters)
    replacements = _read_replacements(sections, plans)
    for section in sections.values():
        section.finish()
    return plans, {name: its for name, its in limits.items() if its != Limits()}, replacements


def _read_limits(
    section: Section, inherited: Limits, plan: Plan, meters: Mapping[str, Meter]
) -> Limits:
    """Its quotas and features add to those that it inherits."""
    own = replace(inherited, **read_limits(section))
    section.problems += (f"{section.path}.{its}" for its in unknown_meters(own.quotas, meters))
    if own.spend_limit is not None and plan.fee and plan.fee > own.spend_limit:
        section.complain("spend_limit", "is less than the fee, which counts toward it")
    features = tuple(dict.fromkeys([*inherited.features, *own.features]))
    return replace(own, quotas=inherited.quotas | own.quotas, features=features)


def _read_plan(
    section: Section, base: Plan, meters: Mapping[str, Meter], cards: Mapping[str, ReadCard]
) -> Plan:
    if "currency" not in section and "extends" not in section:
        section.complain("currency", "is required")
    given = section.given(
        currency=lambda value: Currency.of(values.text(value)),
        interval=values.choice(Interval),
        fee=values.amount,
        fee_timing=values.choice(FeeTiming),
        minimum=values.amount,
        credit_rate=values.positive,
        in_credits=values.names_listed,
        prorate_included=values.flag,
        description=values.text,
        tax_category=values.name,
        prices_include_tax=values.flag,
    )
    prices = read_prices(section, base.prices, meters)
    policy = read_policy(section.table("policy"), base.policy)
    plan = replace(base, prices=prices, policy=policy, **{"description": None, **given})
    plan = _with_multipliers(section, _with_cards(section, plan, cards), meters)
    return _with_credit(section, _with_seats(section, plan, meters), meters)


def _with_credit(section: Section, plan: Plan, meters: Mapping[str, Meter]) -> Plan:
    table = section.table("credit")
    plan = replace(plan, credit=read_recurring_credit(table)) if "credit" in section else plan
    priced = {
        name: meters[name].labels
        for name in plan.meters
        if name in meters and name not in plan.in_advance
    }
    if plan.in_credits and not plan.credit_rate:
        section.complain("in_credits", "needs credit_rate, the price of one credit")
    for name in (name for name in plan.in_credits if name not in priced):
        section.complain("in_credits", f"{quoted(name)} is no meter that it prices in arrears")
    if credit := plan.credit:
        if not priced:
            section.complain("credit", "pays for the plan's own usage, and the plan prices none")
        if credit.scope.in_credits and not plan.credit_rate:
            section.complain("credit", "is in credits, so the plan needs a credit_rate")
        for problem in problems_with_scope(credit.scope, priced):
            section.complain("credit", problem)
    return plan


def _with_seats(section: Section, plan: Plan, meters: Mapping[str, Meter]) -> Plan:
    named = section.get("in_advance", values.names_listed)
    plan = plan if named is None else replace(plan, in_advance=tuple(dict.fromkeys(named)))
    for name in plan.in_advance:
        if name not in {price.meter for price in plan.prices}:
            section.complain("in_advance", f"{quoted(name)} needs a price in the plan's `prices`")
        elif any(name in card.per for card in plan.rate_cards):
            section.complain("in_advance", f"{name} cannot also be on a rate card")
        elif not all(price.is_by_the_unit for price in plan.prices if price.meter == name):
            section.complain(
                "in_advance",
                f"tiers and allowances would count {name} over the whole period, and not at each"
                " time. Give it a unit price, and put those in the meter's formula, as in"
                " max(count - 2, 0)",
            )
        elif name in meters and not meters[name].carries_over:
            section.complain(
                "in_advance",
                f"{name} is not known in advance; make it time_weighted or a running_level",
            )
    return plan


def _with_cards(section: Section, plan: Plan, cards: Mapping[str, ReadCard]) -> Plan:
    """Its own come before those that it inherits."""
    own = section.get("rate_cards", values.some_of(cards, "rate card")) or ()
    names = dict.fromkeys([*own, *(card.name for card in plan.rate_cards)])
    for name in names:
        if (currency := cards[name].currency) and plan.currency not in (
            currency,
            _UNKNOWN_CURRENCY,
        ):
            section.complain("rate_cards", f"{name} is in {currency.code}, and the plan is not")
    multipliers, inherited = plan.multipliers, {card.name for card in plan.rate_cards}
    for name in reversed([name for name in own if name not in inherited]):
        multipliers = replacing(multipliers, cards[name].multipliers)
    return replace(
        plan, rate_cards=tuple(cards[name].card for name in names), multipliers=multipliers
    )


def _with_multipliers(section: Section, plan: Plan, meters: Mapping[str, Meter]) -> Plan:
    priced = {name: meters[name].labels for name in plan.meters if name in meters}
    own = read_multipliers(section, priced, plan.prefixes)
    return replace(plan, multipliers=replacing(plan.multipliers, own))


def _read_replacements(
    sections: Mapping[str, Section], plans: Mapping[str, Plan]
) -> tuple[Replacement, ...]:
    found: dict[str, Replacement] = {}
    for name, old in linked(sections, "replaces", "plan").items():
        section, new = sections[name], plans[name]
        if "replaces" not in section:
            section.forbid(["from"], "needs replaces, the plan that gives way on that date")
        at = (section.need if old else section.get)("from", values.when)
        if not old or not at:
            continue
        if (new.currency, new.interval) != (plans[old].currency, plans[old].interval):
            section.complain("replaces", f"{old} has another currency or interval")
        if new.prices_include_tax != plans[old].prices_include_tax:
            section.complain("replaces", f"{old} differs in prices_include_tax")
        if old in found and in_zone(at) <= in_zone(found[old].at):
            section.complain("from", f"must be after {old} itself begins")
        for other in found.values():
            if (other.old, other.at) == (old, at):
                section.complain("from", f"{other.new} replaces {old} at the same time")
        found[name] = Replacement(old, name, at)
    return tuple(found.values())
