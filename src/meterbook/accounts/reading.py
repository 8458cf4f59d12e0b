"""Reads a customer and their subscriptions, and writes them back as catalog tables."""

from collections.abc import Callable, Collection, Mapping
from datetime import date, datetime, time
from functools import partial
from itertools import chain, pairwise
from typing import Any, get_args
from zoneinfo import ZoneInfo

from msgspec import Struct
from msgspec.structs import asdict, replace

from meterbook.accounts.account import Customer, ParentChange, PlanChange, Pooled, Subscription
from meterbook.accounts.commitments.model import in_order
from meterbook.accounts.commitments.reading import commitment_table, read_commitment
from meterbook.accounts.moves import split_by_interval
from meterbook.accounts.overrides import override_table, read_override
from meterbook.catalog import values
from meterbook.catalog.limits import read_limits, read_top_up
from meterbook.catalog.model import Plan
from meterbook.catalog.parties import read_party
from meterbook.catalog.section import Section
from meterbook.catalog.tax_rates import read_tax_setting, written_tax_setting
from meterbook.core import codec
from meterbook.core.decimals import plain
from meterbook.core.periods import Align


class Listing(Struct, frozen=True):
    """A customer as a catalog lists them. With no subscriptions listed, theirs are left alone."""

    customer: Customer
    subscriptions: tuple[Subscription, ...] | None


def read_listing(customer_id: str, section: Section, plans: Mapping[str, Plan]) -> Listing:
    customer = Customer(
        customer_id,
        **read_party(section),
        **section.given(
            po_number=values.text,
            note=values.text,
            hold=values.flag,
            skip_zero_invoices=values.flag,
            combine_invoices=values.flag,
            timezone=values.zone,
            tax=read_tax_setting,
            spend_thresholds=values.amounts,
            external_ids=_external_ids,
            metadata=_metadata,
            parent=values.name,
            pooled=_pooled,
        ),
        **read_limits(section),
    )
    top_up = section.table("top_up")
    instant = values.instant_in(customer.zone)
    promised = [read_commitment(table, instant) for table in section.listed_tables("commitments")]
    customer = replace(
        customer,
        commitments=in_order(filter(None, promised)),
        parent_changes=_parent_changes(section, customer.parent, instant),
        top_up=read_top_up(top_up) if "top_up" in section else None,
    )
    listed = [
        read_subscription(table, customer.zone, plans)
        for table in section.listed_tables("subscriptions")
    ]
    section.finish()
    split = (split_by_interval(its, plans, customer.zone) for its in listed if its)
    return Listing(customer, tuple(chain(*split)) if "subscriptions" in section else None)


def _parent_changes(
    section: Section, parent: str | None, instant: Callable[[object], datetime]
) -> tuple[ParentChange, ...]:
    """Without those that change nothing."""
    changes = {}
    for table in section.listed_tables("parent_changes"):
        at, name = table.need("at", instant), table.need("parent", _name_or_nothing)
        table.finish()
        if at in changes:
            table.complain("at", "each change must be at a time of its own")
        elif at:
            changes[at] = name or None
    steps = pairwise([(None, parent), *sorted(changes.items())])
    return tuple(ParentChange(at, new) for (_, old), (at, new) in steps if at and new != old)


def _name_or_nothing(value: object) -> str:
    return values.text(value) and values.name(value)


def _pooled(value: object) -> tuple[Pooled, ...]:
    listed = {*map(values.choice(Pooled), values.one_or_many(value))}
    return tuple(what for what in get_args(Pooled) if what in listed)


def read_subscription(
    section: Section, zone: ZoneInfo, plans: Collection[str]
) -> Subscription | None:
    instant = values.instant_in(zone)
    plan, start = section.need("plan", values.one_of(plans, "plan")), section.need("start", instant)
    given = section.given(
        end=instant,
        align=values.choice(Align),
        discount=values.portion,
        bill_from=instant,
        credit_rate=values.positive,
    )
    changes = []
    for table in section.listed_tables("changes"):
        at = table.need("at", instant)
        new = table.given(
            plan=values.one_of(plans, "plan"), discount=values.portion, credit_rate=values.positive
        )
        if not any(key in table for key in ("plan", "discount", "credit_rate")):
            table.complain("plan", "a change needs a plan, a discount or a credit_rate")
        table.finish()
        if at and new:
            changes.append(PlanChange(at, **new))
    overrides = tuple(read_override(table, instant) for table in section.listed_tables("overrides"))
    changes.sort(key=lambda change: change.at)
    section.finish()
    if not start:
        return None
    if "end" in given and given["end"] < start:
        section.complain("end", "must be after start")
    if given.get("bill_from", start) < start:
        section.complain("bill_from", "must not be before start")
    times = [start, *(change.at for change in changes)]
    if any(earlier >= later for earlier, later in pairwise(times)):
        section.complain("changes", "each must be after start, and at a time of its own")
    return (
        Subscription(plan, start, changes=tuple(changes), overrides=overrides, **given)
        if plan
        else None
    )


def customer_table(customer: Customer) -> dict[str, Any]:
    blank = asdict(Customer(""))
    table = {key: value for key, value in asdict(customer).items() if value != blank[key]}
    del table["id"]
    table.pop("children", None)
    written = partial(_written, customer.zone)
    if customer.parent_changes:
        table["parent_changes"] = [
            {"at": written(change.at), "parent": change.parent or ""}
            for change in customer.parent_changes
        ]
    if customer.tax is not None:
        table["tax"] = written_tax_setting(customer.tax)
    if customer.top_up:
        table["top_up"] = {key: its for key, its in asdict(customer.top_up).items() if its}
    if customer.commitments:
        table["commitments"] = [commitment_table(its, written) for its in customer.commitments]
    return table


def subscription_table(subscription: Subscription, zone: ZoneInfo) -> dict[str, Any]:
    written = partial(_written, zone)
    changes = (
        {
            "at": written(change.at),
            "plan": change.plan,
            "discount": values.written_percent(change.discount),
            "credit_rate": change.credit_rate and plain(change.credit_rate),
        }
        for change in subscription.changes
    )
    table = {
        "plan": subscription.plan,
        "start": written(subscription.start),
        "end": written(subscription.end),
        "align": subscription.align if subscription.align != "calendar" else None,
        "discount": values.written_percent(subscription.discount),
        "credit_rate": subscription.credit_rate and plain(subscription.credit_rate),
        "bill_from": written(subscription.bill_from),
        "changes": [{key: value for key, value in change.items() if value} for change in changes],
        "overrides": [override_table(override, written) for override in subscription.overrides],
    }
    return {key: value for key, value in table.items() if value}


def _written(zone: ZoneInfo, instant: datetime | None) -> date | None:
    if instant is None:
        return None
    local = instant.astimezone(zone)
    return local.date() if local.time() == time() and not local.fold else instant


def _external_ids(value: object) -> dict[str, str] | tuple[str, ...]:
    if isinstance(value, Mapping):
        return {system: values.name(external_id) for system, external_id in value.items()} or ()
    if isinstance(value, list | tuple):
        return tuple(map(values.name, value))
    raise ValueError('must be a table, as in { crm = "0042" }, or a list')


def _metadata(value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError("must be a table")
    return dict(codec.decode_exact(codec.encode(value)))  # as it will come back from the books
