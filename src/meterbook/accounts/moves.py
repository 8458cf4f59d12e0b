"""A subscription has one interval, so a move to a plan with another ends it and starts the next."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from meterbook.accounts.account import Account, PlanChange, Subscription
from meterbook.catalog.model import Plan
from meterbook.core.decimals import ZERO
from meterbook.core.periods import Calendar


def split_by_interval(
    subscription: Subscription, plans: Mapping[str, Plan], zone: ZoneInfo
) -> list[Subscription]:
    """The new plan's first period is a whole one. Discount, overrides and end carry over."""
    if not (first := subscription.progress or plans.get(subscription.plan)):
        return [subscription]
    moves = (
        (change.at, plan)
        for change in subscription.changes
        if (plan := plans.get(change.plan or ""))
        and plan.interval != first.interval
        and plan.currency.code == first.currency.code
        and change.at >= subscription.open_span.start
    )
    if not (move := next(moves, None)):
        return [subscription]
    at, plan = move
    earlier = tuple(change for change in subscription.changes if change.at < at)
    if at >= subscription.span.end:
        return [replace(subscription, changes=earlier)]
    is_on_the_calendar = Calendar(plan.interval, "calendar", at, zone).period_at(at).start == at
    following = Subscription(
        plan.name,
        at,
        subscription.end,
        "calendar" if is_on_the_calendar else "start",
        subscription.discount_at(at) or None,
        changes=tuple(change for change in subscription.changes if change.at > at),
        overrides=tuple(its for its in subscription.overrides if its.span.end > at),
        credit_rate=subscription.credit_rate_at(at) if plan.credit_rate else None,
        is_a_move=True,
    )
    until = replace(
        subscription,
        end=at,
        changes=earlier,
        overrides=tuple(its for its in subscription.overrides if its.span.start < at),
    )
    return [until, *split_by_interval(following, plans, zone)]


def _joined(earlier: Subscription, following: Subscription) -> Subscription:
    """As one again, so that a move which is still to come can be edited as any change can."""
    at, discount, rate = following.start, following.discount or ZERO, following.credit_rate
    move = PlanChange(
        at,
        following.plan,
        None if discount == (earlier.discount_at(at) or ZERO) else discount,
        None if rate == earlier.credit_rate_at(at) else rate,
    )
    before = (change for change in earlier.changes if change.at < at)
    overrides = (
        *earlier.overrides,
        *(n for n in following.overrides if n not in earlier.overrides),
    )
    return replace(
        earlier, end=following.end, changes=(*before, move, *following.changes), overrides=overrides
    )


def with_moves_to_come(
    account: Account, now: datetime, named: int | None
) -> tuple[Account, list[Subscription]]:
    """With each such move as a change to the subscription before it; and those that this hides."""
    held, moves = list[Subscription](), []
    for own in sorted(account.subscriptions, key=lambda its: its.start):
        before = [its for its in held if its.end == own.start and not its.finished]
        if own.is_a_move and own.start > now and own.id != named and len(before) == 1:
            held[held.index(before[0])] = _joined(before[0], own)
            moves.append(own)
        else:
            held.append(own)
    return replace(account, subscriptions=tuple(held)) if moves else account, moves


def as_stored(subscription: Subscription, moves: Sequence[Subscription]) -> Subscription:
    same = (its for its in moves if its.start == subscription.start and subscription.is_a_move)
    return next(
        (subscription.in_place_of(its) for its in same if not subscription.id), subscription
    )
