"""Brings an account in line with how a catalog lists it."""

from collections.abc import Callable

from msgspec.structs import replace

from meterbook.accounts.account import Account, Customer, Subscription
from meterbook.accounts.commitments.model import in_order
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
    account = _with_customer(account, listing.customer) if account else Account(listing.customer)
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


def _with_customer(account: Account, listed: Customer) -> Account:
    """A commitment whose time has all been invoiced need not be written down to be kept."""
    names = {commitment.name for commitment in listed.commitments}
    over = [
        commitment
        for commitment in account.customer.commitments
        if commitment.end <= account.closed_through and commitment.name not in names
    ]
    return replace(
        account, customer=replace(listed, commitments=in_order([*over, *listed.commitments]))
    )
