"""A credit for a charge that was written off lowers the bad debt before anything is refunded."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal

from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.core.decimals import ZERO, minus, total
from meterbook.core.money import Currency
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
    credits = _netted({part: -Taxed(its.left, its.tax) for part, its in balances.items()})
    for debt in reversed(debts):
        if not (credits := {charge: its for charge, its in credits.items() if its.gross > 0}):
            return
        correction = Correction(log, tx, debt)
        owed, source = correction.receivable, receivables.find(tx, number, log.now())
        lost = written_off(correction)
        hit = {
            its: credits[its] for its, n in _netted(lost).items() if n.gross > 0 and its in credits
        }
        if source.first_number == owed.first_number:  # it has already lowered what is open
            size, unused = minus(ZERO, owed.open), ZERO
        else:
            size = _with_rounding(document, hit)
            unused = max(ZERO, min(size, minus(ZERO, source.open)))
            size = minus(size, max(ZERO, min(unused, owed.open)))
        if size := max(ZERO, min(size, owed.written_off)):
            first = {
                part: hit[_under_any_plan(part)]
                for part, its in lost.items()
                if its.gross > 0 and _under_any_plan(part) in hit
            }
            yield reverse_write_off(correction, size, first)
        if (most := min(unused, total([owed.open, size]))) > 0:
            Recorder(log, tx).apply(Notice(debt, f"credit from {number}"), number, most)
        credits |= _less(hit, max(size, most), correction.currency)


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


def _with_rounding(document: Invoice, credits: dict[Part, Taxed]) -> Decimal:
    """Where they are all that the document has, its rounding goes with them."""
    gross = total(its.gross for its in credits.values())
    is_all = gross and gross == minus(document.rounding, document.total)
    return minus(ZERO, document.total) if is_all else gross
