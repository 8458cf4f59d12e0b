"""Parents, who pay for their children's usage."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import datetime

from msgspec.structs import replace

from meterbook.accounts.account import Account, Customer, Membership, ParentChange
from meterbook.catalog.credit_terms import CreditScope
from meterbook.core.errors import did_you_mean, quoted
from meterbook.core.instants import EPOCH, rfc3339
from meterbook.core.periods import Span

_MOST_HINTS = 1_000  # customers, among whom a near miss is looked for


def parents_of(*accounts: Account | None) -> set[str]:
    return {parent for account in accounts if account for parent, _ in account.customer.parents}


def with_parent(customer: Customer, parent: str | None, at: datetime) -> Customer:
    """From a time on, in place of any later change."""
    earlier = tuple(change for change in customer.parent_changes if change.at < at)
    customer = replace(customer, parent_changes=earlier)
    if at == EPOCH:
        return replace(customer, parent=parent)
    if customer.parent_at(at) == parent:
        return customer
    return replace(customer, parent_changes=(*earlier, ParentChange(at, parent)))


def with_children(
    stored: Mapping[str, Account], proposed: Mapping[str, Account]
) -> dict[str, Account]:
    """The proposed accounts and their parents, each with the children that it then has."""
    children = defaultdict(list)
    for name, account in proposed.items():
        for parent, span in account.customer.parents:
            children[parent].append(Membership(name, span))
    parents = parents_of(*proposed.values(), *map(stored.get, proposed))
    accounts = {name: stored[name] for name in sorted(parents) if name in stored} | dict(proposed)
    for name, account in accounts.items():
        before = stored[name].customer.children if name in stored else ()
        now = tuple(
            sorted([*(its for its in before if its.child not in proposed), *children[name]])
        )
        if now != account.customer.children:
            accounts[name] = replace(account, customer=replace(account.customer, children=now))
    return accounts


def problems_with_parents(
    account: Account, before: Mapping[str, Account], after: Mapping[str, Account]
) -> Iterator[str]:
    customer = account.customer
    for parent, span in customer.parents:
        if parent == customer.id:
            yield "a customer cannot be their own parent"
        elif parent not in after:
            hint = did_you_mean(parent, after) if len(after) < _MOST_HINTS else ""
            yield f"there is no customer {quoted(parent)}; add them first{hint}"
        elif children := customer.children_in(span):
            yield f"they pay for {children[0].child}, and so can have no parent at the same time"
        for own in (own for own in account.subscriptions if own.span.overlaps(span)):
            since = max(span.start, own.open_span.start)
            yield (
                f"their subscription to {own.plan} would run while {parent} pays for them. End it"
                f" when the parent takes over, which can be from {rfc3339(since)}"
            )
        if any(its.span.overlaps(span) for its in customer.commitments):
            yield f"put their commitment on {parent}, with child = {quoted(customer.id)}"
    for parent, span in before[customer.id].customer.parents if customer.id in before else ():
        if (invoiced := span.within(Span(EPOCH, before[parent].closed_through))).micros > 0:
            kept = (its for name, its in customer.parents if name == parent)
            if all(its.within(invoiced) != invoiced for its in kept):
                yield (
                    f"{parent} is invoiced for them through {rfc3339(invoiced.end)}, so they can"
                    " move only from then, by a change with a date"
                )


def problems_with_children(customer: Customer) -> Iterator[str]:
    for commitment in customer.commitments:
        found = not_children(commitment.scope, customer)
        yield from (f"commitments[{commitment.name}].child: {problem}" for problem in found)


def not_children(scope: CreditScope | None, parent: Customer) -> Iterator[str]:
    known = {membership.child for membership in parent.children}
    for name in sorted(set(scope.children if scope else ()) - known):
        yield f"{quoted(name)} is no child of {parent.id}{did_you_mean(name, known)}"
