"""Whether an edit would have time that is already over invoiced for the first time, or anew."""

from collections.abc import Collection, Iterator, Mapping
from datetime import datetime, timedelta

from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.accounts.account import Account, Customer, Subscription
from meterbook.accounts.commitments.model import Commitment, Instalment
from meterbook.accounts.commitments.steps import Step, instalments_of, steps_of
from meterbook.accounts.editing.elapsed import Repricing
from meterbook.accounts.terms import open_periods
from meterbook.catalog.model import Catalog
from meterbook.catalog.section import key_path
from meterbook.core.decimals import plain, total
from meterbook.core.display import some
from meterbook.core.errors import Fields, RetroactiveEdit, quoted
from meterbook.core.instants import in_zone
from meterbook.events import deletions
from meterbook.invoicing.default_subscription import offered
from meterbook.invoicing.snapshot import Snapshot

# A `bill_from` says that the past is meant, unless it is this far back.
_A_SLIP_IN_THE_YEAR = timedelta(days=3 * 366)

_SoFar = tuple[list[Step], list[Instalment]]


def refuse_earlier_default(old: Catalog, new: Catalog, now: datetime) -> None:
    """One misdated event would begin a subscription back there, and bill every period since."""
    if not (default := new.default_subscription):
        return
    was, nobody = old.default_subscription, Customer("")
    if was and in_zone(was.start) <= in_zone(default.start):
        return
    first = next(open_periods(new, nobody, offered(default, nobody), now), None)
    if first and first.period.end <= now:
        raise RetroactiveEdit(
            "the default subscription could invoice periods that have ended. Start it with the"
            " present period, or confirm it with ",
            Fields("retroactive"),
        )


def refuse_backdating(
    catalog: Catalog, old: Mapping[str, Account], new: Mapping[str, Account], now: datetime
) -> None:
    """Such a past was mostly billed by another biller, or is a slip; and invoices are for ever."""
    past = [
        name
        for name, account in new.items()
        if any(_backdated(catalog, old.get(name), account, now))
    ]
    if past:
        raise RetroactiveEdit(
            f"this would invoice periods that have ended, for {some(past)}. Give each a bill_from,"
            " the start of the first period to invoice; or confirm it with ",
            Fields("retroactive"),
        )


def in_deleted_time(tx: Connection, accounts: Collection[Account]) -> Iterator[str]:
    """A period there would be billed for its fee, and for none of its usage."""
    children = (its.child for account in accounts for its in account.customer.children)
    deleted = deletions.load(tx, {*children, *(account.customer.id for account in accounts)})
    for account in accounts if deleted else ():
        customer = account.customer
        for span in (own.open_span for own in account.subscriptions if not own.finished):
            if name := deleted.reaching(customer.id, span, customer.children):
                path = key_path("customers", customer.id)
                yield f"{path}: this would bill time that is sealed: {deleted.in_words(name)}"


def _backdated(
    catalog: Catalog, old: Account | None, new: Account, now: datetime
) -> Iterator[Subscription]:
    for subscription in new.subscriptions:
        if subscription.progress or (
            subscription.bill_from and now - subscription.bill_from < _A_SLIP_IN_THE_YEAR
        ):
            continue
        earlier = (
            held for held in (old.subscriptions if old else ()) if _is_same(held, subscription)
        )
        if any(held.open_span.start <= subscription.open_span.start for held in earlier):
            continue
        first = next(open_periods(catalog, new.customer, subscription, now), None)
        if first and first.period.end <= now:
            yield subscription


def _is_same(old: Subscription, new: Subscription) -> bool:
    return old.id == new.id and bool(new.id or (old.default_start and new.default_start))


def rewritten_commitments(
    before: Snapshot, catalog: Catalog, new: Mapping[str, Account]
) -> Iterator[Repricing]:
    """A new commitment may have begun, as long as none of its time is over or invoiced."""
    for name, account in new.items():
        old = before.stored_account(name)
        was = _begun(before.catalog, old, before.now) if old.revision else {}
        now = _begun(catalog, account, before.now)
        for which in (which for which in was | now if was.get(which) != now.get(which)):
            sides = [side.get(which, ([], [])) for side in (was, now)]
            if which in was or any(
                step.span.end <= before.now or step.span.start < old.closed_through
                for step in sides[1][0]
            ):
                yield Repricing(
                    name,
                    f"the commitment {quoted(which)}",
                    *_first_difference(*map(_figures, sides)),
                )


def _figures(so_far: _SoFar) -> dict[str, str]:
    steps, instalments = so_far
    return {
        "its instalments": plain(total(due.amount for due in instalments)),
        "what may be drawn": plain(total(step.amount for step in steps)),
    }


def _first_difference(was: Mapping[str, str], now: Mapping[str, str]) -> tuple[str, str, str]:
    differing = ((what, was[what], now[what]) for what in was if was[what] != now[what])
    return next(differing, ("what it pays for and when", "its terms", "others"))


def _begun(catalog: Catalog, account: Account, now: datetime) -> dict[str, _SoFar]:
    """By name: the steps that have begun, with what decides their draws; and what has been due."""
    found: dict[str, _SoFar] = {}
    for step in steps_of(catalog, account):
        own = step.commitment
        if own.name not in found:
            schedule = instalments_of(own, step.currency, account.customer.zone)
            found[own.name] = [], [due for due in schedule if due.at <= now]
        if step.span.start <= now and not step.is_rollover:
            terms = {key: getattr(own, key) for key in ("scope", "priority", "overage")}
            terms["rollover"] = own.rollover if step.span.end <= now else None
            bare = Commitment(name=own.name, start=now, end=now, amounts=(), **terms)
            found[own.name][0].append(replace(step, commitment=bare, title=""))
    return {name: so_far for name, so_far in found.items() if any(so_far)}
