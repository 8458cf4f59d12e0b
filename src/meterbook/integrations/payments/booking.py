"""Books the money that a processor has moved. Each function says whether it booked anything."""

from collections.abc import Iterator
from fractions import Fraction

from meterbook.core.decimals import ZERO
from meterbook.integrations.payments.positions import OUTSIDE, Position, Positions, exact
from meterbook.integrations.payments.processor import Movement
from meterbook.payments.payment import Payment
from meterbook.payments.recording import Notice, Recorder

_BALANCE = "customer balance"


def book_cash(recorder: Recorder, positions: Positions) -> bool:
    booked = [_movements(recorder, its) | _paid_outside(recorder, its) for its in positions.all]
    return any(booked)


def _movements(recorder: Recorder, position: Position) -> bool:
    known: dict[tuple[str, str], Payment] = {(its.kind, its.reference): its for its in position.own}
    undone, changed = {its.reverses for its in position.own}, False
    for movement in _worth_booking(position):
        if not (found := known.get((movement.kind, movement.reference))):
            found, changed = _book(recorder, position, movement), True
        if movement.undone_at and found.id not in undone:
            why = "the refund failed" if movement.kind == "refund" else "the money was reinstated"
            recorder.reverse(found, why, movement.undone_at, position.processor)
            changed = True
    return changed


def _worth_booking(position: Position) -> Iterator[Movement]:
    """An old failure on an invoice that is known to be paid would only raise a false alarm."""
    paid_at = [sync.paid_at for sync in position.syncs if sync.paid_at]
    for movement in position.movements:
        if not (movement.kind == "failure" and any(movement.at <= at for at in paid_at)):
            yield movement


def _book(recorder: Recorder, position: Position, movement: Movement) -> Payment:
    notice = Notice(
        position.number, movement.reference, movement.at, movement.reason, position.processor
    )
    if movement.kind == "failure":
        return recorder.fail(notice)
    if movement.kind == "payment":
        return recorder.pay(notice, movement.amount)
    return recorder.refund(notice, movement.amount, movement.kind)


def _paid_outside(recorder: Recorder, position: Position) -> bool:
    """It gives way when a person, or a bank's file, records the same money."""
    booked = position.booked_outside
    more = position.paid_outside - exact(its.amount for its in booked)
    if not more:
        return False
    if more < 0:
        for its in booked:
            recorder.reverse(its, "it has been recorded in the books", None, position.processor)
        more = position.paid_outside
    if more:
        at = max(its.at for invoice in position.invoices for its in invoice.paid_outside)
        notice = Notice(position.number, _next(position, OUTSIDE), at, None, position.processor)
        recorder.pay(notice, position.currency.round(more))
    return True


def book_balance(recorder: Recorder, positions: Positions) -> bool:
    """One move of credit between documents, as the customer's balance has made it."""
    for position in positions.all:
        if _unmatched(position) < 0:
            why = "the invoice gave it back to the customer's balance"
            recorder.reverse(_applied(position)[-1], why, None, position.processor)
            return True
    for position in (its for its in positions.all if its.in_balance > 0):
        for source in (its for its in positions.all if its.currency == position.currency):
            # Only credit that the books have too: a carried amount stays open until it is paid.
            amount = min(
                position.in_balance, -source.in_balance, -source.open, _unmatched(position)
            )
            if amount > 0:
                reference = _next(position, _BALANCE)
                notice = Notice(position.number, reference, processor=position.processor)
                recorder.apply(notice, source.number, position.currency.round(amount))
                return True
    return False


def _applied(position: Position) -> list[Payment]:
    return [its for its in position.applications if its.processor == position.processor]


def _unmatched(position: Position) -> Fraction:
    """What its invoices have taken from the balance, less what the books have of that."""
    used = exact(max(invoice.to_balance, ZERO) for invoice in position.invoices)
    return used - exact(its.applied for its in _applied(position))


def _next(position: Position, words: str) -> str:
    """A reference that was reversed cannot be used again."""
    earlier = sum(its.reference.startswith(words) and not its.reverses for its in position.own)
    return f"{words} at {position.processor}" + f" ({earlier + 1})" * bool(earlier)
