"""The text of a drafted catalog: its meters, one plan, and the customers' zone."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from meterbook.accounts.export import to_toml
from meterbook.core import codec
from meterbook.core.money import Currency
from meterbook.drafting import exports, words
from meterbook.drafting.exports import Export
from meterbook.drafting.meters import meters_for
from meterbook.drafting.profile import Profile
from meterbook.drafting.quantities import is_money
from meterbook.drafting.source import Source

_LONGEST_NAME = 100
_FREE = 'price = "0"'
_is_currency = words.is_one_of("((billing|amount)_)?currency(_code)?")


def meters_and_plan(source: Source, types: dict[str, Profile], export: Export | None) -> str:
    meters: dict[str, dict[str, Any]] = {}
    prices = []
    for kind, found in types.items():
        for label, meter in meters_for(source, found):
            name = words.slug(f"{kind} {label}" if len(types) > 1 else label)[:_LONGEST_NAME]
            while name in meters:
                name += "_"
            meters[name] = {"event": kind, **meter}
            price = _known_price(label, export) if export else _placeholder(meter, found)
            prices.append(f"  {{ meter = {codec.encode(name)}, {price} }},")
    if any(_FREE in price for price in prices):
        source.notes.append("Some meters have a price of 0, so that no usage is billed twice.")
    return "\n".join(
        [
            to_toml({"meters": meters}),
            f'[plans.standard]\ncurrency = "{_currency(types.values())}"\nprices = [',
            *prices,
            "]\n",
            "# Serves each customer from the month of their first event.",
            '[default_subscription]\nplan = "standard"\nstart = 2000-01-01\n',
            "# For invoices that are fit to send:",
            '# [seller]\n# name = ""\n# address = ["", ""]\n# [customers.ID]\n# name = ""\n',
        ]
    )


def customers_in_zone(source: Source, customers: Collection[str], zone: str) -> str:
    source.notes.append(
        f"Each customer's periods follow {zone}. List any new customer with that timezone too."
    )
    return "\n" + to_toml({"customers": {name: {"timezone": zone} for name in sorted(customers)}})


def _known_price(label: str, export: Export) -> str:
    for field, units in export.billed.items():
        if exports.as_spelled([field], [label]):
            return _one_for(units)
    return _FREE


def _placeholder(meter: dict[str, Any], found: Profile) -> str:
    if meter["aggregation"] == "count":
        return 'price = "0.01"'
    name = meter["value"]
    is_many = meter["aggregation"] == "sum" and found.fields[name].largest >= 1_000
    return _one_for(1_000_000 if is_many and not is_money(name) else 1)


def _one_for(units: int) -> str:
    return 'price = "1.00"' + f", per = {units:_}" * (units > 1)


def _currency(profiles: Collection[Profile]) -> str:
    named = {
        word.upper()
        for found in profiles
        for name in filter(_is_currency, found.fields)
        for word in found.fields[name].words
    }
    with suppress(ValueError):
        (code,) = named
        return Currency.of(code).code
    return "USD"
