"""The journal entry that an invoice or a credit note makes."""

from collections.abc import Iterator
from decimal import Decimal

from msgspec.structs import replace

from meterbook.core.decimals import ZERO, minus, summed, total
from meterbook.core.periods import Span
from meterbook.invoicing.documents.inputs import InvoiceInputs, Item, RatedPeriod
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.ledger.grant_moves import Move, grant_moves
from meterbook.ledger.included_tax import included_tax_moves
from meterbook.ledger.journal import JournalEntry, Origin, Posting
from meterbook.ledger.locks import Locks
from meterbook.rating.advance import amount_of
from meterbook.rating.months import Months, added, spread


def entry_of(inputs: InvoiceInputs, invoice: Invoice, locks: Locks) -> JournalEntry:
    return JournalEntry(tuple(postings_of(inputs, invoice, locks)))


def postings_of(inputs: InvoiceInputs, invoice: Invoice, locks: Locks) -> Iterator[Posting]:
    owed = Posting(
        document=str(invoice.number),
        booked_at=invoice.issued_at,
        customer=invoice.customer,
        subscription_id=inputs.subscription_id,
        account="receivable",
        currency=invoice.currency,
        amount=invoice.total,
        period_start=invoice.period_start,
        period_end=invoice.period_end,
    )
    yield owed
    if inputs.purpose == "write_off":
        yield replace(owed, account="bad_debt", amount=minus(ZERO, invoice.subtotal))
    else:
        for posting in _subtotal(inputs, invoice, owed, locks):
            yield (
                posting if inputs.cancels else replace(posting, amount=minus(ZERO, posting.amount))
            )
    for name, amount in summed(*({tax.name: tax.amount} for tax in invoice.taxes)).items():
        if amount:
            yield replace(owed, account="tax", tax_rate=name, amount=minus(ZERO, amount))
    if invoice.rounding:
        yield replace(owed, account="rounding", amount=minus(ZERO, invoice.rounding))


def _subtotal(
    inputs: InvoiceInputs, invoice: Invoice, owed: Posting, locks: Locks
) -> Iterator[Posting]:
    """Where it goes, each with the amount to credit."""
    for section in inputs.sections:
        yield from _credited(section, replace(owed, subscription_id=section.subscription_id), locks)
    if included := [tax.amount for tax in invoice.taxes if tax.is_included]:
        in_all = minus(ZERO, total(included)) if inputs.cancels else total(included)
        yield from (_moved(move, owed, locks) for move in included_tax_moves(inputs, in_all))


def _moved(move: Move, owed: Posting, locks: Locks) -> Posting:
    return replace(
        owed,
        subscription_id=move.subscription_id,
        account="revenue" if move.month else "deferred",
        origin=move.origin,
        amount=move.amount,
        period_start=move.period.start,
        period_end=move.period.end,
        usage_month=move.month or None,
        month=locks.recognizing(move.month) if move.month else None,
    )


def _credited(inputs: InvoiceInputs, owed: Posting, locks: Locks) -> Iterator[Posting]:
    def deferred(origin: Origin, period: Span, amount: Decimal) -> Posting:
        return _moved(Move(origin, owed.subscription_id, period, amount, ""), owed, locks)

    for rated_period in inputs.rated_periods:
        period = rated_period.terms.period
        for usage_month, month, amount in _recognized(rated_period, inputs.subscription_id, locks):
            yield replace(
                deferred("rating", period, amount),
                account="revenue",
                adjustment_for_period=None if rated_period.billed is None else period.start,
                usage_month=usage_month,
                month=month,
            )
    if inputs.advance_before:
        yield deferred(
            "advance", inputs.advance_before.period, minus(ZERO, amount_of(inputs.advance_before))
        )
    if inputs.advance_after:
        yield deferred("advance", inputs.advance_after.period, amount_of(inputs.advance_after))
    yield from (_moved(move, owed, locks) for move in grant_moves(inputs))
    for item in inputs.items:
        moves = _moves_of(inputs, item, owed.subscription_id)
        yield from (_moved(move, owed, locks) for move in moves)


def _moves_of(inputs: InvoiceInputs, item: Item, subscription_id: int) -> Iterator[Move]:
    period = inputs.heading.period
    if item.against and item.deferred:
        origin: Origin = "interim" if item.kind == "interim" else "one_off"
        yield Move(origin, item.against.id, item.deferred, item.amount, "")
    elif item.kind in ("manual", "offset"):
        for month, amount in _months_of(inputs, item).items():
            yield Move("one_off", subscription_id, period, amount, month)
    elif item.kind == "void":
        for month, amount in item.months.items():
            yield Move("void", subscription_id, period, amount, month)
    elif item.kind == "prepaid":
        yield Move("grant", subscription_id, period, item.amount, "")


def _months_of(inputs: InvoiceInputs, item: Item) -> Months:
    """An offset goes with the credit that it withholds. A one-off is of the day it is billed."""
    section = inputs.section_of(item.against.id if item.against else None)
    for rated_period in section.rated_periods if item.kind == "offset" and item.against else ():
        sides = rated_period.months, rated_period.billed_months
        credited = added(*(sides if item.amount > 0 else sides[::-1]))
        is_its_own = item.against and rated_period.terms.period.start == item.against.period_start
        if is_its_own and any(amount > 0 for amount in credited.values()):
            return spread(item.amount, credited, inputs.heading.currency)
    return {inputs.month_of_issue: item.amount}


def _recognized(
    rated_period: RatedPeriod, subscription_id: int, locks: Locks
) -> Iterator[tuple[str, str, Decimal]]:
    """Each month of usage, with a month that recognizes it, and the amount."""
    terms = rated_period.terms
    if rated_period.billed is not None:
        for month, amount in added(rated_period.billed_months, rated_period.months).items():
            yield month, locks.recognizing(month), amount
        return
    yield from locks.first_invoiced(
        terms.customer, subscription_id, terms.period.start, rated_period.months
    )
