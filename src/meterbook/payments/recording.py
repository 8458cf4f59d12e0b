"""The rules for recording a payment. Each function works inside its caller's transaction."""

from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import Connection

from meterbook.core.decimals import ZERO, minus, plain, total
from meterbook.core.errors import Fields, Refused
from meterbook.core.money import Currency
from meterbook.credits.awaiting_payment import follow_payments
from meterbook.events import outbox
from meterbook.events.store.chain import Log
from meterbook.invoicing.documents.corrections import Correction
from meterbook.invoicing.documents.write_offs import reverse_write_off
from meterbook.ledger import journal
from meterbook.payments import payment, receivables
from meterbook.payments.payment import Kind, Payment
from meterbook.payments.receivables import Receivable
from meterbook.storage import rows
from meterbook.storage.schema import payments


class Recorded(Payment, frozen=True, kw_only=True):
    open: Decimal  # of its invoice, afterwards
    is_repeat: bool  # it had been recorded before, so nothing changed
    is_reversed: bool = False


class Notice(Struct, frozen=True):
    """What a person, a bank or a payment processor says of an invoice."""

    number: str
    reference: str
    at: datetime | None = None  # by default, now
    reason: str | None = None
    processor: str | None = None  # its word is a fact, so no bound is put on it


class Recorder:
    def __init__(self, log: Log, tx: Connection) -> None:
        self._log, self._tx, self._now = log, tx, log.now()

    def pay(self, notice: Notice, amount: Decimal | None) -> Recorded:
        """With no amount, it is for all that is open."""
        owed = self._find(notice.number)
        if repeat := self._repeat(owed, "payment", notice, amount):
            return repeat
        if owed.open <= 0 and (amount is None or owed.total < 0) and not notice.processor:
            if owed.written_off:
                raise Refused(
                    f"{plain(owed.written_off)} {owed.currency} of {owed.number} was written off."
                    " If they have paid after all, say how much with ",
                    Fields("amount"),
                )
            what = "a credit note" if owed.total < 0 else "settled"
            raise Refused(f"{owed.number} is {what}, and the customer owes nothing on it")
        return self._add(owed, "payment", notice, owed.open if amount is None else amount)

    def refund(
        self,
        notice: Notice,
        amount: Decimal | None,
        kind: Literal["refund", "chargeback"] = "refund",
    ) -> Recorded:
        """With no amount, it is for all that is owed to the customer."""
        owed = self._find(notice.number)
        if repeat := self._repeat(owed, kind, notice, amount and amount.copy_negate()):
            return repeat
        most = owed.refundable
        if amount is None and owed.open >= 0:
            raise Refused(
                f"{owed.number} has no credit to refund; credit it first, or give an amount"
            )
        if amount and amount > most and not notice.processor:
            raise Refused(f"only {plain(most)} {owed.currency} of {owed.number} can be refunded")
        return self._add(owed, kind, notice, owed.open if amount is None else amount.copy_negate())

    def fail(self, notice: Notice) -> Recorded:
        """An attempt that failed; or, if a payment has this reference, one that came back."""
        owed = self._find(notice.number)
        standing = (its for its in self._like(owed, "payment", notice) if not self._reversal(its))
        returned, earlier = next(standing, None), self._like(owed, "failure", notice)
        if earlier and returned and not notice.at:
            raise Refused(
                f"{owed.number} had a failure with this reference, and then a payment. If that"
                " payment has come back too, say when with ",
                Fields("date"),
            )
        if earlier and not (returned and _is_after(notice, earlier[-1])):
            return self._as_recorded(earlier[-1], is_repeat=True)
        if returned:
            amount = returned.amount.copy_negate()
            return self._add(owed, "failure", notice, amount, reverses=returned.id)
        return self._add(owed, "failure", notice, ZERO)

    def apply(self, notice: Notice, source: str, amount: Decimal | None) -> Recorded:
        """Settle an invoice from the credit that is open on another document."""
        owed, credit = self._find(notice.number), self._find(source)
        for earlier in self._like(owed, "application", notice):
            is_same = earlier.source == credit.first_number and amount in (None, earlier.applied)
            if is_same and not self._reversal(earlier):
                return self._as_recorded(earlier, is_repeat=True)
        if (owed.customer, owed.currency) != (credit.customer, credit.currency):
            raise Refused(f"{credit.number} and {owed.number} differ in customer or in currency")
        debt = total([owed.open, owed.written_off])  # like a payment, it can recover a bad debt
        most = max(min(debt, minus(ZERO, credit.open)), ZERO)
        if not (amount or most) or ((amount or most) > most and not notice.processor):
            lost = f", with {plain(owed.written_off)} written off" if owed.written_off else ""
            raise Refused(
                f"{plain(most)} {owed.currency} can be applied: {credit.number} has"
                f" {plain(credit.open)} open, and {owed.number} has {plain(owed.open)}{lost}"
            )
        moved = {"applied": amount or most, "source": credit.first_number}
        return self._add(owed, "application", notice, ZERO, **moved)

    def reverse(
        self, wrong: Payment, reason: str, at: datetime | None = None, processor: str | None = None
    ) -> Recorded:
        """By default it holds from the same day, as for one that was recorded by mistake."""
        if earlier := self._reversal(wrong):
            return self._as_recorded(earlier, is_repeat=True)
        if not wrong.can_be_reversed:
            raise Refused(f"payment {wrong.id} is a {wrong.kind}; record the payment anew instead")
        notice = Notice(wrong.invoice, wrong.reference, at or wrong.paid_at, reason, processor)
        moved = {
            "applied": minus(ZERO, wrong.applied),
            "source": wrong.source,
            "reverses": wrong.id,
        }
        return self._add(
            self._find(wrong.invoice), "reversal", notice, minus(ZERO, wrong.amount), **moved
        )

    def _find(self, number: str) -> Receivable:
        return receivables.find(self._tx, number, self._now)

    def _like(self, owed: Receivable, kind: Kind, notice: Notice) -> list[Payment]:
        same = payments.c.applies_to == owed.first_number, payments.c.reference == notice.reference
        return [its for its in payment.load(self._tx, *same) if its.kind == kind]

    def _reversal(self, earlier: Payment) -> Payment | None:
        same = payment.load(self._tx, payments.c.applies_to == earlier.applies_to)
        return next((its for its in same if its.reverses == earlier.id), None)

    def _repeat(
        self, owed: Receivable, kind: Kind, notice: Notice, amount: Decimal | None
    ) -> Recorded | None:
        """One that was taken back stays so, unless its date shows it to be another."""
        alike = self._like(owed, kind, notice)
        for earlier in reversed(alike):
            if amount in (None, earlier.amount):
                reversal = self._reversal(earlier)
                if reversal and _is_new_try(notice, reversal, alike):
                    break
                return self._as_recorded(earlier, is_repeat=True)
        for earlier in alike:
            if not self._reversal(earlier):
                raise Refused(
                    f"{owed.number} already has a {kind} of {plain(earlier.amount.copy_abs())}"
                    f" {earlier.currency} with this reference. Give another reference; or, if that"
                    f" one is wrong, run `meterbook payments reverse {earlier.id}`"
                )
        return None

    def _add(
        self, owed: Receivable, kind: Kind, notice: Notice, amount: Decimal, **more: Any
    ) -> Recorded:
        new = self._store(owed, kind, notice, amount, **more)
        numbers = {owed.first_number, new.source or owed.first_number}
        receivables.refresh(self._tx, numbers, self._now)
        self._follow_up(owed, new)
        return self._as_recorded(new, is_repeat=False)

    def _store(
        self, owed: Receivable, kind: Kind, notice: Notice, amount: Decimal, **more: Any
    ) -> Payment:
        log, tx, now = self._log, self._tx, self._now
        new = Payment(
            id=rows.next_id(tx, payments),
            kind=kind,
            customer=owed.customer,
            invoice=owed.number,
            applies_to=owed.first_number,
            currency=owed.currency,
            amount=Currency.of(owed.currency).round(amount),
            reference=notice.reference,
            paid_at=min(notice.at or now, now),
            recorded_at=now,
            reason=notice.reason,
            processor=notice.processor,
            **more,
        )
        summary = (
            f"{kind} {new.id}: {plain(new.applied or new.amount)} {new.currency} on {new.invoice}"
        )
        log.decide(tx, payment.RECORDING, summary, notice.reason, payment=new)
        payment.save(tx, new)
        journal.book(tx, new.entries())
        return new

    def _follow_up(self, before: Receivable, new: Payment) -> None:
        log, tx, after = self._log, self._tx, self._find(new.invoice)
        if (recovered := min(minus(ZERO, after.open), after.written_off)) > 0:
            reverse_write_off(Correction(log, tx, after.number), recovered)
        if new.kind == "failure":
            outbox.announce(tx, "payment.failed", [new], self._now)
        if (before.open > 0) != (after.open > 0):
            follow_payments(log, tx, new.customer)
        if before.open > 0 >= after.open and not new.processor:  # which announces it itself
            outbox.announce(tx, "invoice.paid", [self._find(new.invoice)], self._now)

    def _as_recorded(self, stored: Payment, is_repeat: bool) -> Recorded:
        return Recorded(
            **asdict(stored),
            open=self._find(stored.invoice).open,
            is_repeat=is_repeat,
            is_reversed=is_repeat and bool(self._reversal(stored)),
        )


def _is_new_try(notice: Notice, reversal: Payment, earlier: Sequence[Payment]) -> bool:
    """After a failure it must be later. After a slip, which may have been the date, any other."""
    if reversal.kind == "failure":
        return _is_after(notice, reversal)
    days = {its.paid_at.date() for its in earlier}
    return bool(notice.at and not notice.processor and notice.at.astimezone(UTC).date() not in days)


def _is_after(notice: Notice, other: Payment) -> bool:
    """By a person's word. A processor gives each try its own reference."""
    return bool(notice.at and not notice.processor and notice.at > other.paid_at)
