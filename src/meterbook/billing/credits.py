"""A credit undoes exactly what was charged: no more than that, and with the tax that it bore."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal

from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.billing import advances, invoices
from meterbook.billing.basis import Basis, ChargeKey, Item, ReturnedTax
from meterbook.billing.charges import Charges, Part, added, credited_by, to_pay_by_period
from meterbook.billing.grants import Holder
from meterbook.billing.invoices import Document
from meterbook.decimals import ZERO, minus, plain, total
from meterbook.errors import Refused
from meterbook.money import percent_of
from meterbook.pricing.advance import amount_of, fees_ahead
from meterbook.pricing.lines import Line


class Crediting:
    """Give it each new document in turn. It reads earlier ones only where there is a credit."""

    def __init__(self, tx: Connection) -> None:
        self._tx = tx
        self._charges: dict[Holder, Charges] = {}
        self._unread: dict[Holder, list[Basis]] = defaultdict(list)

    def settled(self, basis: Basis) -> Basis:
        """With the offsets that keep its credits within their charges, and the tax to return."""
        holder = basis.heading.customer, basis.heading.currency.code
        if _may_credit(basis):
            if holder not in self._charges:
                self._charges[holder] = Charges(one.basis for one in _originals(self._tx, holder))
            charges = self._charges[holder]
            for earlier in self._unread.pop(holder, ()):
                charges.add(earlier)
            basis = _within_charges(basis, charges)
        self._unread[holder].append(basis)
        return basis


def _originals(tx: Connection, holder: Holder) -> Iterator[Document]:
    for one in invoices.of_customer(tx, holder[0]):
        if one.invoice.currency == holder[1] and not (one.basis.cancels or one.basis.replaces):
            yield one


def _may_credit(basis: Basis) -> bool:
    if any(one.amount < 0 and (one.against or one.kind == "prepaid") for one in basis.items):
        return True
    # A fee that is credited may hide behind the usage of its period.
    if any(one.afresh or (one.billed and fees_ahead(one.terms)) for one in basis.postings):
        return True
    ahead = basis.advanced
    if ahead and basis.postings:
        own = basis.postings[0].terms
        if own.tax != ahead.tax or amount_of(fees_ahead(own)) < amount_of(ahead):
            return True
    return any(amount < 0 for amount in to_pay_by_period(basis).values())


def _within_charges(basis: Basis, charges: Charges) -> Basis:
    billed = charges.billed_by(basis)
    if offsets := list(_offsets(basis, billed, charges)):
        basis = replace(basis, items=(*basis.items, *offsets))
    returned = []
    for (key, rate), amount in added(billed, credited_by(basis)).items():
        balance = charges.balances[key, rate]
        if rate and amount < 0 and (left := total([balance.left, amount])) >= 0:
            usual = basis.heading.currency.round(percent_of(amount, rate))
            if not left or total([balance.tax, usual]) < 0:
                returned.append(ReturnedTax(key, rate, amount, minus(ZERO, balance.tax)))
    return replace(basis, returned_tax=tuple(returned)) if returned else basis


def _offsets(basis: Basis, billed: dict[Part, Decimal], charges: Charges) -> Iterator[Item]:
    for (key, rate), amount in billed.items():
        balance = charges.balances[key, rate]
        beyond = minus(ZERO, total([balance.left, amount]))
        if (withheld := min(beyond, balance.credited, minus(ZERO, amount))) <= 0:
            continue
        ahead = basis.advanced
        is_deferred = ahead and key == ChargeKey(
            "advance", basis.subscription_id, ahead.period.start
        )
        period = ahead.period if ahead and is_deferred else None
        words = "Not credited again: a credit note has already refunded this"
        yield Item("offset", key.id, words, withheld, rate or None, key, period)
        # A fee that is billed again at a new tax rate takes its refund along.
        for (other, new_rate), again in billed.items():
            if other == key and again > 0:
                words, moved = "Refunded before, and not charged again", min(withheld, again)
                yield Item(
                    "offset", key.id, words, moved.copy_negate(), new_rate or None, key, period
                )


def against_invoice(
    tx: Connection,
    document: Document,
    one_off: int,
    words: str,
    amount: Decimal | None,
    line: int | None,
) -> list[Item]:
    """The lines of a credit against an invoice; with no amount, for all that is left of it."""
    number, currency = document.invoice.number, document.basis.heading.currency
    left, most = _left_of(tx, document)
    if line is not None:
        wanted = _charge_of_line(document, line)
        left = {part: one for part, one in left.items() if part == wanted}
    most = currency.round(min(most, total(left.values())))
    what = f"line {line} of {number}" if line else number
    if most <= 0:
        raise Refused(
            f"nothing is left to credit of {what}: it has been credited, or grants paid it"
        )
    if amount and amount > most:
        raise Refused(
            f"only {plain(most)} {currency.code}, before tax, is left to credit of {what}"
        )
    equal = [part for part, one in left.items() if one == amount]
    parts = currency.allocate(amount or most, {equal[0]: most} if len(equal) == 1 else left)
    standing = {
        ChargeKey("advance", key, terms.period.start): terms.period
        for key, terms in advances.load(tx, [document.invoice.customer])[
            document.invoice.customer
        ].items()
    }
    return [
        Item("manual", one_off, words, one.copy_negate(), rate or None, key, standing.get(key))
        for (key, rate), one in parts.items()
        if one
    ]


def _left_of(tx: Connection, document: Document) -> tuple[dict[Part, Decimal], Decimal]:
    """What can still be credited of each of an invoice's charges, and of all of them together."""
    invoice = document.invoice
    if invoice.kind != "invoice":
        raise Refused(f"{invoice.number} is a credit note; name the invoice to credit")
    if later := invoices.replacement_of(tx, str(invoice.number)):
        raise Refused(f"{invoice.number} was cancelled, and reissued as {later}; credit that")
    numbers = invoices.numbers_of(tx, document)
    charges, billed, credited = Charges(), dict[Part, Decimal](), dict[Part, Decimal]()
    for one in _originals(tx, (invoice.customer, invoice.currency)):
        if one.invoice.number in numbers:
            billed = charges.billed_by(one.basis)
        elif one.invoice.amends in numbers and one.basis.purpose == "one_off":
            credited = added(credited, credited_by(one.basis))
        charges.add(one.basis)
    left = {
        part: min(one, charges.balances[part].left) for part, one in added(billed, credited).items()
    }
    most = total(credited.values(), invoice.subtotal)
    return {part: one for part, one in left.items() if one > 0}, most


def _charge_of_line(document: Document, number: int) -> Part:
    lines: Sequence[Line] = document.invoice.lines
    if not 1 <= number <= len(lines) or (line := lines[number - 1]).kind == "tax":
        raise Refused(f"{document.invoice.number} has no line {number} that charges for something")
    rate, basis = line.tax_rate or ZERO, document.basis
    if not line.ref.startswith(("manual.", "prepaid.")):
        start = line.advance_for_period or line.adjustment_for_period or basis.heading.period.start
        posted = (one.terms for one in basis.postings if one.terms.period.start == start)
        terms = next(posted, None)
        is_ahead = not terms or (
            line.kind == "fee" and terms.slices[line.slice or 0].plan.fee_in_advance
        )
        return ChargeKey("advance" if is_ahead else "period", basis.subscription_id, start), rate
    return ChargeKey("grant" if line.grant else "one_off", int(line.ref.split(".")[1])), rate
