"""Brings an account in line with how a catalog lists it."""

from collections.abc import Callable

from msgspec.structs import replace

from meterbook.accounts.account import Account, Subscription
from meterbook.accounts.reading import Listing

# From the surest sign that a listed subscription is a stored one, to the weakest.
_SAME: list[Callable[[Subscription, Subscription], bool]] = [
    lambda stored, listed: (stored.start, stored.plan) == (listed.start, listed.plan),
    lambda stored, listed: stored.start == listed.start,
    lambda stored, listed: _may_move(stored) and stored.plan == listed.plan,
    lambda stored, _: _may_move(stored),
]


def _may_move(stored: Subscription) -> bool:
    return not stored.progress and not stored.default_start


def as_listed(account: Account | None, listing: Listing) -> Account:
    account = replace(account, customer=listing.customer) if account else Account(listing.customer)
    if listing.subscriptions is None:
        return account
    unmatched, listed = list(account.subscriptions), list(listing.subscriptions)
    for same in _SAME:
        for place, subscription in enumerate(listed):
            stored = next((held for held in unmatched if same(held, subscription)), None)
            if stored and subscription.id is None:
                unmatched.remove(stored)
                listed[place] = subscription.in_place_of(stored)
    # Neither a finished subscription nor a default one has to be written down to be kept.
    kept = [
        subscription
        for subscription in unmatched
        if subscription.finished or subscription.default_start
    ]
    return replace(account, subscriptions=(*listed, *kept))
