"""A credit for a charge that was written off lowers the bad debt before anything is refunded."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal

from sqlalchemy import Connection

from meterbook.core.decimals import ZERO, minus, total
from meterbook.events.store.chain import Log
from meterbook.invoicing.documents import invoices
from meterbook.invoicing.documents.charges import Charges, Taxed
from meterbook.invoicing.documents.corrections import Correction
from meterbook.invoicing.documents.inputs import Part
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.documents.write_offs import reverse_write_off, written_off
from meterbook.payments import receivables
from meterbook.payments.recording import Notice, Recorder


def follow_credits(log: Log, tx: Connection, issued: Sequence[Invoice]) -> list[Invoice]:
    """Call it with new documents. It gives the reversals of write-offs that they cause."""
    debts = defaultdict[tuple[str, str], list[str]](list)
    for owed in receivables.with_write_offs(tx, {its.customer for its in issued}, log.now()):
        debts[owed.customer, owed.currency].append(owed.number)
    return [
        reversal
        for document in issued
        if (numbers := debts.get((document.customer, document.currency)))
        for reversal in _set_against(log, tx, document, numbers)
    ]


def _set_against(
    log: Log, tx: Connection, document: Invoice, debts: Sequence[str]
) -> Iterator[Invoice]:
    number = str(document.number)
    balances = Charges([invoices.find_intact(tx, number).inputs]).balances
    credits = {part: -Taxed(its.left, its.tax) for part, its in balances.items() if its.left < 0}
    for debt in debts:
        if not credits:
            return
        correction = Correction(log, tx, debt)
        owed, source = correction.receivable, receivables.find(tx, number, log.now())
        hit = {
            part: credits[part]
            for part, its in written_off(correction).items()
            if its.gross > 0 and part in credits
        }
        is_its_own = source.first_number == owed.first_number
        # A credit note that counts with the invoice has first lowered what is open of it.
        size = minus(ZERO, owed.open) if is_its_own else _with_rounding(document, hit)
        if (size := min(size, owed.written_off)) <= 0:
            continue
        yield (reversal := reverse_write_off(correction, size, hit))
        undone = Charges([invoices.find_intact(tx, str(reversal.number)).inputs]).balances
        credits |= {part: its + undone[part].written_off for part, its in hit.items()}
        credits = {part: its for part, its in credits.items() if its.gross > 0}
        most = min(size, total([owed.open, size]), minus(ZERO, source.open))
        if not is_its_own and most > 0:
            Recorder(log, tx).apply(Notice(debt, f"credit from {number}"), number, most)


def _with_rounding(document: Invoice, credits: dict[Part, Taxed]) -> Decimal:
    """Where they are all that the document has, its rounding goes with them."""
    gross = total(its.gross for its in credits.values())
    is_all = gross and gross == minus(document.rounding, document.total)
    return minus(ZERO, document.total) if is_all else gross
