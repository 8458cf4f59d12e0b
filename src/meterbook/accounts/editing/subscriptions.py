"""Subscriptions: added, changed and ended, now or at a time."""

from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import get_args

from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts.account import Account, Customer, PlanChange, Subscription
from meterbook.accounts.changes import Later, with_change
from meterbook.accounts.editing.customers import subscribed
from meterbook.accounts.editing.edits import Edited, Manner, edit
from meterbook.accounts.editing.previews import CLOCKS_DIFFER
from meterbook.accounts.moves import as_stored, split_by_interval, with_moves_to_come
from meterbook.accounts.overrides import Override, read_override, with_override, without_override
from meterbook.accounts.price_lists import AgreedPlan
from meterbook.accounts.reading import read_subscription
from meterbook.accounts.schedule import Scheduled, scheduled
from meterbook.accounts.terms import calendar_of, slices_of
from meterbook.catalog import values
from meterbook.catalog.section import Section
from meterbook.core import names
from meterbook.core.decimals import ZERO
from meterbook.core.errors import Fields, InvalidTerms, NotFound, Refused, quoted
from meterbook.core.instants import When, instant_of, rfc3339
from meterbook.core.periods import Align, Span
from meterbook.events.known import unknown
from meterbook.events.store.chain import Log
from meterbook.invoicing.snapshot import Snapshot

PERIOD_END = "period-end"


class Listed(Struct, frozen=True):
    id: int | None  # None for a default subscription with no invoice yet
    customer: str
    plan: str  # the one chosen for now
    start: datetime
    end: datetime | None
    align: Align
    discount: Decimal | None  # the one that holds now
    bill_from: datetime | None
    changes: tuple[PlanChange, ...]
    default: bool
    closed_through: datetime | None
    scheduled: Sequence[Scheduled]
    overrides: tuple[Override, ...]
    credit_rate: Decimal | None  # its own, which holds now
    plans: Sequence[tuple[datetime, str]]  # each that it has had so far, with when it began


class Subscriptions:
    def __init__(self, log: Log) -> None:
        self._log = log

    def list(self, customer: str | Collection[str] | None = None) -> Sequence[Listed]:
        only = [customer] if isinstance(customer, str) else customer
        snapshot = Snapshot.take(self._log, only)
        accounts = snapshot.accounts()
        return [
            Listed(
                *(
                    subscription.id,
                    name,
                    subscription.plan_at(snapshot.now),
                    subscription.start,
                    subscription.end,
                    subscription.align,
                ),
                *(
                    subscription.discount_at(snapshot.now),
                    subscription.bill_from,
                    subscription.changes,
                    bool(subscription.default_start),
                ),
                subscription.progress.closed_through if subscription.progress else None,
                scheduled(
                    snapshot.catalog, replace(account, subscriptions=(subscription,)), snapshot.now
                ),
                subscription.overrides,
                subscription.credit_rate_at(snapshot.now),
                [(subscription.start, subscription.plan)]
                + [
                    (it.at, it.plan)
                    for it in subscription.changes
                    if it.plan and it.at <= snapshot.now
                ],
            )
            for name, account in sorted(accounts.items())
            for subscription in account.subscriptions
        ]

    def agreed_plans(self, customer: str) -> Sequence[AgreedPlan]:
        """Of the subscriptions that bill them now or later. A child has their parent's."""
        snapshot = Snapshot.with_payers(self._log, [customer])
        accounts, now, found = snapshot.accounts(), snapshot.now, []
        payer = accounts[customer].customer.parent_at(now) if customer in accounts else None
        account = accounts.get(payer or customer) or Account(Customer(customer))
        for own in (own for own in account.subscriptions if own.span.end > now):
            at = max(now, own.start)
            (part,) = slices_of(snapshot.catalog, account.customer, own, Span.at(at))
            terms = own.plan_at(at), part.plan, at, own.discount_at(at), own.overrides
            found.append(AgreedPlan(account.customer.id, *terms))
        return sorted(found, key=lambda agreed: agreed.at)

    def add(
        self,
        customer: str,
        plan: str,
        manner: Manner = Manner(),
        *,
        start: When | None = None,
        end: When | None = None,
        align: str | None = None,
        discount: str | None = None,
        bill_from: When | None = None,
        credit_rate: str | Decimal | None = None,
    ) -> Edited:
        """Subscribe a customer, adding them if the books do not know them.

        With no `start`, a customer who is already on the plan stays on it, so a retry adds nothing.
        """
        customer = names.required(customer, "customer")

        def propose(snapshot: Snapshot) -> Sequence[Account]:
            account = snapshot.stored_account(customer)
            given = {
                "end": end,
                "align": align,
                "discount": discount,
                "bill_from": bill_from,
                "credit_rate": credit_rate,
            }
            now = _present(account, snapshot.now)
            table = {"plan": plan, "start": now if start is None else start, **given}
            if start == PERIOD_END:
                theirs = _served(snapshot, customer) or account
                table["start"] = _period_end(snapshot, theirs, _chosen(theirs, None, now), now)
            if start is None and (same := _already_on(account, plan, now, end is not None)):
                table |= {"plan": same.plan, "start": same.start}
                _check_same_discount(customer, same, discount, now)
            if end == PERIOD_END:
                table["end"] = None
                if new := read_subscription(
                    Section(table, "", []), account.customer.zone, snapshot.catalog.plans
                ):
                    table["end"] = _period_end(snapshot, account, new, now)
            account = subscribed(account, section := Section(table, "subscription", []), snapshot)
            if section.problems:
                raise InvalidTerms(section.problems)
            return [account]

        return edit(self._log, "subscription.add", [customer], propose, manner)

    def change(
        self,
        customer: str,
        plan: str | None = None,
        manner: Manner = Manner(),
        *,
        at: When | None = None,
        discount: str | None = None,
        credit_rate: str | Decimal | None = None,
        later: str | None = None,
        subscription: int | None = None,
    ) -> Edited:
        """Move to a plan, a discount or a price of a credit: now, at a time, or at "period-end".

        If changes of the same kind are set for after that, `later` says "keep" or "drop". A
        retroactive discount or price with no `at` holds from the subscription's start.
        """
        if plan is None and discount is None and credit_rate is None:
            raise Refused("give a plan or a discount to change to, or a credit rate")
        if later not in (None, *get_args(Later)):
            raise Refused(f"later changes must be given as keep or drop, not {quoted(later)}")

        def revise(old: Subscription, time: datetime, snapshot: Snapshot) -> Subscription:
            table = {"plan": plan, "discount": "0%" if discount == "" else discount}
            section = Section(table | {"credit_rate": credit_rate}, "subscription", [])
            plans = values.one_of(snapshot.catalog.plans, "plan")
            given = section.given(plan=plans, discount=values.portion, credit_rate=values.positive)
            if section.problems:
                raise InvalidTerms(section.problems)
            _check_in_reach(customer, old, time, manner)
            new = old
            for key, value in given.items():
                since = old.start if key != "plan" and at is None and manner.retroactive else time
                new = with_change(new, key, value, Span(since, time), later)
            return new

        return self._revise("subscription.change", customer, subscription, at, revise, manner)

    def override(
        self,
        customer: str,
        manner: Manner = Manner(),
        *,
        meters: str | Sequence[str] | None = None,
        where: Mapping[str, str | Sequence[str]] | None = None,
        price: str | Decimal | None = None,
        per: str | int | None = None,
        discount: str | None = None,
        remove: bool = False,
        at: When | None = None,
        until: When | None = None,
        subscription: int | None = None,
    ) -> Edited:
        """Give some usage a price or a discount of its own; or, with `remove`, end that.

        A retroactive one with no `at` holds from the subscription's start.
        """
        if (price is not None) + (discount is not None) + remove != 1:
            raise Refused(
                "give one of ", Fields("price"), ", ", Fields("discount"), " and ", Fields("remove")
            )

        def revise(old: Subscription, time: datetime, snapshot: Snapshot) -> Subscription:
            _check_in_reach(customer, old, time, manner)
            zone = snapshot.accounts(among=[customer])[customer].customer.zone
            since = None if at is None and manner.retroactive else time
            table: dict[str, object] = {
                "meter": meters or None,
                "where": where,
                "from": since,
                "until": until,
            }
            table |= {"price": price, "per": per, "discount": "0%" if remove else discount}
            section = Section(table, "override", [])
            given = read_override(section, values.instant_in(zone))
            if section.problems:
                raise InvalidTerms(section.problems)
            held = (without_override if remove else with_override)(old.overrides, given)
            if remove and not any(map(given.is_for_same_usage, old.overrides)):
                raise NotFound(f"{customer} has no override for just that usage")
            return replace(old, overrides=held)

        customer = names.required(customer, "customer")
        return self._revise("subscription.override", customer, subscription, at, revise, manner)

    def end(
        self,
        customer: str,
        manner: Manner = Manner(),
        *,
        at: When | None = None,
        subscription: int | None = None,
    ) -> Edited:
        """End a subscription: now, at a time, or at "period-end". At its start, take it away.

        With no time given, one that ends sooner is left as it is.
        """

        def revise(old: Subscription, time: datetime, _: Snapshot) -> Subscription:
            if time < old.start:
                raise Refused(
                    f"it starts at {rfc3339(old.start)}, and cannot end before that;"
                    " to take it away, end it at its start"
                )
            if time == old.start and old.default_start:
                raise Refused(
                    "a default subscription would begin again if it were taken away; end it later,"
                    " or give the customer a subscription of their own"
                )
            return replace(old, end=min(time, old.span.end) if at in (None, PERIOD_END) else time)

        return self._revise("subscription.end", customer, subscription, at, revise, manner)

    def resume(
        self, customer: str, manner: Manner = Manner(), *, subscription: int | None = None
    ) -> Edited:
        """Take back an end that is still to come."""

        def revise(old: Subscription, _: datetime, __: Snapshot) -> Subscription:
            return replace(old, end=None)

        return self._revise("subscription.resume", customer, subscription, None, revise, manner)

    def _revise(
        self,
        kind: str,
        customer: str,
        subscription_id: int | None,
        at: When | None,
        revise: Callable[[Subscription, datetime, Snapshot], Subscription],
        manner: Manner,
    ) -> Edited:
        customer = names.required(customer, "customer")

        def propose(snapshot: Snapshot) -> Sequence[Account]:
            if (account := _served(snapshot, customer)) is None:
                raise unknown(self._log, customer)
            now = _present(account, snapshot.now)
            time = now if at is None or at == PERIOD_END else instant_of(at, account.customer.zone)
            account, moves = with_moves_to_come(account, now, subscription_id)
            ended = [
                subscription.span.end <= now
                for subscription in account.subscriptions
                if subscription.start <= now
            ]
            is_retry = at is None and subscription_id is None and ended and all(ended)
            if kind == "subscription.end" and is_retry:
                return []
            old = _chosen(account, subscription_id, time)
            if at == PERIOD_END:
                time = _period_end(snapshot, account, old, now)
            revised = (
                revise(its, time, snapshot) if its is old else its for its in account.subscriptions
            )
            plans, zone = snapshot.catalog.plans, account.customer.zone
            held = (part for its in revised for part in split_by_interval(its, plans, zone))
            return [replace(account, subscriptions=tuple(as_stored(its, moves) for its in held))]

        return edit(self._log, kind, [customer], propose, manner)


def _check_in_reach(customer: str, old: Subscription, time: datetime, manner: Manner) -> None:
    if not old.span.holds(time):
        until = f" until {rfc3339(old.end)}" if old.end else ""
        raise Refused(
            f"the subscription runs from {rfc3339(old.start)}{until}, so a change at"
            f" {rfc3339(time)} would do nothing"
        )
    if old.progress and time < old.progress.closed_through and not manner.retroactive:
        raise Refused(
            f"{customer} is invoiced through {rfc3339(old.progress.closed_through)}; change it from"
            " then, or use ",
            Fields("retroactive"),
            " and then `meterbook reprice`",
        )


def _period_end(
    snapshot: Snapshot, account: Account, subscription: Subscription, now: datetime
) -> datetime:
    """Of the period that it is in, or of its first if it has yet to start."""
    calendar = calendar_of(snapshot.catalog, account.customer, subscription)
    return calendar.period_at(max(now, subscription.start)).end


def _present(account: Account, now: datetime) -> datetime:
    """Not before an edit that has just been made by a server whose clock is a little ahead."""
    times = [
        time
        for subscription in account.subscriptions
        for time in (
            subscription.start,
            subscription.span.end,
            *(change.at for change in subscription.changes),
        )
    ]
    return max([now, *(time for time in times if time <= now + CLOCKS_DIFFER)])


def _already_on(account: Account, plan: str, now: datetime, ending: bool) -> Subscription | None:
    for subscription in account.subscriptions:
        if (
            now < subscription.span.end
            and not subscription.default_start
            and subscription.plan_at(now) == plan
        ):
            who = f"{account.customer.id} already has the plan {plan}"
            if subscription.start > now:
                raise Refused(
                    f"{who} from {rfc3339(subscription.start)}; to add another, give its start"
                )
            if subscription.end and not ending:
                raise Refused(
                    f"{who} until {rfc3339(subscription.end)}; to go on, resume that subscription"
                )
            return subscription
    return None


def _check_same_discount(
    customer: str, running: Subscription, discount: str | None, now: datetime
) -> None:
    """Adding again is a retry. It must not pass for a change that reaches back to the start."""
    given = Section({"discount": discount}, "", []).get("discount", values.portion)
    if given is not None and {given} != {
        running.discount or ZERO,
        running.discount_at(now) or ZERO,
    }:
        raise Refused(
            f"{customer} already has this plan, with another discount;"
            " use `meterbook subscriptions change --discount`"
        )


def _served(snapshot: Snapshot, customer: str) -> Account | None:
    accounts = snapshot.accounts(among=[customer])
    return accounts.get(customer)


def _chosen(account: Account, subscription_id: int | None, time: datetime) -> Subscription:
    customer = account.customer.id
    if subscription_id is not None:
        found = [
            subscription
            for subscription in account.subscriptions
            if subscription.id == subscription_id
        ]
    else:
        running = [
            subscription for subscription in account.subscriptions if not subscription.finished
        ]
        found = [subscription for subscription in running if subscription.span.holds(time)]
        found = found or [subscription for subscription in running if subscription.end == time]
    if not found:
        which = f"at {rfc3339(time)}" if subscription_id is None else str(subscription_id)
        raise NotFound(
            f"{customer} has no running subscription {which}; see `meterbook subscriptions list`"
        )
    if len(found) > 1:
        listed = ", ".join(f"{subscription.id} ({subscription.plan})" for subscription in found)
        raise Refused(
            f"{customer} has several subscriptions: {listed}; name one with ",
            Fields("subscription"),
        )
    return found[0]
