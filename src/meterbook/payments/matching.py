"""Decides what each transfer on a statement pays. It records nothing."""

import datetime
from collections.abc import Sequence
from decimal import Decimal
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from meterbook.core.decimals import ZERO, minus, total
from meterbook.core.display import shown, some
from meterbook.core.errors import quoted
from meterbook.core.money import Currency
from meterbook.ingest.files.statement_rows import in_words
from meterbook.payments import returns
from meterbook.payments.position import Earlier, Position
from meterbook.payments.receivables import Receivable
from meterbook.payments.repeats import Repeats, Unclear
from meterbook.payments.transfers import Transfer

AHEAD = datetime.timedelta(days=1)  # the seller's day may have begun before the customer's

Outcome = Literal["recorded", "repeat", "skipped", "needs_a_person"]


class Part(Struct, frozen=True):
    invoice: str
    amount: Decimal
    open: Decimal | None = None  # of the invoice, after a new payment


class RowResult(Struct, frozen=True, kw_only=True):
    row: int
    outcome: Outcome
    date: datetime.date | None
    amount: Decimal | None  # negative if it went out
    currency: str | None
    reference: str | None
    text: str
    parts: Sequence[Part] = ()
    reason: str | None = None


class NewPayment(Struct, frozen=True):
    first_number: str
    amount: Decimal
    reference: str
    at: datetime.datetime | None
    row: int


class Matcher:
    """For one file, whose transfers it must be given in order."""

    def __init__(self, transfers: Sequence[Transfer], now: datetime.datetime) -> None:
        self._repeats, self._now = Repeats(transfers), now

    def match(self, position: Position, transfer: Transfer) -> tuple[RowResult, list[NewPayment]]:
        row, new = transfer.row, list[NewPayment]()
        result = RowResult(
            row=row.row,
            outcome="skipped",
            date=row.at and row.at.date(),
            amount=row.amount,
            currency=min(row.currencies) if row.currencies and len(row.currencies) == 1 else None,
            reference=transfer.reference,
            text=" ".join(" ".join([row.payer, row.invoice, *row.texts]).split()) or row.label,
        )
        try:
            if row.kind == "booked" and row.amount and row.amount > 0:
                return self._incoming(position, transfer, row.amount, result)
            return self._other(position, transfer, result), new
        except Unclear as why:
            return replace(result, outcome="needs_a_person", reason=str(why)), new

    def _other(self, position: Position, transfer: Transfer, result: RowResult) -> RowResult:
        row, amount = transfer.row, transfer.row.amount or ZERO
        named = some([position.owed[number].number for number in transfer.named.invoices])
        is_named = bool(transfer.named.invoices or row.invoice)
        if row.kind == "pending":
            return replace(result, reason="the bank has yet to book it")
        if row.kind == "unreadable" and (is_named or amount >= 0):
            raise Unclear(row.problem)
        if not is_named and amount and transfer.source == "id":
            self._check_is_no_return(position, transfer, amount.copy_abs())
        if not is_named:
            why = "the bank did not carry it out" if row.kind == "undone" else "money going out"
            return replace(result, reason=why if amount else "it moves no money")
        named = named if transfer.named.invoices else row.invoice
        if not amount:
            where = "has no amount" if row.section else "is above the header"
            raise Unclear(f"it names {named}, but {where}")
        if row.kind == "undone":
            own = position.on(transfer.named.invoices, transfer.reference or "")
            if not total(its.amount for its in own if its.stands and not its.is_a_return):
                return replace(result, reason="the bank did not carry it out")
            raise Unclear(
                f"it is recorded for {named}, but the bank did not carry it out; run"
                f" {returns.to_take_back(position, transfer, own)}"
            )
        if found := self._repeats.of_outgoing(position, transfer, amount):
            return _as_a_repeat(position, result, found)
        advice = returns.advice(position, transfer, amount.copy_abs())
        raise Unclear("; ".join([f"money went out, and names {named}", *advice]))

    def _check_is_no_return(self, position: Position, transfer: Transfer, size: Decimal) -> None:
        """A bank may name the payment that it takes back only by its id. A fee is smaller."""
        same = position.with_reference(transfer.reference or "")
        paid = [its for its in same if its.stands and its.amount > 0]
        if paid and size >= total(its.amount for its in paid):
            what = "money went out" if transfer.row.kind == "booked" else "it was not carried out"
            raise Unclear(
                f"{what}, under the id of a payment for {some([its.invoice for its in paid])};"
                f" if that came back, run {returns.to_take_back(position, transfer, paid)}"
            )

    def _incoming(
        self, position: Position, transfer: Transfer, amount: Decimal, result: RowResult
    ) -> tuple[RowResult, list[NewPayment]]:
        row, named = transfer.row, transfer.named
        owed = [position.owed[number] for number in named.invoices]
        foreign = [its for its in owed if row.currencies and its.currency not in row.currencies]
        doubts = [
            (said, its)
            for said in row.mentions
            for its in owed
            if its.currency not in said.currencies
        ]
        if found := self._repeats.of_incoming(position, transfer, amount, bool(foreign or doubts)):
            return _as_a_repeat(position, result, found), []
        if named.problem or not owed:
            raise Unclear(named.problem or "it names no invoice")
        if foreign and row.currencies:
            its = foreign[0]
            raise Unclear(
                f"it is in {in_words(row.currencies)}, but {its.number} is in {its.currency}"
            )
        if doubts:
            said, its = doubts[0]
            raise Unclear(
                f"its column {quoted(said.column)} says {quoted(said.text)}, but {its.number} is in"
                f" {its.currency}"
            )
        if len({its.currency for its in owed}) > 1:
            raise Unclear("the invoices that it names are in different currencies")
        if (currency := Currency.of(owed[0].currency)).round(amount) != amount:
            raise Unclear(f"{shown(amount)} has more decimal places than {currency.code} has")
        if not transfer.reference:
            raise Unclear("with neither a reference nor a date, it could not be known again")
        zone = position.zones[owed[0].first_number]
        at = row.at and row.at.replace(tzinfo=row.at.tzinfo or zone)
        if at and at > self._now + AHEAD:
            raise Unclear("its date is in the future")
        day = (at or self._now).astimezone(zone).date()
        self._repeats.check_is_new(position, transfer, amount, day)
        parts, new = [], []
        for its, share in _divided(currency.round(amount), owed, named.doubtful):
            number, reference = its.first_number, transfer.reference
            earlier = Earlier(number, its.customer, share, reference, day, bool(at), True)
            self._repeats.claim(transfer, [earlier])
            parts.append(Part(its.number, share, position.add(earlier).open))
            its_at = row.at and row.at.replace(tzinfo=row.at.tzinfo or position.zones[number])
            new.append(NewPayment(number, share, reference, its_at, row.row))
        known = {"amount": currency.round(amount), "currency": currency.code}
        return replace(result, outcome="recorded", parts=parts, **known), new


def _divided(
    amount: Decimal, named: Sequence[Receivable], doubtful: Sequence[str]
) -> list[tuple[Receivable, Decimal]]:
    """By what is open, in order; then by what was written off. The last one gets any surplus."""
    payable = [its for its in named if its.open > 0 or (its.total >= 0 and not its.is_void)]
    if not payable:
        raise Unclear(f"{named[0].number} is {'void' if named[0].is_void else 'a credit note'}")
    shares, left = dict.fromkeys(payable, ZERO), amount
    rooms = [*((its, its.open) for its in payable), *((its, its.written_off) for its in payable)]
    for its, room in rooms:
        if (share := min(room, left)) > 0:
            shares[its], left = total([share], shares[its]), minus(left, share)
    if left:
        surplus = f"it is {shown(left)} more than is open"
        if doubtful:
            raise Unclear(f"{surplus}, and may also be for {some(doubtful)}")
        if void := [its.number for its in named if its not in shares]:
            raise Unclear(f"{surplus}, and nothing can be paid on {some(void)}")
        if len({its.customer for its in payable}) > 1:
            raise Unclear(f"{surplus}, on invoices of different customers")
        shares[payable[-1]] = total([left], shares[payable[-1]])
    return [(its, share) for its, share in shares.items() if share]


def _as_a_repeat(position: Position, result: RowResult, found: Sequence[Earlier]) -> RowResult:
    parts = [Part(position.number_of(its.invoice), its.amount) for its in found]
    reason = None if all(its.stands for its in found) else "it was recorded, and then taken back"
    return replace(result, outcome="repeat", parts=parts, reason=reason)
