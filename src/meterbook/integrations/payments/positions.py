"""Each of a customer's receivables, beside what a processor has for it.

The processor asks the customer for what remains of its invoices, and for what those invoices and
their credit notes have added to the customer's balance. That sum should be what the books have
open. Whatever is sent, booked or reported as a difference follows from the gap between the two.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from decimal import Decimal
from fractions import Fraction
from functools import cached_property

from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.core.decimals import total
from meterbook.core.errors import NotFound
from meterbook.core.money import Currency
from meterbook.integrations.payments.processor import Movement, Remote, Snapshot
from meterbook.invoicing.documents import invoices
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.documents.sync_queue import InvoiceSync
from meterbook.payments import payment, receivables
from meterbook.payments.payment import Payment
from meterbook.payments.receivables import Receivable

OUTSIDE = "paid out of band"  # how the reference of such a payment begins
NOTHING = Fraction()


def exact(amounts: Iterable[Decimal]) -> Fraction:
    return sum(map(Fraction, amounts), NOTHING)


def _positive(amount: Fraction) -> Fraction:
    return max(amount, NOTHING)


class Documents:
    """A document never changes, so each is read once."""

    def __init__(self) -> None:
        self._read: dict[str, Invoice] = {}

    def find(self, tx: Connection, number: str) -> Invoice:
        if number not in self._read:
            self._read[number] = invoices.find(tx, number).invoice
        return self._read[number]

    def original_of(self, tx: Connection, remote: Remote) -> Invoice | None:
        """Other books may have used the same number."""
        try:
            invoice = self.find(tx, remote.number)
        except NotFound:
            return None
        is_same = (invoice.checksums.basis, invoice.currency) == (remote.checksum, remote.currency)
        return invoice if is_same else None


class Position:
    """Amounts are positive where the customer owes them."""

    def __init__(self, receivable: Receivable, processor: str) -> None:
        self.receivable, self.processor = receivable, processor
        self.number, self.open = receivable.first_number, Fraction(receivable.open)
        self.currency = Currency.of(receivable.currency)
        self.remotes: list[Remote] = []
        self.syncs: list[InvoiceSync] = []
        self.waiting: list[Invoice] = []
        self.payments: list[Payment] = []  # with the applications of its credit to others
        self.from_balance = NOTHING  # what the books know that the customer's balance has settled
        self.balance_by_hand = NOTHING  # a person's change to the balance that counts for this

    def of(self, number: str | None) -> list[Remote]:
        """What stands for a document there, or once did."""
        return [
            remote
            for remote in self.remotes
            if remote.number == number
            and remote.state != "draft"
            and remote.kind != "adjustment"
            and not (remote.kind == "credit_note" and remote.is_by_hand)
        ]

    @cached_property
    def standing(self) -> list[Remote]:
        return [remote for remote in self.remotes if remote.stands]

    @cached_property
    def invoices(self) -> list[Remote]:
        return [remote for remote in self.standing if remote.kind == "invoice"]

    @property
    def adjustments(self) -> list[Remote]:
        return [remote for remote in self.remotes if remote.kind == "adjustment"]

    @property
    def is_pending(self) -> bool:
        return any(invoice.is_pending for invoice in self.invoices)

    @property
    def remaining(self) -> Fraction:
        return exact(invoice.remaining for invoice in self.invoices)

    @property
    def in_balance(self) -> Fraction:
        """Its part of the customer's balance, as far as the books have not matched it."""
        added = exact(remote.to_balance for remote in self.standing)
        return added + self.balance_by_hand - self.from_balance

    @property
    def asked(self) -> Fraction:
        return self.remaining + self.in_balance

    def unsent(self, document: Invoice) -> Fraction:
        there = self.of(document.number)
        if document.total >= 0:
            return NOTHING if there else Fraction(document.total)
        return min(Fraction(document.total) - exact(remote.total for remote in there), NOTHING)

    def owed(self, after: Invoice | None = None) -> Fraction:
        """What would be open if all money were booked, and what waits had not been issued."""
        later = (document for document in self.waiting if document is not after)
        return self.open - self.unbooked - sum(map(self.unsent, later))

    def gap(self, after: Invoice | None = None) -> Fraction:
        """How much too much the processor asks. It may go on asking for what was written off."""
        excess = self.asked - self.owed(after)
        allowed = _positive(Fraction(self.receivable.written_off) - self.waived)
        return _positive(excess - allowed) if excess > 0 else excess

    @property
    def waived(self) -> Fraction:
        """Of its last reissue, for what was taken off an earlier one is cancelled with that."""
        own = [
            its for its in self.adjustments if its.stands and its.number == self.receivable.number
        ]
        return exact(its.to_balance for its in own) - exact(its.total for its in own)

    @cached_property
    def movements(self) -> list[Movement]:
        moved: dict[tuple[str, str], Movement] = {}
        for its in (movement for remote in self.remotes for movement in remote.movements):
            same = moved.get(key := (its.kind, its.reference))  # it paid two of these invoices
            moved[key] = replace(same, amount=total([same.amount, its.amount])) if same else its
        return sorted(moved.values(), key=lambda movement: movement.at)

    @cached_property
    def own(self) -> list[Payment]:
        return [its for its in self.payments if its.applies_to == self.number]

    def _still_standing(self, kind: str) -> list[Payment]:
        undone = {its.reverses for its in self.own}
        return [its for its in self.own if its.kind == kind and its.id not in undone]

    @cached_property
    def _references(self) -> set[str]:
        return {movement.reference for movement in self.movements}

    @property
    def collected(self) -> Fraction:
        """By the processor, less what it has given back."""
        return sum(
            (
                Fraction(movement.amount) * (1 if movement.kind == "payment" else -1)
                for movement in self.movements
                if movement.kind != "failure" and not movement.undone_at
            ),
            self.paid_outside,
        )

    @property
    def booked(self) -> Fraction:
        """Of that. A person may have been first to record it, under the processor's reference."""
        return exact(
            its.amount
            for its in self.own
            if its.processor == self.processor or its.reference in self._references
        )

    @property
    def unbooked(self) -> Fraction:
        return self.collected - self.booked

    @cached_property
    def paid_by_hand(self) -> list[Payment]:
        return [
            its
            for its in self._still_standing("payment")
            if not its.processor and its.reference not in self._references
        ]

    @property
    def refunded_both_ways(self) -> tuple[list[Payment], list[Payment]] | None:
        """The refunds that only a person recorded, and the processor's, if it has both."""
        refunds = self._still_standing("refund")
        there = [its for its in refunds if its.processor or its.reference in self._references]
        by_hand = [its for its in refunds if its not in there]
        return (by_hand, there) if by_hand and there else None

    @property
    def applications(self) -> list[Payment]:
        return self._still_standing("application")

    @property
    def unreported(self) -> Fraction:
        """What a person has settled in the books, and the processor has not been told of."""
        settled = exact(its.amount for its in self.paid_by_hand)
        settled += exact(its.applied for its in self.applications if not its.processor)
        return _positive(settled - exact(n for its in self.invoices for n in its.reported))

    @property
    def booked_outside(self) -> list[Payment]:
        return [its for its in self._still_standing("payment") if self._is_outside(its)]

    def _is_outside(self, its: Payment) -> bool:
        return its.processor == self.processor and its.reference.startswith(OUTSIDE)

    @cached_property
    def paid_outside(self) -> Fraction:
        """What was marked as paid there, and is not a payment that the books have been given too.

        The two are the same money if they are equal, or if the invoice has no room for both.
        """
        marked = Counter(its.amount for invoice in self.invoices for its in invoice.paid_outside)
        given = Counter(its.amount for its in self.paid_by_hand)
        free = min(self.unreported, exact(given.elements()))
        equal = min(exact((marked & given).elements()), free)
        same = equal + _positive(free - equal - self.remaining)
        reversed_by_hand = {its.reverses for its in self.own if not its.processor}
        denied = (its for its in self.own if its.id in reversed_by_hand and self._is_outside(its))
        return _positive(exact(marked.elements()) - same - exact(its.amount for its in denied))

    @property
    def taken_out(self) -> Fraction:
        """All that has ever gone back to the customer, or that a person applied elsewhere."""
        moved = (its for its in self.payments if its.source == self.number and not its.processor)
        returned = exact(its.amount for its in self.own if its.amount < 0)
        return exact(its.applied for its in moved) - returned

    @property
    def came_back(self) -> Fraction:
        """Refunds and chargebacks that were undone, as when a dispute is won."""
        undone = {its.reverses for its in self.own}
        returned = (its for its in self.own if its.kind in ("refund", "chargeback"))
        return -exact(its.amount for its in returned if its.id in undone)

    @property
    def refunded(self) -> Fraction:
        returned = [*self._still_standing("refund"), *self._still_standing("chargeback")]
        return -exact(its.amount for its in returned)


class Positions:
    """All of one customer's."""

    def __init__(
        self,
        tx: Connection,
        processor: str,
        customer: str,
        syncs: Sequence[InvoiceSync],
        snapshot: Snapshot,
        documents: Documents,
        now: datetime,
    ) -> None:
        ours = [
            remote
            for remote in snapshot.remotes
            if (original := documents.original_of(tx, remote)) and original.customer == customer
        ]
        numbers = [*(sync.number for sync in syncs), *(remote.number for remote in ours)]
        found = receivables.by_number(tx, set(numbers), now)
        self._by_first = {its.first_number: Position(its, processor) for its in found.values()}
        self.by_number = {number: self._by_first[its.first_number] for number, its in found.items()}
        self.all = list(dict.fromkeys(self.by_number[number] for number in numbers))
        for remote in ours:
            self.by_number[remote.number].remotes.append(remote)
        for sync in syncs:
            (position := self.by_number[sync.number]).syncs.append(sync)
            if sync.state == "waiting":
                document = documents.find(tx, sync.number)
                position.waiting += [document] * (document.purpose != "write_off")
        for its in payment.load(tx, customers=[customer]):
            for first in {its.applies_to, its.source or ""} & self._by_first.keys():
                self._by_first[first].payments.append(its)
        self._count_applications()
        # By currency, the part of the balance that none of our documents explains.
        self.unexplained = defaultdict[str, Fraction](Fraction)
        explained = {remote.id for remote in ours}
        for change in snapshot.balance_changes:
            if change.cause not in explained:
                self.unexplained[change.currency] += Fraction(change.amount)
        self._count_changes_by_hand()

    def _count_applications(self) -> None:
        moves = [
            (its, position, source)
            for position in self.all
            for its in position.applications
            if (source := self._by_first.get(its.source or ""))
        ]
        for its, position, source in sorted(moves, key=lambda move: not move[0].processor):
            amount = Fraction(its.applied)
            if not its.processor:  # it counts as far as the balance has made the same move
                amount = _positive(min(amount, position.in_balance, -source.in_balance))
            position.from_balance += amount
            source.from_balance -= amount

    def _count_changes_by_hand(self) -> None:
        """So that a credit which a person gave or took there is not given or taken again."""
        for position in self.all:
            if not (change := self.unexplained[position.currency.code]):
                continue
            credit = next((its for its in position.waiting if its.total < 0), None)
            sign, gap = (1 if change > 0 else -1), position.gap(credit)
            room = abs(gap) if gap == -change else -sign * position.in_balance
            position.balance_by_hand = sign * _positive(min(abs(change), -sign * gap, room))
            self.unexplained[position.currency.code] -= position.balance_by_hand
