"""What the books say of the invoices that some transfers name, with what an import has added."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import date, datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, select

from meterbook.core.decimals import ZERO, minus, total
from meterbook.payments import payment, receivables
from meterbook.payments.payment import Payment
from meterbook.payments.receivables import Receivable
from meterbook.payments.transfers import Transfer
from meterbook.storage import rows, schema

IMPORTED = "imported from "  # how the reason of an imported payment starts
CAUGHT_UP = "settled before "  # and the reference of one that `catch_up` recorded


class Earlier(Struct, frozen=True):
    """Cash that has been recorded, or that an earlier row of the file is about to record."""

    invoice: str  # its first number
    customer: str
    amount: Decimal
    reference: str
    day: date
    is_dated: bool  # or else its day is only the one that it was recorded on
    is_imported: bool
    stands: bool = True
    is_a_return: bool = False  # it takes back a payment that failed

    @property
    def key(self) -> tuple[str, str, Decimal]:
        return self.invoice, self.reference, self.amount


def loosely(reference: str) -> str:
    """A spreadsheet drops leading zeros, and a person types in either case."""
    return "".join(reference.casefold().split()).lstrip("0")


class Position:
    def __init__(self, tx: Connection, transfers: Sequence[Transfer], now: datetime) -> None:
        numbers = {number for transfer in transfers for number in transfer.named.invoices}
        references = {transfer.reference for transfer in transfers} - {None}
        self.owed = {its.first_number: its for its in receivables.load(tx, numbers, now)}
        columns = schema.payments.c
        query = select(columns.applies_to).distinct()
        numbers.update(row[0] for row in rows.among(tx, query, columns.reference, references))
        self.zones = _zones(tx, numbers)
        self._by_reference = defaultdict[str, list[Earlier]](list)
        self._by_invoice = defaultdict[tuple[str, str], list[Earlier]](list)
        self._cash = defaultdict[str, list[Earlier]](list)
        self._by_amount = defaultdict[tuple[str, Decimal, date | None], list[Earlier]](list)
        self.caught_up: dict[str, date] = {}
        recorded = [
            its
            for part in rows.in_parts(numbers)
            for its in payment.load(tx, columns.applies_to.in_(part))
        ]
        self.size = len(recorded)
        self._index(list(self._earlier(recorded)))

    def _earlier(self, recorded: Sequence[Payment]) -> Iterator[Earlier]:
        taken_back = {its.reverses for its in recorded}
        for its in (its for its in recorded if its.amount and its.kind != "reversal"):
            yield Earlier(
                its.applies_to,
                its.customer,
                its.amount,
                its.reference,
                its.paid_at.astimezone(self.zones[its.applies_to]).date(),
                is_dated=its.paid_at != its.recorded_at,
                is_imported=(its.reason or "").startswith(IMPORTED),
                stands=its.id not in taken_back,
                is_a_return=its.kind == "failure",
            )

    def _index(self, every: Sequence[Earlier]) -> None:
        wholes = defaultdict[tuple[str, date], Decimal](Decimal)
        for its in every:
            self._remember(its)
            if its.stands and its.amount > 0:
                wholes[its.reference, its.day] = total([its.amount], wholes[its.reference, its.day])
        for its in (its for its in every if its.stands):
            if its.reference.startswith(CAUGHT_UP):
                self.caught_up[its.invoice] = its.day
            whole = wholes[its.reference, its.day] if its.amount > 0 else its.amount
            for amount in {its.amount, whole}:
                day = its.day if its.is_imported and its.is_dated else None
                self._by_amount[its.invoice, amount, day].append(its)

    def _remember(self, earlier: Earlier) -> None:
        self._by_reference[earlier.reference].append(earlier)
        self._cash[earlier.invoice].append(earlier)
        self._by_invoice[earlier.invoice, loosely(earlier.reference)].append(earlier)

    def number_of(self, first: str) -> str:
        """That of its last reissue, if a row names the invoice."""
        return self.owed[first].number if first in self.owed else first

    def with_reference(self, reference: str) -> Sequence[Earlier]:
        return self._by_reference.get(reference, ())

    def on(self, invoices: Iterable[str], reference: str) -> list[Earlier]:
        key = loosely(reference)
        return [its for number in invoices for its in self._by_invoice.get((number, key), ())]

    def standing(self, invoices: Iterable[str]) -> list[Earlier]:
        return [its for number in invoices for its in self._cash.get(number, ()) if its.stands]

    def of_amount(self, invoices: Iterable[str], amount: Decimal, day: date) -> Iterator[Earlier]:
        """Of those that were imported with a date, only the ones of this day."""
        for number in invoices:
            for its_day in (day, None):
                yield from self._by_amount.get((number, amount, its_day), ())

    def add(self, earlier: Earlier) -> Receivable:
        """Count a new payment. What it pays beyond what is open takes back any write-off."""
        self._remember(earlier)
        owed = self.owed[earlier.invoice]
        left = minus(owed.open, earlier.amount)
        recovered = max(min(minus(ZERO, left), owed.written_off), ZERO)
        self.owed[earlier.invoice] = owed = replace(
            owed, open=total([left, recovered]), written_off=minus(owed.written_off, recovered)
        )
        return owed


def _zones(tx: Connection, numbers: Collection[str]) -> dict[str, ZoneInfo]:
    columns = schema.receivables.c
    found = rows.among(tx, select(columns.number, columns.timezone), columns.number, numbers)
    return {number: ZoneInfo(zone) for number, zone in found}
