"""Reads the catalog from its TOML tables."""

import re
import tomllib
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, get_args

from msgspec.structs import astuple, replace

from meterbook.catalog import values
from meterbook.catalog.field_rules import read_field_rules
from meterbook.catalog.meters import read_meters
from meterbook.catalog.model import (
    STATEMENTS,
    Catalog,
    Collection,
    DefaultSubscription,
    Numbering,
    Policy,
    Position,
    Retention,
    Series,
    SourceRule,
    SyncRule,
)
from meterbook.catalog.parties import read_seller
from meterbook.catalog.plans import read_plans, read_policy
from meterbook.catalog.rate_cards.reading import FileReader, read_card
from meterbook.catalog.section import Section
from meterbook.catalog.streaming import read_streaming
from meterbook.catalog.tax_rates import (
    NamedRate,
    TaxSetting,
    problem_with_category,
    problems_with_setting,
    read_tax_rates,
    read_tax_setting,
)
from meterbook.core.ledger_accounts import LedgerAccount
from meterbook.core.periods import Align
from meterbook.core.processor_names import ProcessorName


def parse_toml(text: str) -> dict[str, Any]:
    return tomllib.loads(text, parse_float=Decimal)


def read_catalog(root: Section, read_file: FileReader) -> Catalog:
    """All but the customers. Mistakes are noted in the section."""
    policy = read_policy(root.table("policy"), Policy(reviews_charge=True))
    meters = read_meters(root.named_tables("meters"))
    cards = {
        name: read_card(name, section, meters, read_file)
        for name, section in root.named_tables("rate_cards").items()
    }
    plan_sections = root.named_tables("plans")
    plans, limits, replacements = read_plans(plan_sections, meters, cards, policy)
    tax_rates = read_tax_rates(root.named_tables("tax_rates"))
    for name, plan in plans.items():
        for category in plan.tax_categories:
            if problem := problem_with_category(category, tax_rates):
                plan_sections[name].complain("tax_category", problem)
    own = root.table("seller")
    seller, default_tax = read_seller(own), _read_default_tax(own, tax_rates)
    own.finish()
    default = root.table("default_subscription")
    streaming = read_streaming(root.table("streaming"), meters) if "streaming" in root else None
    sources = {name: _read_source(its) for name, its in root.named_tables("sources").items()}
    if streaming and streaming.source:  # so that the close waits for it before the job first runs
        sources.setdefault(streaming.source, SourceRule("partitions"))
    return Catalog(
        policy=policy,
        seller=seller,
        tax_rates=tax_rates,
        default_tax=default_tax,
        account_codes=_read_account_codes(root.table("ledger")),
        numbering=_read_numbering(root.table("numbering")),
        sources=sources,
        streaming=streaming,
        sync=_read_sync(root.table("sync")),
        stripe_customer_keys=_read_compat(root.table("compat")),
        meters=meters,
        events=read_field_rules(root.named_tables("events"), meters),
        retention=_read_retention(root.table("retention")) if "retention" in root else None,
        rate_cards={name: read.card for name, read in cards.items()},
        plans=plans,
        limits=limits,
        replacements=replacements,
        default_subscription=(
            _read_default(default, set(plans)) if "default_subscription" in root else None
        ),
    )


def _read_default_tax(seller: Section, rates: Mapping[str, NamedRate]) -> TaxSetting | None:
    setting = seller.get("default_tax", read_tax_setting)
    for problem in problems_with_setting(setting, rates):
        seller.complain("default_tax", problem)
    return setting


def _read_retention(section: Section) -> Retention | None:
    months = section.need("months", values.whole(1, 1200))
    move_to, deletes = section.get("move_to", values.folder), section.get("delete", values.flag)
    if ("move_to" in section) == bool(deletes):
        section.complain(None, "give either move_to, or delete = true")
    section.finish()
    return Retention(months, move_to) if months and (move_to or deletes) else None


def _read_account_codes(section: Section) -> dict[str, str]:
    table = section.table("account_codes")
    codes = table.given(**dict.fromkeys(get_args(LedgerAccount), values.name))
    table.finish()
    section.finish()
    return codes


def _read_numbering(section: Section) -> Numbering:
    def read_series(key: str, default: Series) -> Series:
        table = section.table(key)
        given = table.given(
            prefix=_prefix, first=values.whole(1, 10**15), digits=values.whole(1, 18)
        )
        table.finish()
        return replace(default, **given)

    usual = Numbering()
    numbering = Numbering(
        read_series("invoice", usual.invoice), read_series("credit_note", usual.credit_note)
    )
    if len({series.prefix.rstrip("0123456789") for series in astuple(numbering)}) == 1:
        section.complain(None, "invoices and credit notes need prefixes with different letters")
    section.finish()
    return numbering


def _prefix(value: object) -> str:
    if not re.fullmatch(r"[\w./#-]{0,40}", prefix := values.text(value)):
        raise ValueError("may hold up to 40 letters, digits and the marks - _ . / #")
    if prefix.rstrip("0123456789") == STATEMENTS.prefix:
        raise ValueError("is kept for the statements of periods that come to nothing")
    return prefix


def _read_source(section: Section) -> SourceRule:
    given = section.given(position=values.choice(Position), idle_after=values.duration)
    section.finish()
    return SourceRule(**given)


def _read_sync(section: Section) -> dict[str, SyncRule]:
    rules: dict[str, SyncRule] = {}
    for name in get_args(ProcessorName):
        given = (table := section.table(name)).given(collection=values.choice(Collection))
        table.finish()
        rules |= {name: SyncRule(**given)} if name in section else {}
    section.finish()
    return rules


def _read_compat(section: Section) -> dict[str, str]:
    keys = (stripe := section.table("stripe")).get("customer_keys", values.names_by_name)
    stripe.finish()
    section.finish()
    return keys or {}


def _read_default(section: Section, plans: set[str]) -> DefaultSubscription | None:
    plan = section.need("plan", values.one_of(plans, "plan"))
    start = section.need("start", values.when)
    given = section.given(align=values.choice(Align), discount=values.portion)
    section.finish()
    return DefaultSubscription(plan, start, **given) if plan and start else None
