"""Gives up a debt, by a credit note that is booked to bad debt and leaves revenue as it is."""

from collections.abc import Mapping
from decimal import Decimal
from functools import partial
from operator import attrgetter

from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.core import names
from meterbook.core.decimals import ZERO, minus, plain, total
from meterbook.core.errors import Fields, Refused
from meterbook.core.money import Currency
from meterbook.credits import grants
from meterbook.events.store.chain import Log
from meterbook.invoicing.documents import credit_notes
from meterbook.invoicing.documents.charges import Charges, Taxed
from meterbook.invoicing.documents.corrections import Correction
from meterbook.invoicing.documents.inputs import FixedTax, InvoiceInputs, Item, Part
from meterbook.invoicing.documents.invoice import Invoice, compose
from meterbook.invoicing.documents.standalone import Amount, exact_money
from meterbook.invoicing.idempotency import IdempotencyKey, once
from meterbook.payments import receivables


def write_off(
    log: Log,
    number: str,
    reason: str,
    amount: Amount | None,
    keep_tax: bool,
    key: IdempotencyKey | None,
) -> Invoice:
    """By default, all that is open. With `keep_tax`, its tax stays due, and is part of the loss."""
    reason = names.reason(reason)
    with log.database.write() as tx:
        work = partial(_write_off, log, tx, number, reason, amount, keep_tax)
        return once(log, tx, key, Invoice, work)


def _write_off(
    log: Log, tx: Connection, number: str, reason: str, amount: Amount | None, keep_tax: bool
) -> Invoice:
    correction = Correction(log, tx, number)
    owed = correction.receivable.open
    if correction.receivable.is_void and owed > 0:
        raise Refused(
            f"{number} is void, and is open only because more was refunded or applied from it than"
            " was paid. If it was applied, undo that with `meterbook payments reverse`, and write"
            " off the other invoice"
        )
    credit_notes.check_can_be_credited(tx, correction.document.invoice)
    size = owed if amount is None else exact_money(amount, correction.currency)
    if not 0 < size <= owed:
        raise Refused(f"{plain(max(owed, ZERO))} {correction.currency.code} of {number} is open")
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
    own, every = (
        Charges(its.inputs for its in among).balances
        for among in (correction.counted_with_it(), correction.history)
    )
    debt = {part: its.not_written_off for part, its in own.items()}
    # What a later document has credited is no longer owed, and its tax has been reclaimed.
    standing = {part: every[part].not_written_off for part in debt}
    inputs = _inputs(correction, size, debt, standing, keep_tax, is_reversal=False)
    return correction.issue([inputs])[0]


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


def written_off(correction: Correction) -> dict[Part, Taxed]:
    balances = Charges(its.inputs for its in correction.counted_with_it("write_off")).balances
    return {part: its.written_off for part, its in balances.items()}


def reverse_write_off(
    correction: Correction, amount: Decimal, credits: Mapping[Part, Taxed] | None = None
) -> Invoice:
    """For a debt that has been paid after all, or is corrected. Its tax is due again.

    It comes first from the charges that have `credits`, as far as those go.
    """
    debt = written_off(correction)
    keep_tax = correction.counted_with_it("write_off")[-1].inputs.leaves_tax_due
    inputs = _inputs(correction, amount, debt, credits or {}, keep_tax, is_reversal=True)
    return correction.issue([inputs])[0]


def _inputs(
    correction: Correction,
    amount: Decimal,
    debt: Mapping[Part, Taxed],
    first: Mapping[Part, Taxed],
    keep_tax: bool,
    is_reversal: bool,
) -> InvoiceInputs:
    """A document for so much of a debt, divided among its charges and their tax."""
    debt = {part: its for part, its in debt.items() if its.gross}
    if not (whole := total(its.gross for its in debt.values())):
        raise Refused(f"nothing of {correction.number} is left to write off; it has been credited")
    among = correction.counted_with_it(*["write_off"] * is_reversal)
    # Beyond the charges there is only the rounding of their totals, or a refund that no credit has.
    rounding = total(compose(its.inputs).rounding for its in among)
    beyond = minus(ZERO, rounding) if is_reversal else rounding
    if amount != total([whole, beyond]):
        rounding = beyond = ZERO
    words = f"{'Reversal of the write-off' if is_reversal else 'Write-off'} of {correction.number}"
    items, fixed, kept = [], [], ZERO
    for part, share in _shares(correction.currency, minus(amount, beyond), debt, first).items():
        (key, tax), line = part, share if is_reversal else -share
        description = correction.words_for(words, part, len(debt))
        items.append(Item("write_off", key.id, description, line.amount, tax or None, key))
        fixed.append(FixedTax.of(part, line.amount, line.tax))
        kept = total([kept, minus(line.gross, line.amount)])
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


def _shares(
    currency: Currency, amount: Decimal, debt: Mapping[Part, Taxed], first: Mapping[Part, Taxed]
) -> dict[Part, Taxed]:
    """In proportion: of no more than `first` of each charge, and only then of the rest."""

    def whole(parts: Mapping[Part, Taxed]) -> Decimal:
        return total(its.gross for its in parts.values())

    def divided(gross: Decimal, parts: Mapping[Part, Taxed]) -> dict[Part, Taxed]:
        weights = {part: its.gross for part, its in parts.items() if its.gross}
        shares = currency.allocate(gross, weights) if gross else {}
        return {part: parts[part].share(its, currency) for part, its in shares.items() if its}

    by_size = attrgetter("gross")
    first = {
        part: min(its, max(Taxed(), first[part], key=by_size), key=by_size)
        for part, its in debt.items()
        if part in first
    }
    is_all = amount >= whole(debt)
    taken = {} if is_all else divided(min(amount, max(whole(first), ZERO)), first)
    rest = {part: its - taken.get(part, Taxed()) for part, its in debt.items()}
    more = divided(minus(amount, whole(taken)), rest)
    return {
        part: taken.get(part, Taxed()) + more.get(part, Taxed())
        for part in debt
        if part in taken or part in more
    }
