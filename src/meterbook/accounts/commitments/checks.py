"""What must hold for a customer's commitments, and what their invoices have fixed."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from itertools import combinations

from msgspec.structs import astuple, replace

from meterbook.accounts.account import Account, Subscription
from meterbook.accounts.commitments.model import Commitment
from meterbook.accounts.commitments.steps import (
    Step,
    possible_currencies,
    spans_of,
    steps_of,
)
from meterbook.accounts.terms import calendar_of, currency_of
from meterbook.catalog.model import Catalog
from meterbook.core.decimals import plain
from meterbook.core.errors import quoted
from meterbook.core.instants import rfc3339
from meterbook.core.periods import Span, day_of, usual_length

MOST_MONTHS = 240


def problems_with_commitments(
    catalog: Catalog, account: Account, before: Account | None
) -> list[str]:
    """Each begins with its key, from `commitments` on."""
    listed = account.customer.commitments
    problems = [
        f"commitments[{commitment.name}]{problem}"
        for commitment in listed
        for problem in _own_problems(catalog, account, commitment)
    ]
    for first, second in combinations(listed, 2):
        if first.name == second.name:
            problems.append(f"commitments: two are named {quoted(first.name)}; give each a name")
        elif first == replace(second, name=first.name):
            problems.append(f"commitments: {first.name} and {second.name} are the same, twice")
    if problems or not listed:
        return problems
    old = steps_of(catalog, before or account)
    found = (
        f"commitments[{step.commitment.name}]: {problem}"
        for step in steps_of(catalog, account)
        for own in account.subscriptions
        if (own.progress or own.bill_from) and currency_of(catalog, own) == step.currency
        for problem in _out_of_reach(catalog, account, own, step, old)
    )
    return list(dict.fromkeys(found))


def _own_problems(catalog: Catalog, account: Account, commitment: Commitment) -> Iterator[str]:
    zone, ramp = account.customer.zone, len(commitment.amounts)
    if commitment.end - commitment.start > MOST_MONTHS * usual_length("month") + timedelta(days=9):
        yield f".end: a commitment lasts for at most {MOST_MONTHS // 12} years"
        return
    spans = spans_of(commitment.span, commitment.per, zone)
    if spans[-1].end != commitment.end:
        yield (
            f".end: it must last a whole number of {commitment.per}s, and ends at the instant when"
            f" the next begins, such as {day_of(spans[-1].end, zone)}"
        )
    elif ramp not in (1, len(spans)):
        yield f": it lists {ramp} amounts, one for each {commitment.per}, but lasts {len(spans)}"
    if not _is_over(account, commitment):
        yield from (f": {problem}" for problem in catalog.problems_with(commitment.scope))
    currencies = possible_currencies(catalog, account, commitment)
    if len(currencies) != 1:
        could = " or ".join(sorted(currency.code for currency in currencies)) or "any"
        yield f".currency: is required, since it could be {could}"
        return
    (currency,) = currencies
    if currency not in possible_currencies(catalog, account, replace(commitment, currency=None)):
        if account.subscriptions:
            yield f".currency: no subscription bills {currency.code} in its time"
        elif all(plan.currency != currency for plan in catalog.plans.values()):
            yield f".currency: no plan bills {currency.code}"
    if not (commitment.in_credits or all(map(currency.round, commitment.amounts))):
        yield f".amount: comes to nothing in {currency.code}"
    if commitment.instalments:
        each = currency.total(map(currency.round, commitment.amounts * (len(spans) // ramp)))
        price = each if commitment.price is None else currency.round(commitment.price)
        listed = currency.total(currency.round(its.amount) for its in commitment.instalments)
        if listed != price:
            yield f".instalments: they add up to {plain(listed)}, and it costs {plain(price)}"


def _is_over(account: Account, commitment: Commitment) -> bool:
    """Then the catalog may drop the meters that it names."""
    return commitment.end <= account.closed_through


def _out_of_reach(
    catalog: Catalog, account: Account, subscription: Subscription, step: Step, old: Sequence[Step]
) -> Iterator[str]:
    """A closed period can be drawn again only as far as its usage was divided when it closed."""
    billed_from = subscription.bill_from or subscription.start
    if step.span.overlaps(Span(subscription.start, billed_from)):
        yield (
            f"usage before {rfc3339(billed_from)} was billed elsewhere; start the commitment then,"
            " with what was left of it"
        )
    closed = Span(billed_from, subscription.open_span.start)
    if not step.span.overlaps(closed):
        return
    invoiced = f"{account.customer.id} is invoiced through {rfc3339(closed.end)}"
    calendar = calendar_of(catalog, account.customer, subscription)
    known = {closed.start, *(edge for earlier in old for edge in astuple(earlier.span))}
    for edge in filter(closed.holds, {*astuple(step.span)} - known):
        if (start := calendar.period_at(edge).start) != edge:
            yield (
                f"{invoiced}, so it can start or end in that time only where a period does, such"
                f" as at {rfc3339(max(start, closed.start))}"
            )
    since, until = astuple(step.span.within(closed))
    for earlier in sorted(old, key=lambda earlier: earlier.span):
        if earlier.commitment.scopes == step.commitment.scopes and earlier.span.holds(since):
            since = earlier.span.end
    if step.commitment.scopes and since < until:
        yield f"{invoiced}, so a new limit, or a price for overage, can hold only from then"
