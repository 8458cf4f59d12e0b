"""A credit undoes exactly what was charged: no more than that, and with the tax that it bore."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from itertools import product

from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.accounts.terms import Terms
from meterbook.core.decimals import ZERO, minus, negated, plain, summed, total
from meterbook.core.display import some
from meterbook.core.errors import Refused
from meterbook.core.periods import Span
from meterbook.core.tax import category_of, percent_in_all, tax_on
from meterbook.credits import grants
from meterbook.credits.grants import Holder
from meterbook.invoicing.documents import advances, invoices
from meterbook.invoicing.documents.charges import (
    Charges,
    billed_by,
    credited_by,
    whole_of,
)
from meterbook.invoicing.documents.inputs import ChargeKey, FixedTax, InvoiceInputs, Item, Part
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.documents.invoices import Document
from meterbook.payments import receivables
from meterbook.rating.discounts import after_discount
from meterbook.rating.lines import Line, total_of
from meterbook.storage import schema


class Crediting:
    """Give it each new document in turn. It reads earlier ones only where there is a credit."""

    def __init__(self, tx: Connection) -> None:
        self._tx = tx
        self._charges: dict[Holder, Charges] = {}
        self._unread: dict[Holder, list[InvoiceInputs]] = defaultdict(list)

    def settled(self, inputs: InvoiceInputs) -> InvoiceInputs:
        """With the offsets that keep its credits within their charges, and the tax to return."""
        holder = inputs.heading.holder
        if _may_credit(inputs):
            if holder not in self._charges:
                history = invoices.originals_in(self._tx, *holder)
                self._charges[holder] = Charges(document.inputs for document in history)
            charges = self._charges[holder]
            for earlier in self._unread.pop(holder, ()):
                charges.add(earlier)
            inputs = within_charges(inputs, charges)
        self._unread[holder].append(inputs)
        return inputs


def _may_credit(inputs: InvoiceInputs) -> bool:
    if any(item.against for item in inputs.items):
        return True
    billed = billed_by(inputs).items()
    # A fee that rises may be one that was refunded, and then offset as it fell.
    first = {
        (section.subscription_id, section.advance_after.period.start)
        for section in inputs.sections
        if section.advance_after and (section.rated_periods or not section.advance_before)
    }
    return any(
        (amount < 0 and key.kind != "one_off")
        or (key.kind == "advance" and (key.id, key.period_start) not in first)
        for (key, _), amount in billed
    )


def within_charges(inputs: InvoiceInputs, charges: Charges) -> InvoiceInputs:
    if pairs := list(_retaxing(billed_by(inputs), charges)):
        inputs = replace(inputs, items=(*inputs.items, *pairs))
    billed = billed_by(inputs)
    if offsets := list(_offsets(inputs, billed, charges)):
        inputs = replace(inputs, items=(*inputs.items, *offsets))
    return with_fixed_tax(inputs, charges)


def with_fixed_tax(inputs: InvoiceInputs, charges: Charges) -> InvoiceInputs:
    """The last credit against a charge returns all its tax, and none returns more than is left."""
    # A period in several invoices is taxed afresh each time, so that it is rounded only once.
    in_parts = {
        (its.against, its.tax): charges.balances[its.against, its.tax]
        for its in inputs.items
        if its.kind == "interim" and its.against and its.tax
    }
    fixed = [
        FixedTax.of(part, minus(ZERO, balance.left), negated(balance.tax))
        for part, balance in in_parts.items()
        if balance.left
    ]
    stated, currency = inputs.all_fixed_tax, inputs.heading.currency
    for part, amount in summed(billed_by(inputs), credited_by(inputs)).items():
        balance = charges.balances[part]
        if part in in_parts:
            continue
        if part[1] and amount < 0 and (left := total([balance.left, amount])) >= 0:
            usual = stated[part].by_rate if part in stated else tax_on(currency, amount, part[1])
            if left and left == balance.written_off.amount:
                fixed.append(FixedTax.of(part, amount, negated(balance.not_written_off.tax)))
            elif not left or any(tax < 0 for tax in summed(balance.tax, usual).values()):
                fixed.append(FixedTax.of(part, amount, negated(balance.tax)))
    return replace(inputs, fixed_tax=tuple(fixed)) if fixed else inputs


def _retaxing(billed: dict[Part, Decimal], charges: Charges) -> Iterator[Item]:
    """A period's lines bear today's tax rate, but its fee may have been billed at another.

    A credit goes first to a rate at which something is left, and then to one that was refunded.
    """
    changes = defaultdict(Decimal, billed)

    def stands(part: Part, is_refunded: bool) -> Decimal:
        balance = charges.balances[part]
        return total([balance.charged if is_refunded else balance.left, changes[part]])

    for is_refunded, (key, rate) in product((False, True), billed):
        # What a grant paid in full has a balance at no rate, until this document takes it back.
        parts = dict.fromkeys([*charges.of_same_period(key), *billed])
        for other in (its for charge_key, its in parts if charge_key == key):
            beyond = minus(ZERO, stands((key, rate), is_refunded))
            is_earlier = other != rate and category_of(other) == category_of(rate)
            if is_earlier and (moved := min(beyond, stands((key, other), is_refunded))) > 0:
                percent = plain(percent_in_all(other) or ZERO)
                words = f"Credit for what was billed with tax at {percent}%"
                yield Item(
                    "retax", key.id, f"{words}: taken off this rate", moved, rate or None, key
                )
                yield Item("retax", key.id, words, moved.copy_negate(), other or None, key)
                changes[key, rate] = total([changes[key, rate], moved])
                changes[key, other] = minus(changes[key, other], moved)


def _offsets(
    inputs: InvoiceInputs, billed: dict[Part, Decimal], charges: Charges
) -> Iterator[Item]:
    for (key, rate), amount in billed.items():
        balance = charges.balances[key, rate]
        beyond = minus(ZERO, total([balance.left, amount]))
        section = inputs.section_of(key.id)
        deferred = deferred_period(key, section.subscription_id, section.advance_before)
        if (withheld := min(beyond, balance.credited, minus(ZERO, amount))) > 0:
            words = "Not credited again: a credit note has already refunded this"
            yield Item("offset", key.id, words, withheld, rate or None, key, deferred)
        elif key.kind == "advance" and (again := min(amount, balance.withheld)) > 0:
            words = "Not charged again: a credit note has refunded this"
            yield Item("offset", key.id, words, again.copy_negate(), rate or None, key, deferred)


def deferred_period(key: ChargeKey, subscription_id: int, ahead: Terms | None) -> Span | None:
    """The period of the fees that stand billed ahead, if this charge is one of them."""
    if ahead and (key.id, key.period_start) == (subscription_id, ahead.period.start):
        return ahead.period if key.plan or not ahead.fees_apart else None
    return None


def check_can_be_credited(tx: Connection, invoice: Invoice) -> None:
    if invoice.kind != "invoice":
        raise Refused(f"{invoice.number} is a {invoice.title.lower()}; name an invoice")
    if later := invoices.replacement_of(tx, str(invoice.number)):
        raise Refused(f"{invoice.number} was cancelled, and reissued as {later}; credit that")
    if voids := receivables.numbers_with(tx, str(invoice.number), "void"):
        raise Refused(f"{invoice.number} was voided, by {voids[0]}")
    if invoice.cancels or invoice.purpose == "write_off":
        raise Refused(f"{invoice.number} {invoice.tie}, and cannot be corrected by itself")


def against_grant(tx: Connection, sale: Document, words: str, amount: Decimal | None) -> Item:
    """Money that goes back can no longer be spent, so it comes off the grant."""
    (grant,) = grants.load(tx, schema.grants.c.id == sale.inputs.items[0].id)
    if grant.step:
        raise Refused(
            f"{sale.invoice.number} is an instalment; to lower it, change the price or the"
            " instalments with `meterbook commitments change`"
        )
    if grant.cost is not None:
        what = "credits" if grant.in_credits else "credit with its tax included"
        raise Refused(
            f"{sale.invoice.number} sold {what}; to refund what is left, revoke grant {grant.id}"
        )
    if not grant.balance or (amount or ZERO) > grant.balance:
        raise Refused(
            f"{sale.invoice.number} sold grant {grant.id}, of which only {plain(grant.balance)}"
            f" {grant.currency} is left to credit"
        )
    amount = amount or grant.balance
    grants.save(tx, [replace(grant, refunded=total([grant.refunded, amount]))])
    return grant.refund(amount, f"{words} (taken off the prepaid credit)")


def against_invoice(
    tx: Connection,
    document: Document,
    one_off: int,
    words: str,
    amount: Decimal | None,
    line: int | None,
) -> list[Item]:
    """The lines of a credit against an invoice; with no amount, for all that is left of it."""
    number, currency = document.invoice.number, document.inputs.heading.currency
    left, most = _left_of(tx, document)
    if line is not None:
        wanted = _charge_of_line(document, line)
        left = {part: rest for part, rest in left.items() if part == wanted}
        most = min(most, _paid_for(document, document.invoice.lines[line - 1]))
    most = currency.round(min(most, total(left.values())))
    what = f"line {line} of {number}" if line else number
    if most <= 0:
        raise Refused(
            f"nothing is left to credit of {what}: it has been credited, or grants paid it"
        )
    if amount and amount > most:
        how = "with" if any(tax.is_included for tax in document.invoice.taxes) else "before"
        raise Refused(f"only {plain(most)} {currency.code}, {how} tax, is left to credit of {what}")
    equal = [part for part, rest in left.items() if rest == amount]
    parts = currency.allocate(amount or most, {equal[0]: most} if len(equal) == 1 else left)
    standing = advances.load(tx, [customer := document.invoice.customer])[customer]
    return [
        Item(
            "manual",
            one_off,
            words if len(parts) == 1 else f"{words} ({lines_named(document, (key, rate))})",
            part.copy_negate(),
            rate or None,
            key,
            deferred_period(key, key.id, standing.get(key.id)),
        )
        for (key, rate), part in parts.items()
        if part
    ]


def lines_of_part(document: Document, part: Part) -> dict[int, Line]:
    """By their numbers."""
    lines = enumerate(document.invoice.lines, 1)
    return {
        n: line for n, line in lines if line.is_a_charge and _charge_of_line(document, n) == part
    }


def lines_named(document: Document, part: Part) -> str:
    own = [*map(str, lines_of_part(document, part))]
    return f"for line{'s' * (len(own) != 1)} {some(own)}" if own else "for what took its place"


def _left_of(tx: Connection, document: Document) -> tuple[dict[Part, Decimal], Decimal]:
    """What can still be credited of each of an invoice's charges, and of all of them together."""
    invoice, numbers = document.invoice, invoices.numbers_of(tx, document)
    charges, billed, credited = Charges(), dict[Part, Decimal](), dict[Part, Decimal]()
    for earlier in invoices.originals_in(tx, invoice.customer, invoice.currency):
        if earlier.invoice.number in numbers:
            billed = billed_by(earlier.inputs)
        elif earlier.invoice.amends in numbers and earlier.inputs.purpose == "one_off":
            credited = summed(credited, credited_by(earlier.inputs))
        charges.add(earlier.inputs)
    own, left = summed(billed, credited), dict[Part, Decimal]()
    for whole in dict.fromkeys(whole_of(key) for key, _ in billed):
        parts = charges.of_same_period(whole)
        left |= {
            part: max(ZERO, min(own.get(part, ZERO), charges.balances[part].left)) for part in parts
        }
        # What a later document credited may have gone to pay for the period's other charges.
        spare = minus(
            total(own.get(part, ZERO) for part in parts), total(left[part] for part in parts)
        )
        for part in parts:
            if (more := min(spare, minus(charges.balances[part].left, left[part]))) > 0:
                left[part], spare = total([left[part], more]), minus(spare, more)
    most = total(credited.values(), total_of(its for its in invoice.lines if its.is_a_charge))
    return {part: rest for part, rest in left.items() if rest > 0}, most


def _period_start(inputs: InvoiceInputs, line: Line) -> datetime:
    return line.advance_for_period or line.adjustment_for_period or inputs.heading.period.start


def _terms_of(document: Document, line: Line) -> Terms | None:
    inputs = document.inputs.section_of(line.subscription)
    start = _period_start(inputs, line)
    return next((terms for terms in inputs.all_terms if terms.period.start == start), None)


def _paid_for(document: Document, line: Line) -> Decimal:
    """A line's amount, less its share of any discount."""
    terms = _terms_of(document, line)
    if not terms or line.slice is None or line.slice >= len(terms.slices):
        return line.amount
    return terms.currency.round(after_discount(terms, terms.slices[line.slice], line.amount))


def _charge_of_line(document: Document, number: int) -> Part:
    lines: Sequence[Line] = document.invoice.lines
    if not 1 <= number <= len(lines) or not (line := lines[number - 1]).is_a_charge:
        raise Refused(f"{document.invoice.number} has no line {number} that charges for something")
    rate, inputs = line.tax or ZERO, document.inputs.section_of(line.subscription)
    if line.reference.kind == "manual" and (one_off := line.reference.number):
        return ChargeKey("one_off", one_off), rate
    if line.kind == "true_up" and line.grant:
        return ChargeKey("grant", line.grant), rate
    start, terms = _period_start(inputs, line), _terms_of(document, line)
    apart = terms.slices if terms and terms.fees_apart else ()
    ahead = [part.plan.name for part in apart if part.plan.bills_ahead]
    own = next((part.plan for part in apart if part.plan.name == line.plan), None)
    is_ahead = own and (own.fee_in_advance if line.kind == "fee" else line.meter in own.in_advance)
    plan = line.plan if is_ahead else None
    if ahead and line.advance_for_period:  # also its discount, and what grants paid of it
        plan = plan or ahead[-1]
    return ChargeKey("advance" if plan else "period", inputs.subscription_id, start, plan), rate
