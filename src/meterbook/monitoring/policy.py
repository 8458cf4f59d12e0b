"""The rules in force, in words that a contract or a help page can use."""

import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta

from msgspec import Struct

from meterbook.accounts.terms import slices_of
from meterbook.catalog.model import Plan, Policy
from meterbook.core.decimals import plain
from meterbook.core.errors import NotFound, did_you_mean, quoted
from meterbook.core.instants import format_duration
from meterbook.core.periods import Span
from meterbook.events.known import unknown
from meterbook.events.store.chain import Log
from meterbook.invoicing.snapshot import Snapshot


class Statement(Struct, frozen=True):
    plans: Sequence[str]
    rules: Sequence[str]


def policy(log: Log, plan: str | None, customer: str | None) -> list[Statement]:
    """One statement for each set of plans that have the same rules."""
    snapshot = Snapshot.take(log, [customer] if customer else [])
    catalog, now = snapshot.catalog, Span.at(snapshot.now)
    if plan and plan not in catalog.plans:
        raise NotFound(f"there is no plan {quoted(plan)}{did_you_mean(plan, catalog.plans)}")
    plans = [other for other in catalog.plans.values() if plan in (None, other.name)]
    if customer:
        account = snapshot.accounts(among=[customer]).get(customer)
        if account is None:
            raise unknown(log, customer)
        running = (
            subscription for subscription in account.subscriptions if not subscription.finished
        )
        theirs = {
            slices_of(catalog, account.customer, subscription, now)[0].plan.name
            for subscription in running
        }
        plans = [plan for plan in plans if plan.name in theirs]
    grouped = defaultdict(list)
    for other in plans:
        grouped[_rules(other)].append(other.name)
    return [Statement(names, rules) for rules, names in grouped.items()]


def _rules(plan: Plan) -> tuple[str, ...]:
    policy, interval = plan.policy, plan.interval
    wait = f", and for {_length(policy.grace)} after it" if policy.grace else ""
    floor = f"{plan.currency.code} {plain(plan.currency.round(plan.review_floor))}"
    where = "on a separate document that names the invoice it amends"
    if policy.adjustments == "next_invoice":
        where = f"on the next invoice or, once the subscription has ended, {where}"
    return (
        f"Usage belongs to the {interval} in which it happened, in the customer's time zone,"
        " whenever it is reported. An event that is reported more than once is counted once.",
        f"Each {interval} is invoiced once usage has been reported for all of it{wait}. An invoice"
        " is never changed after it is issued.",
        _late_rule(policy, interval),
        f"Usage that was billed in error is credited, however old it is. Every adjustment appears"
        f" {where}, labelled with the {interval} that it corrects. It is the difference that it"
        " would have made to the original invoice, at that invoice's prices.",
        f"If the adjustments to one {interval} come to more than {plain(policy.review_above)}% of"
        f" its original invoice, and to more than {floor}, a person reviews them first.",
    )


def _late_rule(policy: Policy, interval: str) -> str:
    count = policy.max_age_periods
    if not count:
        return f"Usage that is reported after its {interval} has been invoiced is not billed."
    later = f"the next {interval} has" if count == 1 else f"{count} later {interval}s have"
    return (
        f"Usage that is reported after its {interval} has been invoiced is billed as an"
        f" adjustment, until {later} been invoiced. After that it is not billed."
    )


def _length(duration: timedelta) -> str:
    units = {"d": "day", "h": "hour", "m": "minute", "s": "second"}
    parts = re.findall(r"([0-9]+)([dhms])", format_duration(duration))
    return " and ".join(f"{count} {units[unit]}{'s' * (count != '1')}" for count, unit in parts)
