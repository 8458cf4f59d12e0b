"""What to change at a processor next. It only looks at positions, and does no I/O."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from fractions import Fraction

from msgspec import Struct

from meterbook.integrations.payments.positions import NOTHING, Position, Positions, exact
from meterbook.integrations.payments.processor import Remote
from meterbook.invoicing.documents.invoice import Invoice


class Bill(Struct, frozen=True):
    number: str
    is_held: bool


class Credit(Struct, frozen=True):
    number: str
    against: Remote | None  # None gives it straight to the balance
    amount: Decimal
    turn: int


class Adjust(Struct, frozen=True):
    number: str
    customer: str
    amount: Decimal
    turn: int


class Waive(Struct, frozen=True):
    invoice: Remote
    amount: Decimal
    turn: int


class ReportPayment(Struct, frozen=True):
    invoice: Remote
    amount: Decimal


class Release(Struct, frozen=True):
    invoice: Remote


class GiveUp(Struct, frozen=True):
    invoice: Remote


class Discard(Struct, frozen=True):
    draft: Remote


Step = Bill | Credit | Adjust | Waive | ReportPayment | Release | GiveUp | Discard


def upkeep(positions: Positions) -> Iterator[Step]:
    """For what has happened without a document: a payment, a refund, or the last of a debt."""
    for position in (its for its in positions.all if its.standing and not its.is_pending):
        gap, round_ = position.gap(), position.currency.round
        for invoice in position.invoices:
            if (paid := min(gap, position.unreported, Fraction(invoice.remaining))) > 0:
                yield ReportPayment(invoice, round_(paid))
        # Before the balance, which would leave an open invoice asking for the money.
        for invoice in () if position.waiting else position.invoices:
            most = Fraction(min(invoice.remaining, invoice.creditable))
            if (less := min(_not_owed(position), most)) > 0:
                yield Waive(invoice, round_(less), len(position.adjustments))
        if change := _adjustment(position):
            last = position.standing[-1]
            yield Adjust(last.number, last.customer, round_(change), len(position.adjustments))
        for invoice in (its for its in position.invoices if its.state == "open"):
            if position.waiting:
                break
            if position.open <= 0 < position.receivable.written_off:
                yield GiveUp(invoice)
            elif invoice.is_held:
                yield Release(invoice)


def _not_owed(position: Position) -> Fraction:
    """What no document will take off. Any other excess is a person's doing, and is only named."""
    written_off = Fraction(position.receivable.written_off)
    excess = min(position.gap(), position.came_back + written_off)
    if position.owed() <= 0:  # the invoice is given up instead, so that it can still be paid
        return excess
    return max(excess, min(position.asked - position.owed(), written_off))


def _adjustment(position: Position) -> Fraction:
    gap, so_far = position.gap(), exact(its.to_balance for its in position.adjustments)
    # A credit that the customer has since had in another way. If an invoice has just used it too,
    # this leaves a debit, which their next invoice collects.
    if gap < 0:
        return max(min(-gap, -position.in_balance, position.taken_out - so_far), NOTHING)
    # That other way has failed; or an amount that was carried has been paid outside.
    carried = max(min(position.in_balance, position.unreported), NOTHING)
    return -min(gap, max(so_far, NOTHING) + carried)


def superseded(waiting: Sequence[Invoice], arrived: set[str]) -> set[str | None]:
    """A document that was reissued before it arrived is left out, and so is its cancellation."""
    pairs = [
        (its.cancels, its.number)
        for its in waiting
        if its.cancels and its.purpose != "void" and not {its.cancels, its.number} & arrived
    ]
    return {number for pair in pairs for number in pair}


def needless(position: Position) -> set[str | None]:
    """The waiting documents that the processor has no use for, wherever they are in the queue."""
    arrived = {remote.number for remote in position.remotes if position.of(remote.number)}
    numbers = superseded(position.waiting, arrived)
    if position.open <= 0 and not position.standing:
        numbers |= {its.number for its in position.waiting if its.total > 0} - arrived
    return numbers & {its.number for its in position.waiting}


def first_of(position: Position) -> Invoice:
    """A credit waits for the reissue that takes the place of its invoice."""
    first = position.waiting[0]
    if first.total < 0 and not first.cancels and not position.invoices:
        return next((its for its in position.waiting if its.total > 0), first)
    return first


def step_for(position: Position, document: Invoice) -> Bill | Credit | None:
    """None if the processor has all of it that it should have."""
    number, there = str(document.number), position.of(document.number)
    if document.total > 0 or not (document.total or document.cancels):
        is_held = len(position.waiting) > 1 or position.open < document.total
        is_asked_for = document.total > 0 and position.gap(after=document) >= 0
        return None if there or is_asked_for else Bill(number, is_held)
    # Never more than the gap, so that nobody is credited with money that they did not pay.
    amount = min(-position.unsent(document), position.gap(after=document))
    if amount <= 0:
        return None
    creditable = [its for its in position.invoices if its.creditable > 0]
    unpaid = [its for its in creditable if its.remaining]
    if not creditable and amount == -Fraction(document.total) and not document.cancels:
        return Bill(number, is_held=False)
    if against := next(reversed(unpaid or creditable), None):
        amount = min(amount, Fraction(against.creditable))
        amount = min(amount, Fraction(against.remaining)) if len(unpaid) > 1 else amount
    return Credit(number, against, position.currency.round(amount), len(there))
