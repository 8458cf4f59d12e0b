"""Gives up a debt, by a credit note that is booked to bad debt and leaves revenue as it is."""

from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction

from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.core import names
from meterbook.core.decimals import ZERO, minus, plain, total
from meterbook.core.errors import Fields, Refused
from meterbook.core.tax import ByRate
from meterbook.credits import grants
from meterbook.events.store.chain import Log
from meterbook.invoicing.documents import credit_notes
from meterbook.invoicing.documents.charges import Charges
from meterbook.invoicing.documents.corrections import Correction
from meterbook.invoicing.documents.inputs import FixedTax, InvoiceInputs, Item
from meterbook.invoicing.documents.invoice import Invoice, compose
from meterbook.invoicing.documents.invoices import Document
from meterbook.invoicing.documents.standalone import Amount, exact_money
from meterbook.payments import receivables
from meterbook.payments.receivables import Receivable


def write_off(log: Log, number: str, reason: str, amount: Amount | None, keep_tax: bool) -> Invoice:
    """By default, all that is open. With `keep_tax`, its tax stays due, and is part of the loss."""
    reason = names.reason(reason)
    with log.database.write() as tx:
        correction = Correction(log, tx, number)
        credit_notes.check_can_be_credited(tx, correction.document.invoice)
        owed = correction.receivable.open
        size = owed if amount is None else exact_money(amount, correction.currency)
        if not 0 < size <= owed:
            raise Refused(
                f"{plain(max(owed, ZERO))} {correction.currency.code} of {number} is open"
            )
        _refuse_while_in_credit(correction)
        for grant in grants.load(tx, customers=[correction.account.customer.id]):
            if grant.invoice == number and grant.balance:
                raise Refused(
                    f"{number} sold grant {grant.id}, of which {grant.in_words(grant.balance)} is"
                    " left; revoke that first, so that only what was used is written off. To let"
                    " them keep it, credit the invoice for what is missing"
                )
        if any(
            its.inputs.leaves_tax_due != keep_tax for its in correction.counted_with_it("write_off")
        ):
            how = "without" if keep_tax else "with"
            raise Refused(
                f"part of {number} was written off {how} ", Fields("keep_tax"), "; do the same"
            )
        summary = f"wrote off {plain(size)} {correction.currency.code} of {number}"
        log.decide(tx, "invoice.write_off", summary, reason, invoice=number, amount=size)
        words, among = f"Write-off of {number}", correction.counted_with_it()
        return correction.issue([_undoing(correction, among, size, words, keep_tax)])[0]


def _refuse_while_in_credit(correction: Correction) -> None:
    """Such credit is often for this very invoice, whose tax would then be reclaimed twice."""
    customer = correction.account.customer.id
    for other in receivables.still_open(correction.tx, correction.now, customer):
        if other.open < 0 and other.currency == correction.currency.code:
            raise Refused(
                f"{customer} is owed {plain(other.open.copy_abs())} {other.currency} on"
                f" {other.number}. Set that against the debt first: `meterbook payments apply"
                f" --credit {other.number} --invoice {correction.number}`"
            )


def reverse_write_off(log: Log, tx: Connection, owed: Receivable, amount: Decimal) -> Invoice:
    """For a debt that has been paid after all, or is to be corrected. Its tax is due again."""
    correction = Correction(log, tx, owed.number)
    among, words = (
        correction.counted_with_it("write_off"),
        f"Reversal of the write-off of {owed.number}",
    )
    keep_tax = among[-1].inputs.leaves_tax_due
    return correction.issue([_undoing(correction, among, amount.copy_negate(), words, keep_tax)])[0]


def _undoing(
    correction: Correction, among: Sequence[Document], amount: Decimal, words: str, keep_tax: bool
) -> InvoiceInputs:
    """A document for minus `amount`, divided among charges and tax as those documents are."""
    currency, balances = correction.currency, Charges(its.inputs for its in among).balances
    gross = {part: total([its.left, _added(its.tax)]) for part, its in balances.items()}
    gross = {part: whole for part, whole in gross.items() if whole}
    # Beyond the charges there is only the rounding of their totals, or a refund that no credit has.
    rounding = total(compose(its.inputs).rounding for its in among)
    rounding = rounding if amount == total(gross.values(), rounding) else ZERO
    if not total(gross.values()):
        raise Refused(f"nothing of {correction.number} is left to write off; it has been credited")
    items, fixed, kept = [], [], ZERO
    for part, share in currency.allocate(minus(rounding, amount), gross).items():
        ratio = Fraction(share) / Fraction(gross[part])
        tax = {rate: currency.round(Fraction(n) * ratio) for rate, n in balances[part].tax.items()}
        net, (key, own) = minus(share, _added(tax)), part
        description = correction.words_for(words, part, len(gross))
        items.append(Item("write_off", key.id, description, net, own or None, key))
        fixed.append(FixedTax.of(part, net, tax))
        kept = total([kept, _added(tax)])
    if keep_tax and kept:
        items.append(Item("write_off", 0, f"{words}: its tax, which is not reclaimed", kept, None))
    return replace(
        correction.new_inputs("write_off"),
        amends=correction.number,
        items=tuple(items),
        fixed_tax=tuple(its for its in fixed if its.tax),
        leaves_tax_due=keep_tax,
        rounding=minus(ZERO, rounding),
    )


def _added(tax: ByRate) -> Decimal:
    return total(amount for rate, amount in tax.items() if not rate.is_included)
