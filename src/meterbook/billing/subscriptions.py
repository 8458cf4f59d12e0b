"""Subscriptions: added, changed and ended, now or at a time."""

from collections.abc import Callable, Collection, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from meterbook import names
from meterbook.billing.customers import subscribed
from meterbook.billing.defaults import with_defaults
from meterbook.billing.edits import Edited, Manner, edit
from meterbook.billing.snapshot import Snapshot
from meterbook.catalog.account import Account, Customer, PlanChange, Subscription
from meterbook.catalog.customers import read_subscription, subscription_table
from meterbook.catalog.section import Section
from meterbook.catalog.terms import chosen_plans
from meterbook.errors import InvalidTerms, NotFound, Refused
from meterbook.instants import FOREVER, When, instant_of, rfc3339
from meterbook.log.chain import Log
from meterbook.log.known import unknown
from meterbook.periods import Align, Span

_CLOCKS_DIFFER = timedelta(seconds=2)


class Listed(Struct, frozen=True):
    id: int | None  # None for a default subscription with no invoice yet
    customer: str
    plan: str  # the one chosen for now
    start: datetime
    end: datetime | None
    align: Align
    discount: Decimal | None
    bill_from: datetime | None
    changes: tuple[PlanChange, ...]
    default: bool
    closed_through: datetime | None


class Subscriptions:
    def __init__(self, log: Log) -> None:
        self._log = log

    def list(self, customer: str | Collection[str] | None = None) -> Sequence[Listed]:
        only = [customer] if isinstance(customer, str) else customer
        snapshot = Snapshot.take(self._log, only)
        accounts = with_defaults(snapshot.view, snapshot.catalog, snapshot.accounts, FOREVER, only)
        return [
            Listed(
                *(one.id, name, _plan_at(one, snapshot.now), one.start, one.end, one.align),
                *(one.discount, one.bill_from, one.changes, bool(one.default_start)),
                one.progress.closed_through if one.progress else None,
            )
            for name, account in sorted(accounts.items())
            for one in account.subscriptions
        ]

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
    ) -> Edited:
        """Subscribe a customer, adding them if the books do not know them.

        With no `start`, a customer who is already on the plan stays on it, so a retry adds nothing.
        """
        customer = names.required(customer, "customer")

        def propose(snapshot: Snapshot) -> Sequence[Account]:
            account = snapshot.accounts.get(customer) or Account(Customer(customer))
            given = {"end": end, "align": align, "discount": discount, "bill_from": bill_from}
            now = _present(account, snapshot.now)
            table = {"plan": plan, "start": now if start is None else start, **given}
            if start is None and (same := _already_on(account, plan, now, end is not None)):
                table |= {"plan": same.plan, "start": same.start}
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
        subscription: int | None = None,
    ) -> Edited:
        """Move to a plan at a time; or now, in place of any change that is still to come.

        A discount holds for every open period.
        """
        if plan is None and discount is None:
            raise Refused("give a plan or a discount to change to")

        def revise(old: Subscription, table: dict[str, Any], time: datetime) -> None:
            if discount is not None:
                table["discount"] = discount or None
            kept = [one for one in old.changes if one.at <= time or at is not None or not plan]
            table["changes"] = [{"at": one.at, "plan": one.plan} for one in kept]
            if plan and time == old.start:
                table["plan"] = plan
            elif plan and plan != _plan_at(old, time):
                if old.progress and time < old.progress.closed_through and not manner.retroactive:
                    closed = rfc3339(old.progress.closed_through)
                    raise Refused(
                        f"{customer} is invoiced through {closed}; change it from then, or use"
                        " --retroactive and then `meterbook reprice`"
                    )
                others = [one for one in table["changes"] if one["at"] != time]
                table["changes"] = [*others, {"at": time, "plan": plan}]

        return self._revise("subscription.change", customer, subscription, at, revise, manner)

    def end(
        self,
        customer: str,
        manner: Manner = Manner(),
        *,
        at: When | None = None,
        subscription: int | None = None,
    ) -> Edited:
        """End a subscription. With no `at`, one that has already ended is left as it is."""

        def revise(old: Subscription, table: dict[str, Any], time: datetime) -> None:
            table["end"] = min(time, old.span.end) if at is None else time

        return self._revise("subscription.end", customer, subscription, at, revise, manner)

    def resume(
        self, customer: str, manner: Manner = Manner(), *, subscription: int | None = None
    ) -> Edited:
        """Take back an end that is still to come."""

        def revise(_: Subscription, table: dict[str, Any], __: datetime) -> None:
            table.pop("end", None)

        return self._revise("subscription.resume", customer, subscription, None, revise, manner)

    def _revise(
        self,
        kind: str,
        customer: str,
        subscription_id: int | None,
        at: When | None,
        revise: Callable[[Subscription, dict[str, Any], datetime], None],
        manner: Manner,
    ) -> Edited:
        customer = names.required(customer, "customer")

        def propose(snapshot: Snapshot) -> Sequence[Account]:
            if (account := _served(snapshot, customer)) is None:
                raise unknown(self._log, customer)
            now = _present(account, snapshot.now)
            time = now if at is None else instant_of(at, account.customer.zone)
            ended = [one.span.end <= now for one in account.subscriptions if one.start <= now]
            is_retry = at is None and subscription_id is None and ended and all(ended)
            if kind == "subscription.end" and is_retry:
                return []
            old = _chosen(account, subscription_id, time)
            table = subscription_table(old, account.customer.zone)
            revise(old, table, time)
            new = _read(table, account, snapshot).in_place_of(old)
            held = tuple(new if one is old else one for one in account.subscriptions)
            return [replace(account, subscriptions=held)]

        return edit(self._log, kind, [customer], propose, manner)


def _present(account: Account, now: datetime) -> datetime:
    """Not before an edit that has just been made by a server whose clock is a little ahead."""
    times = [
        time
        for one in account.subscriptions
        for time in (one.start, one.span.end, *(change.at for change in one.changes))
    ]
    return max([now, *(time for time in times if time <= now + _CLOCKS_DIFFER)])


def _already_on(account: Account, plan: str, now: datetime, ending: bool) -> Subscription | None:
    for one in account.subscriptions:
        if now < one.span.end and not one.default_start and _plan_at(one, now) == plan:
            who = f"{account.customer.id} already has the plan {plan}"
            if one.start > now:
                raise Refused(f"{who} from {rfc3339(one.start)}; to add another, give its start")
            if one.end and not ending:
                raise Refused(f"{who} until {rfc3339(one.end)}; to go on, resume that subscription")
            return one
    return None


def _served(snapshot: Snapshot, customer: str) -> Account | None:
    accounts = with_defaults(
        snapshot.view, snapshot.catalog, snapshot.accounts, FOREVER, [customer]
    )
    return accounts.get(customer)


def _read(table: dict[str, Any], account: Account, snapshot: Snapshot) -> Subscription:
    section = Section(table, "subscription", problems := list[str]())
    subscription = read_subscription(section, account.customer.zone, snapshot.catalog.plans)
    if problems or not subscription:
        raise InvalidTerms(problems)
    return subscription


def _plan_at(subscription: Subscription, time: datetime) -> str:
    return chosen_plans(subscription, Span(time, time))[0][1]


def _chosen(account: Account, subscription_id: int | None, time: datetime) -> Subscription:
    customer = account.customer.id
    if subscription_id is not None:
        found = [one for one in account.subscriptions if one.id == subscription_id]
    else:
        running = [one for one in account.subscriptions if not one.finished]
        found = [one for one in running if one.span.holds(time)]
        found = found or [one for one in running if one.end == time]
    if not found:
        which = f"at {rfc3339(time)}" if subscription_id is None else str(subscription_id)
        raise NotFound(
            f"{customer} has no running subscription {which}; see `meterbook subscriptions list`"
        )
    if len(found) > 1:
        listed = ", ".join(f"{one.id} ({one.plan})" for one in found)
        raise Refused(
            f"{customer} has several subscriptions: {listed}; name one with --subscription"
        )
    return found[0]
