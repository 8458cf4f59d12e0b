"""What a person does with prepaid money: grant it, and take it back."""

from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from typing import TypedDict, Unpack

from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.accounts.account import Subscription
from meterbook.core import names
from meterbook.core.decimals import ZERO, plain, total
from meterbook.core.errors import NotFound, Refused
from meterbook.core.instants import MICROSECOND, When, instant_of, rfc3339
from meterbook.core.money import Currency, percent_of
from meterbook.core.periods import day_of
from meterbook.credits import grants
from meterbook.credits.grants import Grant
from meterbook.events.store.chain import Log
from meterbook.invoicing.documents.inputs import Item
from meterbook.invoicing.documents.standalone import (
    Amount,
    UnitOfWork,
    currency_of,
    in_unit_of_work,
    inputs_of,
    money,
)
from meterbook.invoicing.idempotency import IdempotencyKey
from meterbook.ledger import journal
from meterbook.storage import rows, schema

_LOW_PERCENT = Decimal(10)


class GrantOptions(TypedDict, total=False):
    """Times with no offset are on the customer's clock."""

    start: When | None  # by default it covers every period that has not closed
    expires: When | None
    free: bool
    carried_over: bool  # it was paid for elsewhere, so it is deferred with no invoice
    currency: str | None
    description: str | None  # on its invoice
    alert_below: Amount | None
    idempotency_key: IdempotencyKey | None


class Prepaid:
    def __init__(self, log: Log) -> None:
        self._log = log

    def add(self, customer: str, amount: Amount, reason: str, **how: Unpack[GrantOptions]) -> Grant:
        """Unless it is free or carried over, it is invoiced at once."""
        reason = names.reason(reason)
        if how.get("free") and how.get("carried_over"):
            raise Refused("a grant is free or carried over, and not both")
        if how.get("description") and (how.get("free") or how.get("carried_over")):
            raise Refused("a description is for the invoice, and this grant has none")
        words = names.required(how.get("description") or "Prepaid money", "description", 4_000)

        def work(unit: UnitOfWork) -> Grant:
            grant = _new_grant(unit, amount, reason, how)
            what = f"{plain(grant.amount)} {grant.currency} for {grant.customer}"
            summary = f"{'free ' * grant.free}grant {grant.id}: {what}"
            self._log.decide(unit.tx, grants.GRANTING, summary, reason, grant=grant)
            journal.book(unit.tx, grant.opening_entries())
            if not (grant.free or grant.carried_over):
                zone, about = unit.account.customer.zone, words
                if grant.expires:
                    about += f", valid through {day_of(grant.expires - MICROSECOND, zone)}"
                sale = Item("prepaid", grant.id, about, grant.amount, grant.tax)
                grant = replace(grant, invoice=_bill(unit, grant, sale))
            grants.save(unit.tx, [grant])
            return grant

        return in_unit_of_work(self._log, customer, Grant, work, how.get("idempotency_key"))

    def revoke(self, grant: int, reason: str) -> Grant:
        """Take back what is left. If it was paid for, that is refunded on a credit note."""
        reason = names.reason(reason)

        def work(unit: UnitOfWork) -> Grant:
            held = _find(unit.tx, grant)
            if not (left := held.balance):
                raise Refused(f"grant {held.id} has nothing left")
            summary = f"revoked grant {held.id} of {held.customer}: {plain(left)} {held.currency}"
            self._log.decide(unit.tx, "prepaid.revoke", summary, reason, grant=grant, amount=left)
            if not held.free:
                _bill(unit, held, held.refund(left))
            so_far = grants.billed_so_far(unit.tx, unit.account)
            held = replace(held, revoked=total([held.revoked, left]), revoked_after=so_far)
            grants.save(unit.tx, [held])
            return held

        with self._log.database.read() as tx:
            customer = _find(tx, grant).customer
        return in_unit_of_work(self._log, customer, Grant, work)


def _find(tx: Connection, grant: int) -> Grant:
    if not (rows.is_id(grant) and (found := grants.load(tx, schema.grants.c.id == grant))):
        raise NotFound(f"there is no grant {grant}; `meterbook prepaid list` shows them")
    return found[0]


def _new_grant(unit: UnitOfWork, amount: Amount, reason: str, how: GrantOptions) -> Grant:
    customer, currency = unit.account.customer, unit.currency(how.get("currency"))
    size, nothing = money(amount, currency), currency.round(ZERO)
    start, expires = (
        instant_of(time, customer.zone) if time else None
        for time in (how.get("start"), how.get("expires"))
    )
    start = start or _first_open(
        [
            subscription
            for subscription in unit.account.subscriptions
            if currency_of(unit.snapshot.catalog, subscription) == currency
        ]
    )
    begins = (subscription.open_span.start for subscription in unit.account.subscriptions)
    earliest = start or min(begins, default=unit.snapshot.now)
    if expires and expires <= earliest:
        raise Refused(f"it would cover no period: it must expire after {rfc3339(earliest)}")
    low = how.get("alert_below")
    return Grant(
        id=rows.next_id(unit.tx, schema.grants),
        customer=customer.id,
        currency=currency.code,
        free=bool(how.get("free")),
        carried_over=bool(how.get("carried_over")),
        start=start,
        expires=expires,
        whole_periods=False,
        added_after=grants.billed_so_far(unit.tx, unit.account),
        amount=size,
        drawn=nothing,
        expired=nothing,
        revoked=nothing,
        tax=customer.tax,
        alert_below=(
            currency.round(percent_of(size, _LOW_PERCENT))
            if low is None
            else money(low, currency, "amount to alert below", zero=True)
        ),
        added_at=unit.snapshot.now,
        reason=reason,
    )


def _first_open(subscriptions: Sequence[Subscription]) -> datetime | None:
    """Where the periods that have not closed begin; None if that is all of them."""
    if not (
        closed := [
            subscription.progress.closed_through
            for subscription in subscriptions
            if subscription.progress
        ]
    ):
        return None
    return min(
        [
            max(closed),
            *(
                subscription.open_span.start
                for subscription in subscriptions
                if not subscription.finished
            ),
        ]
    )


def _bill(unit: UnitOfWork, grant: Grant, item: Item) -> str:
    customer, currency = unit.account.customer, Currency.of(grant.currency)
    inputs = inputs_of(unit.snapshot, customer, currency, "prepaid", item)
    return unit.issue(replace(inputs, amends=grant.invoice))
