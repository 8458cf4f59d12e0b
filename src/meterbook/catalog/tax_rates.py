"""Reads `[tax_rates.*]`, and the keys that name them."""

import re
from collections.abc import Iterator, Mapping
from datetime import date, datetime, time
from decimal import Decimal
from typing import get_args

from msgspec import Struct

from meterbook.catalog import values
from meterbook.catalog.section import Section
from meterbook.core import decimals
from meterbook.core.errors import did_you_mean, quoted
from meterbook.core.tax import Exemption

# The category of whatever names no other.
STANDARD = "standard"

# A customer's tax: a bare percentage, or the names of rates.
TaxSetting = Decimal | tuple[str, ...]


class DatedRate(Struct, frozen=True, omit_defaults=True):
    since: date | None  # on the customer's clock; None for the first
    percent: Decimal
    # Where a category differs: its percentage, or the name of an exemption.
    categories: dict[str, Decimal] = {}
    exempt_categories: dict[str, str] = {}


class NamedRate(Struct, frozen=True, omit_defaults=True):
    description: str | None = None
    history: tuple[DatedRate, ...] = ()  # none for an exemption or a service
    exemption: Exemption | None = None
    note: str | None = None
    service: str | None = None
    account_code: str | None = None

    def on(self, day: date) -> DatedRate:
        return [rate for rate in self.history if not rate.since or rate.since <= day][-1]


BUILT_IN = {name: NamedRate(exemption=name) for name in get_args(Exemption)}


def read_tax_setting(value: object) -> TaxSetting:
    if not isinstance(value, list | tuple):
        if "%" in (text := str(value)) or decimals.parse(text.replace(",", ".")) is not None:
            return values.portion(value)
        value = re.split("[+,]", values.text(value))
    if not (names := values.names_listed(value)) or any("%" in name for name in names):
        raise ValueError('must be one percentage, or names from [tax_rates], as in ["gst", "pst"]')
    return tuple(dict.fromkeys(map(_spelled_as_built_in, names)))


def _spelled_as_built_in(name: str) -> str:
    spelled = re.sub("[- ]", "_", name.lower())
    return spelled if spelled in BUILT_IN else name


def written_tax_setting(setting: TaxSetting) -> str | list[str]:
    if isinstance(setting, Decimal):
        return str(values.written_percent(setting))
    return list(setting) if setting[1:] else setting[0]


def problems_with_setting(
    setting: TaxSetting | None, rates: Mapping[str, NamedRate]
) -> Iterator[str]:
    known, names = BUILT_IN | dict(rates), setting if isinstance(setting, tuple) else ()
    for name in names:
        if name not in known:
            hint = did_you_mean(name, known) or '; give a percentage, as in "20%", or add the rate'
            yield f"there is no tax rate {quoted(name)}{hint}"
        elif known[name].exemption and names[1:]:
            yield f"{name} is an exemption, and cannot go with another rate"


def read_tax_rates(sections: Mapping[str, Section]) -> dict[str, NamedRate]:
    rates = {name: _read_rate(section) for name, section in sections.items()}
    exemptions = {name for name, rate in (BUILT_IN | rates).items() if rate.exemption}
    for name, rate in rates.items():
        named = {other for dated in rate.history for other in dated.exempt_categories.values()}
        for other in sorted(named - exemptions):
            sections[name].complain(
                "categories", f"{quoted(other)} is neither a percentage nor an exemption"
            )
    return rates


def _read_rate(section: Section) -> NamedRate:
    given = section.given(
        description=values.text,
        exemption=values.choice(Exemption),
        note=values.lines,
        service=values.name,
        account_code=values.name,
    )
    if sum(key in section for key in ("rate", "exemption", "service")) != 1:
        section.complain(None, "needs one of rate, exemption and service")
    history = [_read_dated(section, DatedRate(None, decimals.ZERO), None)]
    for table in section.listed_tables("changes"):
        since = table.need("from", _day)
        if since and since <= (history[-1].since or date.min):
            table.complain("from", "must be after the change before it")
        history.append(_read_dated(table, history[-1], since))
        table.finish()
    if "rate" not in section:
        section.forbid(["changes", "categories"], "goes with rate")
    section.finish()
    return NamedRate(history=tuple(history) if "rate" in section else (), **given)


def _read_dated(section: Section, earlier: DatedRate, since: date | None) -> DatedRate:
    """What it leaves out stays as it was."""
    percent = section.get("rate", values.portion)
    own = section.get("categories", _categories) or {}
    every = {**earlier.categories, **earlier.exempt_categories, **own}.items()
    return DatedRate(
        since,
        earlier.percent if percent is None else percent,
        {name: rate for name, rate in every if isinstance(rate, Decimal)},
        {name: rate for name, rate in every if isinstance(rate, str)},
    )


def _categories(value: object) -> dict[str, Decimal | str]:
    if not isinstance(value, Mapping) or STANDARD in value:
        raise ValueError('must be a table of the categories that differ, as in { books = "7%" }')
    settings = {values.name(name): read_tax_setting(rate) for name, rate in value.items()}
    return {
        name: its if isinstance(its, Decimal) else "+".join(its) for name, its in settings.items()
    }


def _day(value: object) -> date:
    when: datetime = values.when(value)
    if when.tzinfo or when.time() != time():
        raise ValueError("must be a date, such as 2026-07-01")
    return when.date()


def problem_with_category(category: str | None, rates: Mapping[str, NamedRate]) -> str | None:
    """A slip in a category's name would silently bear the standard rate."""
    dated = (dated for rate in rates.values() for dated in rate.history)
    known = {STANDARD}.union(*({*its.categories, *its.exempt_categories} for its in dated))
    if category is None or category in known or any(rate.service for rate in rates.values()):
        return None
    hint = did_you_mean(category, known) or "; add it to the `categories` of one"
    return f"no tax rate has the category {quoted(category)}{hint}"
