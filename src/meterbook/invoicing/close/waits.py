"""What an account waits for before a close can have anything more to do for it.

Each wait answers to one thing that a close does. A wait that ends too soon costs only time, but one
that ends too late delays an invoice, so where in doubt an account is looked at by every close.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import datetime
from zoneinfo import ZoneInfo

from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.accounts.account import Account, Subscription
from meterbook.accounts.terms import Terms, calendar_of, open_periods
from meterbook.catalog.model import Catalog
from meterbook.core.instants import EPOCH, FOREVER, MICROSECOND
from meterbook.core.periods import Calendar
from meterbook.credits import expiry, grants
from meterbook.invoicing import closed_periods
from meterbook.invoicing.close import commitments
from meterbook.invoicing.close.per_subscription import is_amended, same_period
from meterbook.invoicing.close.schedule import ALWAYS, Wait
from meterbook.invoicing.default_subscription import default_end
from meterbook.invoicing.documents import advances, one_offs
from meterbook.invoicing.documents.standalone import coming_currencies
from meterbook.invoicing.late_usage import reviews
from meterbook.invoicing.seats import seat_meters
from meterbook.rating.advance import charged_as, fees_ahead, in_force
from meterbook.storage.schema import periods


def waits_of(
    tx: Connection, catalog: Catalog, accounts: Mapping[str, Account], present: datetime
) -> dict[str, list[Wait]]:
    """`accounts` are as a close has left them, with any default subscription that has begun."""
    advance_before, waits = advances.load(tx, accounts), defaultdict[str, list[Wait]](list)
    for name, account in accounts.items():
        waits[name].append(Wait("events", _matters_before(catalog, account)))
        billed_ahead = advance_before.get(name, {})
        for subscription in account.subscriptions:
            fees = billed_ahead.pop(subscription.key, None)
            waits[name] += _of_subscription(catalog, account, subscription, fees, present)
        if billed_ahead:  # for subscriptions that are gone, so they are to be refunded
            waits[name].append(ALWAYS)
    for name, wait in (*_of_late_usage(tx, accounts), *_of_one_offs(tx, catalog, accounts)):
        waits[name].append(wait)
    for grant, span in expiry.awaiting_the_watermark(tx, catalog, accounts):
        waits[grant.customer].append(Wait.for_watermark(span.end, catalog.policy.grace))
    committed = grants.of_commitments(tx, accounts)
    for name, held in committed.items():
        waits[name] += commitments.waits_for(catalog, accounts[name], held)
    return waits


def for_period(terms: Terms) -> Wait:
    return Wait("period", terms.period.end, terms.closes_at, terms.period.start, terms.label)


def _matters_before(catalog: Catalog, account: Account) -> datetime:
    """An earlier event is late for a closed period, or may begin a default subscription."""
    if not account.subscriptions:
        return default_end(account.customer) or FOREVER if catalog.default_subscription else EPOCH
    return max(
        subscription.progress.closed_through
        if subscription.progress
        else (EPOCH if subscription.id else subscription.start)
        for subscription in account.subscriptions
    )


def _of_subscription(
    catalog: Catalog,
    account: Account,
    subscription: Subscription,
    advance_before: Terms | None,
    present: datetime,
) -> Iterator[Wait]:
    first = next(open_periods(catalog, account.customer, subscription, FOREVER), None)
    if first:
        yield for_period(first)
    elif progress := subscription.progress:  # its calendar goes on for the age bound
        calendar = calendar_of(catalog, account.customer, subscription)
        yield Wait.for_watermark(calendar.period_at(progress.aged_through).end, progress.grace)

    if advance_before and not (first and same_period(first, advance_before)):
        yield ALWAYS
    elif first and not subscription.id:
        if fees_ahead(first):
            yield Wait.for_watermark(first.period.start, first.policy.grace)
    elif first:
        due = fees_ahead(charged_as(first, advance_before))
        if due and advance_before:  # new seats come with events, which have a wait of their own
            due = replace(due, levels=advance_before.levels)
        if change := _next_change(due, advance_before):
            yield Wait("clock", change)
    for meter in seat_meters(catalog, account.customer, subscription).values():
        yield Wait("type", FOREVER, label=meter.event)
    if (
        advance_before
        and (month_end := _end_of_month(advance_before, present)) < advance_before.period.end
    ):
        yield Wait("clock", month_end)  # when part of the fee is released into revenue


def _next_change(due: Terms | None, advance_before: Terms | None) -> datetime | None:
    """From when the fees that are due in advance differ from those that have been billed."""
    spans = (part.span for fees in (due, advance_before) if fees for part in fees.slices)
    for edge in sorted({edge for span in spans for edge in (span.start, span.end)}):
        if in_force(due, edge + MICROSECOND) != in_force(advance_before, edge + MICROSECOND):
            return edge
    return None


def _end_of_month(fees: Terms, present: datetime) -> datetime:
    at = max(present, fees.period.start)
    return Calendar("month", "calendar", at, ZoneInfo(fees.timezone)).period_at(at).end


def _of_late_usage(tx: Connection, accounts: Mapping[str, Account]) -> Iterator[tuple[str, Wait]]:
    """Any other adjustment waits for the next invoice, whose period has a wait of its own."""
    pending = closed_periods.load(tx, periods.c.pending, customers=accounts)
    held = {review.key for review in reviews.load(tx)} if pending else set()
    for period in pending.values():
        account = accounts[period.terms.customer]
        subscriptions = (own for own in account.subscriptions if own.id == period.subscription_id)
        if period.key in held:  # each close lists it
            yield account.customer.id, ALWAYS
        elif any(is_amended(subscription, period) for subscription in subscriptions):
            yield account.customer.id, Wait("clock", period.amendable_from)


def _of_one_offs(
    tx: Connection, catalog: Catalog, accounts: Mapping[str, Account]
) -> Iterator[tuple[str, Wait]]:
    """One with no invoice to join gets a document of its own."""
    for one_off in one_offs.waiting(tx, accounts):
        subscriptions = accounts[one_off.customer].subscriptions
        if one_off.currency not in coming_currencies(catalog, subscriptions):
            yield one_off.customer, ALWAYS
