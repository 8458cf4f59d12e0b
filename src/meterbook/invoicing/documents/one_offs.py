"""One-off charges and credits."""

from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from decimal import Decimal
from itertools import chain
from typing import Any, Literal, TypedDict, Unpack

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, func, select

from meterbook.accounts import account_store
from meterbook.accounts.account import Account, Subscription
from meterbook.accounts.taxes import Taxes
from meterbook.core import codec, names
from meterbook.core.decimals import plain
from meterbook.core.errors import NotFound, Refused, check_options
from meterbook.core.instants import EPOCH, MICROSECOND
from meterbook.core.money import Currency
from meterbook.core.periods import Span
from meterbook.core.tax import Tax
from meterbook.credits.awaiting_payment import follow_payments
from meterbook.credits.wallets import Wallets
from meterbook.events.store.chain import Log
from meterbook.invoicing.documents import credit_notes, invoices
from meterbook.invoicing.documents.inputs import ChargeKey, Item, Purpose
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.documents.standalone import (
    Amount,
    UnitOfWork,
    coming_currencies,
    in_unit_of_work,
    inputs_of,
    money,
    parent_of,
)
from meterbook.invoicing.idempotency import IdempotencyKey
from meterbook.payments.bad_debts import follow_credits
from meterbook.rating.lines import LineRef
from meterbook.storage import checked, rows
from meterbook.storage.schema import decisions, one_offs

ADDING = ("one_off.charge", "one_off.credit", "one_off.interim")


class Interim(Struct, frozen=True):
    """The invoice in mid-period that a one-off takes off the period's own."""

    subscription_id: int
    period: Span
    number: str = ""

    @staticmethod
    def taken_off_as(number: str) -> str:
        return f"Less what was invoiced on {number}"

    def item(self, one_off: int, words: str, amount: Decimal, tax: Tax) -> Item:
        charge = ChargeKey("period", self.subscription_id, self.period.start)
        return Item("interim", one_off, words, amount, tax, charge, self.period)


class OneOff(Struct, frozen=True, kw_only=True):
    id: int
    customer: str
    currency: str
    amount: Decimal  # negative for a credit
    description: str
    added_at: datetime
    state: Literal["waiting", "billed", "withdrawn"] = "waiting"
    document: str | None = None  # the first that it was on
    invoice: str | None = None  # the one that it is a credit against
    child: str | None = None  # whom it is for, if the customer is their parent
    interim: Interim | None = None

    def waits_for(self, subscription: Subscription) -> bool:
        """Whether it can go only on an invoice that this subscription has yet to have."""
        return self.comes_off(subscription.key, subscription.open_span)

    def comes_off(self, subscription_id: int, period: Span) -> bool:
        """Whether it takes an interim invoice off that period's own."""
        its = self.interim
        return bool(its and its.subscription_id == subscription_id and its.period.overlaps(period))

    def item(self, taxes: Taxes, account: Account) -> Item:
        """It is supplied when it is added, and an interim invoice with the rest of its period."""
        at = self.interim.period.end - MICROSECOND if self.interim else self.added_at
        tax = taxes.for_account(account, Currency.of(self.currency), at)
        if self.interim:
            # At the rate of the usage that it comes off, so that it keeps the tax it bore.
            return self.interim.item(self.id, self.description, self.amount, tax)
        words = f"{self.child}: {self.description}" if self.child else self.description
        return Item("manual", self.id, words, self.amount, tax, child=self.child)


class OneOffOptions(TypedDict, total=False):
    description: str | None  # for the customer to read; by default, the reason
    currency: str | None
    now: bool  # on a document of its own
    idempotency_key: IdempotencyKey | None


def load(
    tx: Connection, *conditions: Any, customers: Collection[str] | None = None
) -> list[OneOff]:
    return checked.load(tx, one_offs, OneOff, *conditions, customers=customers)


def waiting(tx: Connection, customers: Collection[str] | None) -> list[OneOff]:
    return load(tx, one_offs.c.waiting, customers=customers)


def after_reissues(tx: Connection, one_off: OneOff) -> OneOff:
    """An interim invoice is taken off under the number that it now has."""
    if not one_off.interim:
        return one_off
    number = invoices.standing_number(tx, one_off.interim.number)
    return replace(one_off, description=Interim.taken_off_as(number))


def check(tx: Connection, customers: Collection[str]) -> None:
    """Before an invoice: one that has gone, or that only seems billed, would be left off it."""
    load(tx, customers=customers)
    decided = select(func.count()).where(decisions.c.kind.in_(ADDING))
    if rows.count(tx, one_offs) != tx.scalar(decided):
        raise checked.damage("a one-off")


def save(tx: Connection, changed: Iterable[OneOff]) -> None:
    stored = [
        {
            "id": one_off.id,
            "customer": one_off.customer,
            "waiting": one_off.state == "waiting",
            "body": codec.encode(one_off),
        }
        for one_off in changed
    ]
    checked.put(tx, one_offs, stored)


def mark_billed(tx: Connection, were_waiting: Sequence[OneOff], issued: Iterable[Invoice]) -> None:
    by_ref = {
        LineRef("interim" if one_off.interim else "manual", number=one_off.id).text: one_off
        for one_off in were_waiting
    }
    save(
        tx,
        (
            replace(by_ref[line.ref], state="billed", document=invoice.number)
            for invoice in (issued if by_ref else ())
            for line in invoice.lines
            if line.ref in by_ref
        ),
    )


class OneOffs:
    def __init__(self, log: Log) -> None:
        self._log = log

    def list(self, customer: str | None = None, *, all: bool = False) -> Sequence[OneOff]:
        """Those that wait for an invoice, or all that there have been."""
        only = None if customer is None else [customer]
        with self._log.database.read() as tx:
            payers = only and [*only, *chain(*account_store.parents_by_child(tx, only).values())]
            found = load(tx, customers=payers) if all else waiting(tx, payers)
        return [its for its in found if only is None or customer in (its.customer, its.child)]

    def charge(
        self, customer: str, amount: Amount, reason: str, **how: Unpack[OneOffOptions]
    ) -> OneOff:
        """It goes on the next invoice; or on its own, with `now` or if none is to come."""
        check_options(how, OneOffOptions.__annotations__)
        return self._add("charge", customer, amount, names.reason(reason), how)

    def credit(
        self,
        customer: str | None,
        amount: Amount | None,
        reason: str,
        *,
        invoice: str | None = None,
        line: int | None = None,
        **how: Unpack[OneOffOptions],
    ) -> OneOff:
        """With `invoice`, it is a credit note against that, by default for all that is left."""
        check_options(how, OneOffOptions.__annotations__)
        reason = names.reason(reason)
        if invoice is not None:
            return self._credit_invoice(customer, invoice, amount, line, reason, how)
        if customer is None or amount is None or line is not None:
            raise Refused("give a customer and an amount; or an invoice, and perhaps its line")
        return self._add("credit", customer, amount, reason, how)

    def _credit_invoice(
        self,
        customer: str | None,
        number: str,
        amount: Amount | None,
        line: int | None,
        reason: str,
        how: OneOffOptions,
    ) -> OneOff:
        words = names.description(how.get("description") or reason)
        with self._log.database.read() as tx:
            document = invoices.find_intact(tx, number)
        owner, currency = document.invoice.customer, document.inputs.heading.currency
        if (
            customer not in (None, owner)
            or (how.get("currency") or currency.code).upper() != currency.code
        ):
            raise Refused(f"{number} is an invoice to {owner}, in {currency.code}")
        size = None if amount is None else money(amount, currency)

        def work(unit: UnitOfWork) -> OneOff:
            tx, snapshot = unit.tx, unit.snapshot
            credit_notes.check_can_be_credited(tx, document.invoice)
            key, purpose = rows.next_id(tx, one_offs), document.inputs.purpose
            if purpose == "prepaid":
                items = [credit_notes.against_grant(tx, document, words, size)]
            else:
                items = credit_notes.against_invoice(tx, document, key, words, size, line)
                wallets = Wallets(tx, [owner], EPOCH)
                wallets.mark_credited((owner, currency.code), items)
                wallets.save(tx)
            one_off = OneOff(
                id=key,
                customer=owner,
                currency=currency.code,
                amount=currency.total(item.amount for item in items),
                description=words,
                added_at=snapshot.now,
                invoice=number,
            )
            self._record(tx, "credit", one_off, reason)
            kind: Purpose = "prepaid" if purpose == "prepaid" else "one_off"
            inputs = inputs_of(snapshot, unit.account.customer, currency, kind, *items)
            note = unit.issue(replace(inputs, amends=number))
            save(tx, [one_off := replace(one_off, state="billed", document=note)])
            follow_credits(self._log, tx, [invoices.find_intact(tx, note).invoice])
            follow_payments(self._log, tx, owner)
            return one_off

        return in_unit_of_work(self._log, owner, OneOff, work, how.get("idempotency_key"))

    def _record(self, tx: Connection, kind: str, one_off: OneOff, reason: str) -> None:
        amount = f"{plain(one_off.amount.copy_abs())} {one_off.currency}"
        summary = f"{kind} {one_off.id}: {amount} for {one_off.customer}"
        summary += f", against {one_off.invoice}" * bool(one_off.invoice)
        self._log.decide(tx, f"one_off.{kind}", summary, reason, one_off=one_off)

    def _add(
        self, kind: str, customer: str, amount: Amount, reason: str, how: OneOffOptions
    ) -> OneOff:
        words = names.description(how.get("description") or reason)
        parent = parent_of(self._log, customer)

        def work(unit: UnitOfWork) -> OneOff:
            tx, snapshot, account = unit.tx, unit.snapshot, unit.account
            size = money(amount, currency := unit.currency(how.get("currency")))
            one_off = OneOff(
                id=rows.next_id(tx, one_offs),
                customer=account.customer.id,
                currency=currency.code,
                amount=size if kind == "charge" else size.copy_negate(),
                description=words,
                added_at=snapshot.now,
                child=parent and names.required(customer, "customer"),
            )
            self._record(tx, kind, one_off, reason)
            is_coming = one_off.currency in coming_currencies(
                snapshot.catalog, account.subscriptions
            )
            if how.get("now") or not (is_coming or account.customer.hold):
                item = one_off.item(snapshot.taxes, account)
                inputs = inputs_of(snapshot, account.customer, currency, "one_off", item)
                one_off = replace(one_off, state="billed", document=unit.issue(inputs))
            save(tx, [one_off])
            return one_off

        return in_unit_of_work(
            self._log, parent or customer, OneOff, work, how.get("idempotency_key")
        )

    def withdraw(self, one_off: int, reason: str) -> OneOff:
        """Take back one that is still waiting."""
        reason = names.reason(reason)
        with self._log.database.write() as tx:
            if not (rows.is_id(one_off) and (found := load(tx, one_offs.c.id == one_off))):
                raise NotFound(f"there is no one-off {one_off}")
            if (item := found[0]).state != "waiting":
                remedy = f" on {item.document}; add its opposite instead" if item.document else ""
                raise Refused(f"one-off {item.id} was already {item.state}{remedy}")
            if item.interim:
                raise Refused(
                    f"one-off {item.id} takes an interim invoice off the period's own; without"
                    " it, the customer would pay twice"
                )
            summary = f"withdrew one-off {item.id} of {item.customer}"
            self._log.decide(tx, "one_off.withdraw", summary, reason, one_off=item.id)
            save(tx, [item := replace(item, state="withdrawn")])
        return item
