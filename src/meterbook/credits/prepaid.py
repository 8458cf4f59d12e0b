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
    Dealing,
    basis_of,
    currency_of,
    deal,
    money,
)
from meterbook.invoicing.idempotency import Once
from meterbook.ledger import journal
from meterbook.storage import rows, schema

_LOW_PERCENT = Decimal(10)


class Options(TypedDict, total=False):
    """Times with no offset are on the customer's clock."""

    start: When | None  # by default it covers every period that has not closed
    expires: When | None
    free: bool
    carried_over: bool  # it was paid for elsewhere, so it is deferred with no invoice
    currency: str | None
    description: str | None  # on its invoice
    alert_below: Amount | None
    once: Once | None


class Prepaid:
    def __init__(self, log: Log) -> None:
        self._log = log

    def add(self, customer: str, amount: Amount, reason: str, **how: Unpack[Options]) -> Grant:
        """Unless it is free or carried over, it is invoiced at once."""
        reason = names.reason(reason)
        if how.get("free") and how.get("carried_over"):
            raise Refused("a grant is free or carried over, and not both")
        if how.get("description") and (how.get("free") or how.get("carried_over")):
            raise Refused("a description is for the invoice, and this grant has none")
        words = names.required(how.get("description") or "Prepaid money", "description", 4_000)

        def work(dealing: Dealing) -> Grant:
            grant = _new_grant(dealing, amount, reason, how)
            what = f"{plain(grant.amount)} {grant.currency} for {grant.customer}"
            summary = f"{'free ' * grant.free}grant {grant.id}: {what}"
            self._log.decide(dealing.tx, grants.GRANTING, summary, reason, grant=grant)
            journal.book(dealing.tx, grant.opening_entries())
            if not (grant.free or grant.carried_over):
                zone, about = dealing.account.customer.zone, f"{words}: grant {grant.id}"
                if grant.expires:
                    about += f", valid through {day_of(grant.expires - MICROSECOND, zone)}"
                sale = Item("prepaid", grant.id, about, grant.amount, grant.tax)
                grant = replace(grant, invoice=_bill(dealing, grant, sale))
            grants.save(dealing.tx, [grant])
            return grant

        return deal(self._log, customer, Grant, work, how.get("once"))

    def revoke(self, grant: int, reason: str) -> Grant:
        """Take back what is left. If it was paid for, that is refunded on a credit note."""
        reason = names.reason(reason)

        def work(dealing: Dealing) -> Grant:
            one = _find(dealing.tx, grant)
            if not (left := one.balance):
                raise Refused(f"grant {one.id} has nothing left")
            summary = f"revoked grant {one.id} of {one.customer}: {plain(left)} {one.currency}"
            self._log.decide(
                dealing.tx, "prepaid.revoke", summary, reason, grant=grant, amount=left
            )
            if not one.free:
                _bill(dealing, one, one.refund(left))
            grants.save(dealing.tx, [one := replace(one, revoked=total([one.revoked, left]))])
            return one

        with self._log.database.read() as tx:
            customer = _find(tx, grant).customer
        return deal(self._log, customer, Grant, work)


def _find(tx: Connection, grant: int) -> Grant:
    if not (rows.is_id(grant) and (found := grants.load(tx, schema.grants.c.id == grant))):
        raise NotFound(f"there is no grant {grant}; `meterbook prepaid list` shows them")
    return found[0]


def _new_grant(dealing: Dealing, amount: Amount, reason: str, how: Options) -> Grant:
    customer, currency = dealing.account.customer, dealing.currency(how.get("currency"))
    size, nothing = money(amount, currency), currency.round(ZERO)
    start, expires = (
        instant_of(one, customer.zone) if one else None
        for one in (how.get("start"), how.get("expires"))
    )
    start = start or _first_open(
        [
            one
            for one in dealing.account.subscriptions
            if currency_of(dealing.snapshot.catalog, one) == currency
        ]
    )
    begins = (one.open_span.start for one in dealing.account.subscriptions)
    earliest = start or min(begins, default=dealing.snapshot.now)
    if expires and expires <= earliest:
        raise Refused(f"it would cover no period: it must expire after {rfc3339(earliest)}")
    low = how.get("alert_below")
    return Grant(
        id=rows.next_id(dealing.tx, schema.grants),
        customer=customer.id,
        currency=currency.code,
        free=bool(how.get("free")),
        carried_over=bool(how.get("carried_over")),
        start=start,
        expires=expires,
        whole_periods=False,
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
        added_at=dealing.snapshot.now,
        reason=reason,
    )


def _first_open(subscriptions: Sequence[Subscription]) -> datetime | None:
    """Where the periods that have not closed begin; None if that is all of them."""
    if not (closed := [one.progress.closed_through for one in subscriptions if one.progress]):
        return None
    return min([max(closed), *(one.open_span.start for one in subscriptions if not one.finished)])


def _bill(dealing: Dealing, grant: Grant, item: Item) -> str:
    customer, currency = dealing.account.customer, Currency.of(grant.currency)
    basis = basis_of(dealing.snapshot, customer, currency, "prepaid", item)
    return dealing.issue(replace(basis, amends=grant.invoice))
