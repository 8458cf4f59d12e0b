"""A default subscription gives way to one of the customer's own, or to a parent."""

from collections.abc import Mapping
from datetime import datetime

from msgspec.structs import replace

from meterbook.accounts.account import Account
from meterbook.invoicing.snapshot import Snapshot


def giving_way(snapshot: Snapshot, edited: Mapping[str, Account]) -> dict[str, Account]:
    """The edited accounts, with a default subscription ended where the customer's own begins."""
    edited = {name: _without_empty(account) for name, account in edited.items()}
    taking_over = {name for name, account in edited.items() if _own_start(account)}
    served = snapshot.accounts(among=taking_over)

    def revised(name: str, account: Account) -> Account:
        before, start = served.get(name), _own_start(account)
        if before is None:
            return account
        unstored = [
            subscription
            for subscription in before.subscriptions
            if not subscription.id
            and start
            and subscription.start < start
            and not any(its.default_start for its in account.subscriptions)
        ]
        held = [
            replace(subscription, end=start)
            if subscription.default_start
            and not subscription.finished
            and subscription.end in (None, _own_start(before))
            and (start is None or start >= subscription.open_span.start)
            else subscription
            for subscription in (*account.subscriptions, *unstored)
        ]
        return _without_empty(replace(account, subscriptions=tuple(held)))

    return {name: revised(name, account) for name, account in edited.items()}


def _without_empty(account: Account) -> Account:
    """A subscription that ends as it starts never ran, and is taken away."""
    running = tuple(
        subscription
        for subscription in account.subscriptions
        if subscription.end != subscription.start
    )
    return replace(account, subscriptions=running)


def _own_start(account: Account) -> datetime | None:
    """Of their first subscription of their own, or of their time with a parent."""
    own = (its.start for its in account.subscriptions if not its.default_start)
    return min([*own, *(span.start for _, span in account.customer.parents)], default=None)
