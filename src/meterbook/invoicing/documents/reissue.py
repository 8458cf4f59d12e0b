"""Cancels a document whose details or tax were wrong, and issues it again."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts.taxes import Taxes, includes_tax
from meterbook.core import names
from meterbook.core.decimals import ZERO
from meterbook.core.errors import Fields, Refused
from meterbook.core.instants import EPOCH, MICROSECOND
from meterbook.core.periods import Span
from meterbook.core.tax import Tax, category_of
from meterbook.credits import grants
from meterbook.credits.awaiting_payment import follow_payments
from meterbook.credits.wallets import Wallets
from meterbook.events.store.chain import Log
from meterbook.invoicing import closed_periods
from meterbook.invoicing.documents import advances, invoices, one_offs, sync_queue
from meterbook.invoicing.documents.charges import Charges, billed_by, credited_by, key_of
from meterbook.invoicing.documents.corrections import Correction
from meterbook.invoicing.documents.credit_notes import with_fixed_tax
from meterbook.invoicing.documents.inputs import BillTo, ChargeKey, InvoiceInputs, Item
from meterbook.invoicing.documents.invoice import Invoice, compose
from meterbook.invoicing.documents.invoices import Document
from meterbook.invoicing.documents.retaxing import with_taxes
from meterbook.invoicing.documents.write_offs import reverse_write_off
from meterbook.ledger import releases


class Reissued(Struct, frozen=True):
    cancellation: Invoice
    replacement: Invoice
    # After a change of tax: the same two for each of its credit notes; and the other documents that
    # still bill one of its charges with the old tax.
    credit_notes: Sequence[Invoice] = ()
    still_to_retax: Sequence[str] = ()
    write_off_reversal: Invoice | None = None  # issued first, if any of it had been written off


def reissue(log: Log, number: str, reason: str, retax: bool | None) -> Reissued:
    """With today's details of the customer and the seller; and with `retax`, their present tax."""
    reason = names.reason(reason)
    with log.database.write() as tx:
        correction = Correction(log, tx, number)
        old, customer = correction.document, correction.account.customer
        _check_can_be_reissued(correction)
        details = {"bill_to": BillTo.of(customer), "seller": correction.catalog.seller}
        changes_note = customer.note != old.inputs.bill_to.note
        has_todays_details = replace(old.inputs, **details) == old.inputs
        is_needless = has_todays_details and not _is_to_be_collected_again(correction)
        asks = retax or (retax is None and (changes_note or is_needless))
        retaxing = _Retaxing(correction) if asks else None
        if retaxing and retaxing.changes_anything and not retax:
            raise Refused(
                f"{number} bears another tax than {customer.id} now has"
                + (", and their new note may speak of that" * changes_note)
                + ". To change the tax, add ",
                Fields("retax"),
                *(["; to keep it, add ", Fields("keep_tax")] * changes_note),
            )
        retaxing = retaxing if retaxing and retaxing.changes_anything else None
        if is_needless and not retaxing:
            what = "details and tax" if retax else "details"
            raise Refused(
                f"{number} has today's {what} of the customer and the seller; mend those first"
            )
        summary = f"reissued {number}" + ", with another tax" * bool(retaxing)
        log.decide(tx, "invoice.reissue", summary, reason, invoice=number)
        issued, reversal = list[Invoice](), None
        if retaxing and (written_off := correction.receivable.written_off):
            reversal = reverse_write_off(correction, written_off)
            retaxing = _Retaxing(Correction(log, tx, number))
        changes = list(retaxing.documents()) if retaxing else [(old, old.inputs)]
        for document, new in changes:
            its, now = document.invoice.number, correction.now
            copies = (
                replace(document.inputs, issued_at=now, replaces=None, cancels=its),
                replace(new, issued_at=now, replaces=its, **details),
            )
            issued += correction.issue(copies)
            _point_at(correction, document, str(issued[-1].number))
        others = retaxing.save() if retaxing else []
        if retaxing:
            releases.restate(log, tx, customer.id, [new for _, new in changes])
        follow_payments(log, tx, customer.id)
    return Reissued(issued[0], issued[1], issued[2:], others, reversal)


def _is_to_be_collected_again(correction: Correction) -> bool:
    """Its payment processor has finished with it, as after a chargeback, and it is still open."""
    sync = sync_queue.find(correction.tx, correction.number)
    return bool(
        sync and sync.state in ("paid", "void", "credited") and correction.receivable.open > 0
    )


def _check_can_be_reissued(correction: Correction) -> None:
    number, invoice = correction.number, correction.document.invoice
    if invoice.cancels:
        raise Refused(f"{number} cancels {invoice.cancels}, and cannot be reissued")
    if invoice.kind == "statement":
        raise Refused(f"{number} is a statement, which the customer was never sent")
    if later := invoices.replacement_of(correction.tx, number):
        raise Refused(f"{number} was already reissued, as {later}")
    if correction.receivable.is_void:
        raise Refused(f"{correction.receivable.number} was voided")
    correction.refuse_if_on_hold()


def _point_at(correction: Correction, old: Document, number: str) -> None:
    """What comes later names the document that stands."""
    tx = correction.tx
    for section in old.inputs.sections if old.inputs.purpose == "period" else ():
        period = closed_periods.find(tx, (section.subscription_id, section.heading.period.start))
        closed_periods.save(tx, [replace(period, invoice=number)])
    held = grants.load(tx, customers=[old.invoice.customer])
    grants.save(
        tx,
        (replace(grant, invoice=number) for grant in held if grant.invoice == old.invoice.number),
    )


class _Retaxing:
    """The customer's present tax, at the rates of the days on which things were supplied."""

    def __init__(self, correction: Correction) -> None:
        self._correction, self._tx, self._taxes = (
            correction,
            correction.tx,
            Taxes(correction.catalog),
        )
        self._customer, old = correction.account.customer, correction.document
        numbers = invoices.numbers_of(self._tx, old)
        (self._first,) = (its for its in correction.history if its.invoice.number in numbers)
        self._added_at = {
            its.id: its.added_at for its in one_offs.load(self._tx, customers=[self._customer.id])
        }
        self._by_charge: dict[tuple[ChargeKey, str | None], Tax] = {}
        new = self._retaxed(self._first)
        for charge in (charge for section in new.sections for charge in section.parts):
            self._by_charge |= {
                (key_of(charge), name): its.tax for name, its in charge.by_category.items()
            }
        for key, tax in billed_by(new):
            self._by_charge.setdefault((key, category_of(tax)), tax or None)
        self._new = self._retaxed(self._first)
        self.changes_anything = self._differs(self._first, self._new)

    def _differs(self, old: Document, new: InvoiceInputs) -> bool:
        def taxes(inputs: InvoiceInputs) -> set[object]:
            return {line.tax or None for line in compose(inputs).lines if line.is_a_charge}

        return taxes(old.inputs) != taxes(new)

    def _tax_at(self, at: datetime, category: str | None, inputs: InvoiceInputs) -> Tax:
        correction = self._correction
        every = [
            terms
            for its in inputs.sections
            for terms in (*(rated.terms for rated in its.rated_periods), its.advance_after)
            if terms
        ]
        included = (
            every[0].prices_include_tax
            if every
            else includes_tax(correction.catalog, correction.account, correction.currency, at)
        )
        return self._taxes.of(self._customer, at, category, included)

    def _retaxed(self, document: Document) -> InvoiceInputs:
        inputs, issued_at = document.inputs, document.invoice.issued_at

        def of_period(period: Span, category: str | None) -> Tax:
            return self._tax_at(min(period.end - MICROSECOND, issued_at), category, inputs)

        def of_item(item: Item) -> Tax:
            own, category = item.charge_key, category_of(item.tax)
            if (own, category) in self._by_charge:
                return self._by_charge[own, category]
            if item.kind == "prepaid" and inputs.purpose != "prepaid":
                return item.tax  # a grant's refund follows its sale
            at = (
                self._added_at[item.id] if item.kind == "manual" and not item.against else issued_at
            )
            return self._tax_at(at, category, inputs)

        return replace(with_taxes(inputs, of_period, of_item), is_retaxed=True)

    def documents(self) -> Iterator[tuple[Document, InvoiceInputs]]:
        """Each that stands, with what is to replace it. An invoice's credit notes go with it."""
        correction, charges = self._correction, Charges()
        self._refuse_if_it_follows_another()
        own = {its.invoice.number for its in correction.counted_with_it("document", "credit")}
        for document in correction.history:
            inputs = document.inputs
            if document.invoice.number in own and self._differs(
                document, new := self._retaxed(document)
            ):
                inputs = with_fixed_tax(new, charges)
                number = invoices.standing_number(self._tx, str(document.invoice.number))
                yield invoices.find_intact(self._tx, number), inputs
            charges.add(inputs)

    def _refuse_if_it_follows_another(self) -> None:
        correction = self._correction
        if (invoice := correction.receivable.number) != correction.number:
            raise Refused(
                f"{correction.number} bears the tax of {invoice}; reissue that, and it follows"
            )
        sold = self._new.purpose == "prepaid"
        if sold and includes_tax(
            correction.catalog,
            correction.account,
            correction.currency,
            self._first.invoice.issued_at,
        ):
            raise Refused(
                f"{invoice} sold a grant with its tax included; void it, and sell another"
            )

    def save(self) -> list[str]:
        """Late usage, credits and draws then bear the new tax. Gives documents with the old."""
        tx, new, name = self._tx, self._new, self._customer.id
        standing, wallets = advances.load(tx, [name])[name], Wallets(tx, [name], EPOCH)
        for section, old in zip(new.sections, self._first.inputs.sections, strict=True):
            key, own = section.subscription_id, set[datetime]()
            if section.purpose == "period":
                terms = section.rated_periods[0].terms
                period = closed_periods.find(tx, (key, terms.period.start))
                others = period.terms.category_taxes | terms.category_taxes
                retaxed = replace(period.terms, tax=terms.tax, category_taxes=others)
                closed_periods.save(tx, [replace(period, terms=retaxed)])
                own.add(terms.period.start)
            if section.advance_after and standing.get(key) == old.advance_after:
                advances.save(tx, [section])
                own.add(section.advance_after.period.start)
            charges = {its.key: its for its in section.parts if its.period.start in own}
            wallets.retax(new.heading.holder, charges)
        wallets.save(tx)
        for item in (item for item in new.items if item.is_for_a_grant and item.amount > 0):
            grants.save(tx, [replace(grants.find(tx, item.id), tax=item.tax)])
        return list(self._with_the_old_tax())

    def _with_the_old_tax(self) -> Iterator[str]:
        own = {its.invoice.number for its in self._correction.counted_with_it()}
        for document in (its for its in self._correction.history if its.invoice.number not in own):
            parts = (*billed_by(document.inputs), *credited_by(document.inputs))
            if any(
                (self._by_charge.get((key, category_of(tax)), tax) or ZERO) != tax
                for key, tax in parts
            ):
                yield invoices.standing_number(self._tx, str(document.invoice.number))
