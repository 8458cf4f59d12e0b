"""A credit for a charge that was written off lowers the bad debt before anything is refunded."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import product
from operator import attrgetter

from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.core.decimals import ZERO, minus, summed, total
from meterbook.core.money import Currency
from meterbook.events.store.chain import Log
from meterbook.invoicing.documents import invoices
from meterbook.invoicing.documents.charges import Charges, Taxed
from meterbook.invoicing.documents.corrections import Correction
from meterbook.invoicing.documents.inputs import InvoiceInputs, Part
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.documents.write_offs import reverse_write_off, written_off
from meterbook.payments import payment, receivables
from meterbook.payments.recording import Notice, Recorder
from meterbook.storage import schema


def follow_credits(log: Log, tx: Connection, issued: Sequence[Invoice]) -> list[Invoice]:
    """Call it with new documents. It gives the reversals of write-offs that they cause."""
    debts = defaultdict[tuple[str, str], list[str]](list)
    for owed in receivables.with_write_offs(tx, {its.customer for its in issued}, log.now()):
        debts[owed.customer, owed.currency].append(owed.number)
    reversals = [
        reversal
        for document in issued
        if (numbers := debts.get((document.customer, document.currency)))
        for reversal in _set_against(log, tx, document, numbers)
    ]
    for (customer, currency), numbers in debts.items():
        reversals += _set_off_unpaid_credit(log, tx, customer, currency, numbers)
    return reversals


def _set_against(
    log: Log, tx: Connection, document: Invoice, debts: Sequence[str]
) -> Iterator[Invoice]:
    """What is still open of the same charges goes first, on whichever invoice it is."""
    number, is_void = str(document.number), document.purpose == "void"
    credits = _freed_by_void(log, tx, document) if is_void else _credits(tx, number)
    if not credits:
        return
    source = receivables.find(tx, number, log.now())
    if source.number not in debts:
        corrections = (Correction(log, tx, debt) for debt in debts)
        if not any(_matching(credits, written_off(its)) for its in corrections):
            return
        for owed in reversed(receivables.still_open(tx, log.now(), document.customer)):
            if owed.open > 0 and owed.currency == document.currency:
                correction = Correction(log, tx, owed.number)
                billed = _left(its.inputs for its in correction.counted_with_it())
                hit = _matching(credits, billed)
                used = _apply(log, tx, number, owed.number, _gross(hit))
                credits |= _less(hit, used, correction.currency)
    for debt in [source.number] if source.number in debts else reversed(debts):
        correction = Correction(log, tx, debt)
        owed, hit = correction.receivable, _matching(credits, lost := written_off(correction))
        # A credit note that counts with the invoice has already lowered what is open of it.
        size = minus(ZERO, owed.open) if debt == source.number else _gross(hit)
        if (size := min(size, owed.written_off)) > 0:
            first = {
                part: hit[_under_any_plan(part)]
                for part, its in lost.items()
                if its.gross > 0 and _under_any_plan(part) in hit
            }
            yield reverse_write_off(correction, size, first)
            _apply(log, tx, number, debt, size, ", for what was written off")
            credits |= _less(hit, size, correction.currency)


def _set_off_unpaid_credit(
    log: Log, tx: Connection, customer: str, currency: str, debts: Sequence[str]
) -> Iterator[Invoice]:
    """Whatever the charges, nobody with a bad debt is owed more than they have paid."""
    every = [its for its in receivables.all_of(tx, customer, log.now()) if its.currency == currency]
    excess = minus(ZERO, total(amount for its in every for amount in (its.open, its.paid)))
    in_credit = [its.number for its in every if its.open < 0]
    for debt, credit in product(reversed(debts), reversed(in_credit)):
        if excess <= 0:
            return
        correction = Correction(log, tx, debt)
        unused = minus(ZERO, receivables.find(tx, credit, log.now()).open)
        if (size := min(excess, unused, correction.receivable.written_off)) > 0:
            yield reverse_write_off(correction, size)
            _apply(log, tx, credit, debt, size, ", for what was written off")
            excess = minus(excess, size)


def _freed_by_void(log: Log, tx: Connection, cancellation: Invoice) -> dict[Part, Taxed]:
    """Beyond cancelling its invoice: a grant's refund, and credit that was applied to it."""
    correction = Correction(log, tx, str(cancellation.cancels))
    beyond = _netted(_left(its.inputs for its in correction.counted_with_it()))
    freed = defaultdict[Part, Taxed](Taxed)
    for charge, its in _credits(tx, str(cancellation.number)).items():
        if beyond[charge].gross < 0:
            freed[charge] = min(its, -beyond[charge], key=attrgetter("gross"))
    void = correction.receivable
    unused = minus(ZERO, total([void.open, void.paid, _gross(freed)]))
    moves = payment.load(tx, schema.payments.c.applies_to == void.first_number)
    for source, applied in summed(*({its.source: its.applied} for its in moves)).items():
        if source and (credit := receivables.find(tx, source, log.now())).total < 0:
            credits = _credits(tx, credit.number)
            if (size := min(applied, unused, _gross(credits))) > 0:
                unused = minus(unused, size)
                for charge, its in _less(credits, size, correction.currency).items():
                    freed[charge] += credits[charge] - its
    return freed


def _credits(tx: Connection, number: str) -> dict[Part, Taxed]:
    """Where they are all that the document has, its rounding goes with the largest."""
    stored = invoices.find_intact(tx, number)
    document, billed = stored.invoice, _netted(_left([stored.inputs]))
    credits = {charge: -its for charge, its in billed.items() if its.gross < 0}
    if credits and _gross(credits) == minus(document.rounding, document.total):
        credits[max(credits, key=lambda its: credits[its].gross)] -= Taxed(document.rounding)
    return credits


def _matching(credits: Mapping[Part, Taxed], debt: Mapping[Part, Taxed]) -> dict[Part, Taxed]:
    charges = {charge for charge, its in _netted(debt).items() if its.gross > 0}
    return {charge: its for charge, its in credits.items() if its.gross > 0 and charge in charges}


def _apply(
    log: Log, tx: Connection, credit: str, debt: str, most: Decimal, why: str = ""
) -> Decimal:
    """It gives the amount, which is zero if the credit was only a line of an invoice."""
    unused, owed = (receivables.find(tx, its, log.now()).open for its in (credit, debt))
    if amount := max(ZERO, min(most, minus(ZERO, unused), owed)):
        Recorder(log, tx).apply(Notice(debt, f"credit from {credit}{why}"), credit, amount)
    return amount


def _left(documents: Iterable[InvoiceInputs]) -> dict[Part, Taxed]:
    return {part: Taxed(its.left, its.tax) for part, its in Charges(documents).balances.items()}


def _gross(amounts: Mapping[Part, Taxed]) -> Decimal:
    return total(its.gross for its in amounts.values())


def _less(credits: Mapping[Part, Taxed], used: Decimal, currency: Currency) -> dict[Part, Taxed]:
    weights = {charge: its.gross for charge, its in credits.items()}
    shares = currency.allocate(used, weights) if weights else {}
    return {
        charge: credits[charge] - credits[charge].share(n, currency) for charge, n in shares.items()
    }


def _under_any_plan(part: Part) -> Part:
    """A change of plan moves a fee in advance to the new plan, and it is still the same debt."""
    return replace(part[0], plan=None), part[1]


def _netted(amounts: Mapping[Part, Taxed]) -> dict[Part, Taxed]:
    sums = defaultdict[Part, Taxed](Taxed)
    for part, its in amounts.items():
        sums[_under_any_plan(part)] += its
    return sums
