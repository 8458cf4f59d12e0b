"""Cancels an invoice for good. Its periods still count as billed, so none is billed again."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from zoneinfo import ZoneInfo

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.core import names
from meterbook.core.decimals import ZERO, minus, negated, summed, total
from meterbook.core.errors import Refused
from meterbook.core.instants import EPOCH
from meterbook.core.periods import month_of
from meterbook.core.tax import category_of
from meterbook.credits import grants
from meterbook.credits.wallet import AllocationKey
from meterbook.credits.wallets import Wallets
from meterbook.events.store.chain import Log
from meterbook.invoicing import closed_periods
from meterbook.invoicing.documents import advances, credit_notes
from meterbook.invoicing.documents.charges import Charges, billed_by, credited_by
from meterbook.invoicing.documents.corrections import Correction
from meterbook.invoicing.documents.inputs import ChargeKey, FixedTax, InvoiceInputs, Item, Part
from meterbook.invoicing.documents.invoice import Invoice, compose
from meterbook.invoicing.documents.invoices import Document
from meterbook.invoicing.documents.write_offs import reverse_write_off
from meterbook.ledger import releases
from meterbook.payments import receivables
from meterbook.payments.bad_debts import follow_credits
from meterbook.payments.recording import Notice, Recorder
from meterbook.rating.months import Months, added, spread
from meterbook.rating.shares import following


class Voided(Struct, frozen=True):
    cancellation: Invoice  # with the invoice's other credit notes, it comes to minus the invoice
    # What the void changes beyond that, such as a credit on the invoice, which stays due.
    remainder: Invoice | None = None
    write_off_reversal: Invoice | None = None  # issued first, if any of it had been written off

    @property
    def documents(self) -> list[Invoice]:
        """In the order that they were issued."""
        return [*filter(None, [self.write_off_reversal, self.cancellation, self.remainder])]


def void(log: Log, number: str, reason: str) -> Voided:
    reason = names.reason(reason)
    with log.database.write() as tx:
        return void_within(log, tx, number, reason)


def void_within(log: Log, tx: Connection, number: str, reason: str) -> Voided:
    correction = Correction(log, tx, number)
    invoice = correction.document.invoice
    # A statement is an invoice that came to nothing, and it may have drawn on grants.
    kind = "invoice" if invoice.kind == "statement" else invoice.kind
    credit_notes.check_can_be_credited(tx, replace(invoice, kind=kind))
    correction.refuse_if_on_hold()
    log.decide(tx, "invoice.void", f"voided {number}", reason, invoice=number)
    reversal = None
    if written_off := correction.receivable.written_off:
        reversal = reverse_write_off(correction, written_off)
        correction = Correction(log, tx, number)
    every = _Void(correction).documents()
    cancellation, *others = correction.issue(every)
    releases.restate(log, tx, correction.account.customer.id, every)
    for remainder in others:
        _settle_from_credit(correction, remainder, every[1])
    follow_credits(log, tx, [cancellation, *others])
    return Voided(cancellation, next(iter(others), None), reversal)


def _settle_from_credit(correction: Correction, remainder: Invoice, inputs: InvoiceInputs) -> None:
    """Where it takes back a credit that the customer has not had yet, the two cancel out.

    That credit is on its own document, or on the void invoice if it was applied to that.
    """
    tx, number, keys = correction.tx, str(remainder.number), {key for key, _ in credited_by(inputs)}
    sources = [
        str(its.invoice.number)
        for its in correction.history
        if any(key in keys and amount < 0 for (key, _), amount in billed_by(its.inputs).items())
    ]
    for source in (*sources, correction.number):
        credit, debt = (receivables.find(tx, its, correction.now) for its in (source, number))
        if credit.open < 0 < debt.open:
            notice = Notice(number, f"credit from {credit.number}")
            Recorder(correction.log, tx).apply(notice, credit.number, None)


class _Void:
    def __init__(self, correction: Correction) -> None:
        self._correction, self._tx, self._currency = correction, correction.tx, correction.currency
        self._customer = correction.account.customer.id
        self._own = correction.counted_with_it("document", "credit")
        self._standing = advances.load(self._tx, [self._customer])[self._customer]
        self._closed = closed_periods.load(self._tx, customers=[self._customer])

    def documents(self) -> list[InvoiceInputs]:
        correction, own = self._correction, Charges(its.inputs for its in self._own)
        blank = replace(
            correction.new_inputs("void"),
            voids=correction.number,
            skips_zero=correction.document.invoice.kind == "statement",
            rounding=minus(ZERO, total(compose(its.inputs).rounding for its in self._own)),
        )
        fixed = [
            FixedTax.of(part, minus(ZERO, its.left), negated(its.tax))
            for part, its in own.balances.items()
            if part[1]
        ]
        if correction.document.inputs.purpose == "prepaid":
            return [replace(blank, items=tuple(self._of_sale(own)), fixed_tax=tuple(fixed))]
        first, second = self._with_grants(blank)
        every = (*(its.inputs for its in self._own), first)
        # What grants get back is not credited too. Their refunds follow from what they have left.
        refunds = {item.charge_key for its in every for item in its.items if item.kind == "prepaid"}
        left = {part: its.left for part, its in own.balances.items()}
        cancelled = {
            (key, tax): minus(ZERO, amount)
            for (key, tax), amount in summed(left, billed_by(first)).items()
            if key not in refunds
        }
        items = self._items(cancelled, f"Cancellation of {correction.number}")
        pinned = tuple(its for its in fixed if (its.charge, its.tax) in cancelled)
        first = replace(first, items=(*first.items, *items), fixed_tax=pinned)
        if not compose(first).lines:
            raise Refused(f"nothing is left of {correction.number} to void")
        return [first, *self._remainder(first, second, cancelled, refunds)]

    def _of_sale(self, own: Charges) -> Iterator[Item]:
        number = self._correction.number
        grant = grants.find(self._tx, self._correction.document.inputs.items[0].id)
        if grant.step:
            raise Refused(
                f"{number} is an instalment; change or remove the commitment with"
                " `meterbook commitments`, and the next close credits it"
            )
        if grant.drawn or grant.expired:
            raise Refused(
                f"{number} sold grant {grant.id}, which has been used or has expired. Void the"
                " invoices that it paid first; or revoke what is left, and write off the rest"
            )
        if not grant.balance:
            raise Refused(f"nothing is left of {number} to void")
        nothing = minus(grant.revoked, grant.revoked)
        grants.save(self._tx, [replace(grant, refunded=grant.amount, revoked=nothing)])
        yield grant.refund(
            total(its.left for its in own.balances.values()), f"Cancellation of {number}"
        )

    def _with_grants(self, blank: InvoiceInputs) -> tuple[InvoiceInputs, InvoiceInputs]:
        """Grants get back what they paid of it. After that, they may pay more of other invoices."""
        sections = [section for its in self._own for section in its.inputs.sections]
        billed = [charge for section in sections for charge in section.parts]
        amounts = defaultdict[AllocationKey, dict[str, Decimal]](dict)
        for charge in billed:
            own = {
                name or "": minus(its.after, its.before) for name, its in charge.by_category.items()
            }
            amounts[charge.key] = summed(amounts[charge.key], own)
        voided = {
            key: {name: n for name, n in its.items() if n > 0} for key, its in amounts.items()
        }
        charges = [charge for charge in billed if voided[charge.key]]
        wallets = Wallets(self._tx, [self._customer], EPOCH)
        draws = (draw for section in sections for draw in section.draws)
        wallets.mark_voided(holder := blank.heading.holder, voided, charges, draws)
        credits = (item for its in self._own for item in its.inputs.items)
        wallets.mark_credited(holder, credits, is_undone=True)
        first = wallets.drawing_again(blank, charges, only_those=True)
        second = wallets.drawing_again(self._correction.new_inputs("amendment"), charges)
        wallets.save(self._tx)
        return first, second

    def _remainder(
        self,
        first: InvoiceInputs,
        second: InvoiceInputs,
        cancelled: Mapping[Part, Decimal],
        refunds: set[ChargeKey],
    ) -> Iterator[InvoiceInputs]:
        """No charge is credited for more than stands of it, and a credit that it carried stays."""
        charges = Charges([*(its.inputs for its in self._correction.history), first])
        second = replace(
            credit_notes.within_charges(second, charges), fixed_tax=(), skips_zero=True
        )
        billed, stands = _before_draws(self._own), _before_draws(self._correction.history)
        given = summed(cancelled, credited_by(second))
        so_far = {part: its.left for part, its in charges.balances.items()}
        left = summed(so_far, billed_by(second), credited_by(second))
        voided = (part for part in (*cancelled, *billed) if part[0] not in refunds)
        alike = {(key, category_of(tax)): list[Part]() for key, tax in voided}
        for key, tax in left | stands | given:  # a charge may have borne several taxes in turn
            alike.get((key, category_of(tax)), []).append((key, tax))
        rest = {}
        for parts in alike.values():
            own, whole, credit = (
                total(table.get(part, ZERO) for part in parts) for table in (billed, stands, given)
            )
            if amount := minus(minus(ZERO, max(ZERO, min(own, whole))), credit):
                by_size = sorted(parts, key=lambda part: left.get(part, ZERO))
                rest[by_size[0 if amount > 0 else -1]] = amount
        words = f"Left over from the cancellation of {self._correction.number}"
        second = replace(second, items=(*second.items, *self._items(rest, words)))
        second = credit_notes.with_fixed_tax(second, charges)
        if compose(second).lines or second.draws:
            yield second

    def _items(self, amounts: Mapping[Part, Decimal], words: str) -> Sequence[Item]:
        amounts, items = {part: amount for part, amount in amounts.items() if amount}, []
        for (key, tax), amount in amounts.items():
            deferred = credit_notes.deferred_period(key, key.id, self._standing.get(key.id))
            months = {} if deferred else spread(amount, self._earning(key), self._currency)
            description = self._correction.words_for(words, (key, tax), len(amounts))
            lines = credit_notes.lines_of_part(self._correction.document, (key, tax)).values()
            shares = following(self._currency, amount, [its for its in lines if not its.grant])
            item = Item("void", key.id, description, amount, tax or None, key, deferred)
            items.append(replace(item, months=months, shares=shares))
        return items

    def _earning(self, key: ChargeKey) -> Months:
        """The months whose revenue a charge was, as weights."""
        first: Document = self._own[0]
        section = first.inputs.section_of(key.id)
        for rated in section.rated_periods if section.subscription_id == key.id else ():
            if rated.terms.period.start == key.period_start:
                changes = added(rated.billed_months, rated.months) or rated.months
                return {month: amount.copy_abs() for month, amount in changes.items()}
        if key.period_start and (closed := self._closed.get((key.id, key.period_start))):
            return closed.billed_months
        return {month_of(first.invoice.issued_at, ZoneInfo(first.invoice.timezone)): Decimal(1)}


def _before_draws(documents: Iterable[Document]) -> dict[Part, Decimal]:
    """What they come to for each charge, whoever paid it."""
    every = [its.inputs for its in documents]
    return summed(*(billed_by(its, before_draws=True) for its in every), *map(credited_by, every))
