"""What must hold for an account under a catalog, and what its invoices have fixed."""

from collections.abc import Iterator
from itertools import combinations

from meterbook.accounts import overrides
from meterbook.accounts.account import Account, Coverage, Customer, Subscription
from meterbook.accounts.commitments.checks import problems_with_commitments
from meterbook.accounts.taxes import problems_with_tax
from meterbook.accounts.terms import calendar_of, chosen_plans, currency_of, slices_of
from meterbook.catalog.limits import unknown_meters
from meterbook.catalog.model import Catalog
from meterbook.catalog.section import key_path
from meterbook.core.errors import did_you_mean
from meterbook.core.instants import FOREVER, MICROSECOND, rfc3339
from meterbook.core.periods import Span

_START_ANOTHER = "end the subscription and start another"


def problems_of(catalog: Catalog, account: Account, before: Account | None) -> list[str]:
    path = key_path("customers", account.customer.id)
    problems = [
        f"{path}.subscriptions[{place}].{problem}"
        for place, subscription in enumerate(account.subscriptions)
        for problem in _own_problems(catalog, account.customer, subscription)
    ]
    if not problems:
        problems += (f"{path}.subscriptions: {overlap}" for overlap in _overlaps(catalog, account))
    if not problems:
        problems += (f"{path}.{its}" for its in problems_with_commitments(catalog, account, before))
    if not problems:
        problems += (f"{path}.top_up.currency: {its}" for its in _of_top_up(catalog, account))
    if not problems:
        problems += (f"{path}.{its}" for its in problems_with_tax(catalog, account, before))
    problems += (f"{path}.{its}" for its in _of_limits(catalog, account.customer))
    now = {subscription.id: subscription for subscription in account.subscriptions}
    for old in before.subscriptions if before else ():
        found = _rewritten_history(old, now.get(old.id))
        problems += (f"{path}.subscriptions: {problem}" for problem in found)
    return problems


def _of_limits(catalog: Catalog, customer: Customer) -> Iterator[str]:
    yield from unknown_meters(customer.quotas, catalog.meters)
    if parent := customer.parent_at(FOREVER - MICROSECOND):
        for key in (key for key in ("top_up", "invoice_threshold") if getattr(customer, key)):
            yield f"{key}: {parent} is invoiced for them, so give it to {parent}"


def _of_top_up(catalog: Catalog, account: Account) -> Iterator[str]:
    if not (rule := account.customer.top_up):
        return
    held = [own for own in account.subscriptions if not own.finished]
    codes = [currency_of(catalog, own).code for own in held]
    if rule.currency and held and rule.currency not in codes:
        yield f"they have no subscription in {rule.currency}"
    for (one, code), (other, its) in combinations(zip(held, codes, strict=True), 2):
        if not rule.currency and code != its and one.span.overlaps(other.span):
            yield f"they are billed in {code} and {its}, so say which it is in"
            return


def _own_problems(
    catalog: Catalog, customer: Customer, subscription: Subscription
) -> Iterator[str]:
    if subscription.finished:
        return
    fixed = subscription.progress
    named = [subscription.plan, *(change.plan for change in subscription.changes if change.plan)]
    if missing := [plan for plan in named if plan not in catalog.plans]:
        hint = did_you_mean(missing[0], catalog.plans)
        yield f"plan: it needs the plan {missing[0]!r}, which the catalog does not have{hint}"
        return
    rates = subscription.credit_rate, *(change.credit_rate for change in subscription.changes)
    if any(rates) and not any(catalog.plans[plan].credit_rate for plan in named):
        yield "credit_rate: its plan has no prices in credits"
    if subscription.overrides:
        yield from _of_overrides(catalog, customer, subscription)
    if fixed:
        named = [plan for _, plan in chosen_plans(subscription, subscription.open_span)]
    first = fixed or catalog.plans[named[0]]
    for plan in (catalog.plans[name] for name in named):
        if (plan.currency.code, plan.interval) != (first.currency.code, first.interval):
            yield (
                f"plan: {plan.name} bills {plan.currency.code} by the {plan.interval}, but this"
                f" subscription bills {first.currency.code} by the {first.interval};"
                f" {_START_ANOTHER}"
            )
    if fixed and fixed.timezone != customer.timezone:
        yield (
            f"start: it has invoices in the zone {fixed.timezone}; the customer's timezone can"
            " change once it has ended and its last period has closed"
        )
    if subscription.bill_from and subscription.bill_from != subscription.start:
        period = calendar_of(catalog, customer, subscription).period_at(subscription.bill_from)
        if period.start != subscription.bill_from:
            local = (instant.astimezone(customer.zone) for instant in (period.start, period.end))
            around = " and ".join(
                instant.isoformat()[:-6].removesuffix("T00:00:00") for instant in local
            )
            yield f"bill_from: must be the start of a period; the nearest are {around}"


def _of_overrides(
    catalog: Catalog, customer: Customer, subscription: Subscription
) -> Iterator[str]:
    span = subscription.open_span
    if span.start >= span.end:
        return
    had = slices_of(catalog, customer, subscription, subscription.span)
    plans = list({part.plan.name: part.plan for part in had}.values())
    for place, override in enumerate(subscription.overrides):
        if override.span.overlaps(span):
            found = overrides.problems_with(override, plans, catalog.meters)
            yield from (f"overrides[{place}]: {problem}" for problem in found)
    yield from (f"overrides: {tie}" for tie in overrides.ties(subscription.overrides))


def _overlaps(catalog: Catalog, account: Account) -> Iterator[str]:
    if len(account.subscriptions) < 2:
        return
    covered = [
        (subscription, _coverage(catalog, account.customer, subscription))
        for subscription in account.subscriptions
    ]
    for (first, its_coverage), (second, other_coverage) in combinations(covered, 2):
        shared = {
            meter
            for coverage in its_coverage
            for other in other_coverage
            if coverage.span.overlaps(other.span)
            for meter in set(coverage.meters) & set(other.meters)
        }
        if shared:
            yield (
                f"{_named(first)} and {_named(second)} overlap, and would both bill"
                f" {', '.join(sorted(shared))}; end one, or change its plan"
            )
        elif _repeats(first, second) or _repeats(second, first):
            yield f"{_named(first)} is there twice"


def _repeats(new: Subscription, other: Subscription) -> bool:
    """Whether a fee would be charged twice by what is surely one subscription."""
    if new.id or new.plan != other.plan:
        return False
    return new.start == other.start or (other.finished and new.span.overlaps(other.span))


def _coverage(catalog: Catalog, customer: Customer, subscription: Subscription) -> list[Coverage]:
    covered = list(subscription.progress.covered) if subscription.progress else []
    span = subscription.open_span
    if span.start < span.end:
        slices = slices_of(catalog, customer, subscription, span)
        covered += (Coverage(part.span, part.plan.meters) for part in slices)
    return covered


def _rewritten_history(old: Subscription, new: Subscription | None) -> Iterator[str]:
    if not old.progress:
        return
    closed = Span(old.start, old.progress.closed_through)
    invoiced = f"{_named(old)} is invoiced through {rfc3339(closed.end)}"
    if new is None:
        yield f"{invoiced}, so it must stay listed with that start; give it an end or a change"
        return
    for key in ("start", "align", "bill_from"):
        if getattr(old, key) != getattr(new, key):
            yield f"{invoiced}, so its {key} cannot change; {_START_ANOTHER}"
    if new.end and new.end < closed.end:
        yield f"{invoiced}, so it cannot end before that"
    elif old.finished and new.end != old.end:
        yield f"{invoiced} and has ended; start another"


def _named(subscription: Subscription) -> str:
    return f"the subscription to {subscription.plan} from {rfc3339(subscription.start)}"
