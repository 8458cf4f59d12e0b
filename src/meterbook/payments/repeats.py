"""Whether a transfer has been recorded before. Where that is unclear, a person must say."""

from collections.abc import Sequence
from datetime import date
from decimal import Decimal

from meterbook.core.decimals import total
from meterbook.core.display import shown, some
from meterbook.core.errors import quoted
from meterbook.payments.position import Earlier, Position, loosely
from meterbook.payments.transfers import MADE_UP, Transfer

# How far a date that a person typed, or a value date, may be from the bank's day of booking.
_DAYS_APART = 7


class Unclear(Exception):
    """Why a row needs a person."""


class Repeats:
    """For one file. Each payment in the books can account for only one of its transfers."""

    def __init__(self, transfers: Sequence[Transfer]) -> None:
        self._in_file = {loosely(its.reference) for its in transfers if its.reference}
        self._claims: dict[tuple[str, str, Decimal], Transfer] = {}

    def claim(self, transfer: Transfer, found: Sequence[Earlier]) -> None:
        for earlier in found:
            other = self._claims.setdefault(earlier.key, transfer)
            if other.content != transfer.content:
                raise Unclear(
                    f"row {other.row.row} has the same reference for {earlier.invoice}, and"
                    " differs from it"
                )

    def of_incoming(
        self, position: Position, transfer: Transfer, amount: Decimal, is_convertible: bool
    ) -> Sequence[Earlier]:
        """The payments that are this transfer. `is_convertible`: its currency is not theirs."""
        named, reference = transfer.named.invoices, transfer.reference or ""
        own = [its for its in position.on(named, reference) if its.amount > 0]
        is_unique = transfer.source != "label" or not (named or transfer.row.invoice)
        every = [its for its in position.with_reference(reference) if its.amount > 0] * is_unique
        if transfer.source == "label" and not named:  # it may have been on last month's too
            every = [its for its in every if is_on_its_day(transfer, its)]
        # One that was reversed stays so, or importing the file again would bring it back.
        for found in (_standing(own), _standing(every), own, every, *([its] for its in own)):
            is_all = len(found) > 1 or len(_standing(own)) <= 1
            if found and is_all and (_sum(found) == amount or is_convertible):
                self._check_is_the_same(position, transfer, found, is_on_its_invoice=bool(own))
                return found
        if found := _standing(own or every):
            raise Unclear(
                f"its reference is already on {shown(_sum(found))} for {_invoices(found)}"
            )
        return ()

    def _check_is_the_same(
        self,
        position: Position,
        transfer: Transfer,
        found: Sequence[Earlier],
        is_on_its_invoice: bool,
    ) -> None:
        customers = {position.owed[number].customer for number in transfer.named.invoices}
        is_anothers = customers and customers.isdisjoint(its.customer for its in found)
        if is_anothers and not is_on_its_invoice and transfer.source != "made_up":
            raise Unclear(f"its reference is already on a payment for {_invoices(found)}")
        is_typed = is_on_its_invoice and transfer.row.reference and not found[0].is_imported
        is_sure = is_typed or transfer.source == "made_up"
        if not (is_sure or any(is_on_its_day(transfer, its) for its in found)):
            raise Unclear(
                f"its reference is already on a payment of {found[0].day}, for {_invoices(found)}"
            )
        self.claim(transfer, found)

    def of_outgoing(
        self, position: Position, transfer: Transfer, amount: Decimal
    ) -> Sequence[Earlier]:
        """The refund, or the failure, by which a person has dealt with it."""
        named, row = transfer.named.invoices, transfer.row
        own = [its for its in position.on(named, transfer.reference or "") if its.amount < 0]
        if own and _sum(own) == amount:
            return own
        # A failure has the reference of the payment that came back, and not this row's.
        for earlier in position.of_amount(named, amount, row.at.date() if row.at else date.min):
            is_free = self._claims.get(earlier.key) in (None, transfer)
            if earlier.is_a_return and is_free and is_on_its_day(transfer, earlier):
                self._claims[earlier.key] = transfer
                return [earlier]
        return ()

    def check_is_new(
        self, position: Position, transfer: Transfer, amount: Decimal, day: date
    ) -> None:
        """Two references tell two payments apart only if we made up neither of them."""
        if transfer.doubt:
            raise Unclear(transfer.doubt)
        for number in transfer.named.invoices:
            if day <= position.caught_up.get(number, date.min):
                raise Unclear(f"{number} was settled by a catch-up, which may have counted it")
        for earlier in position.of_amount(transfer.named.invoices, amount, day):
            if transfer.source != "made_up" and not MADE_UP(earlier.reference):
                continue
            is_free = loosely(earlier.reference) not in self._in_file
            if is_free and earlier.key not in self._claims and is_on_its_day(transfer, earlier):
                for part in position.on(transfer.named.invoices, earlier.reference):
                    self._claims.setdefault(part.key, transfer)
                raise Unclear(
                    f"it may be the payment of {earlier.day} that {earlier.invoice} has under the"
                    f" reference {quoted(earlier.reference)}"
                )


def is_on_its_day(transfer: Transfer, earlier: Earlier) -> bool:
    if transfer.row.at is None:
        return True
    later_by = (transfer.row.at.date() - earlier.day).days
    if not earlier.is_dated:  # it may have been typed long after it came
        return later_by <= _DAYS_APART
    if earlier.is_imported and transfer.source == "label":
        return abs(later_by) <= bool(transfer.row.at.tzinfo)  # the customer's day may be another
    return abs(later_by) <= _DAYS_APART


def _standing(found: Sequence[Earlier]) -> list[Earlier]:
    return [its for its in found if its.stands]


def _sum(found: Sequence[Earlier]) -> Decimal:
    return total(its.amount for its in found)


def _invoices(found: Sequence[Earlier]) -> str:
    return some(list(dict.fromkeys(its.invoice for its in found)))
