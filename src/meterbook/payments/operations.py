"""What a person does about payments and receivables."""

from collections.abc import Callable, Collection, Mapping, Sequence
from decimal import Decimal
from zoneinfo import ZoneInfo

from sqlalchemy import select

from meterbook.core import names
from meterbook.core.errors import Fields, NotFound, Refused
from meterbook.core.instants import MICROSECOND, When, instant_of, rfc3339
from meterbook.events.known import check_known
from meterbook.events.store.chain import Log
from meterbook.ingest.files.input_files import FilePath
from meterbook.ingest.files.statement_rows import LONGEST_REFERENCE
from meterbook.ingest.options import FileOptions
from meterbook.invoicing.documents import invoices
from meterbook.invoicing.documents.standalone import Amount, exact_money
from meterbook.payments import importing, payment, receivables
from meterbook.payments.importing import ImportedPayments
from meterbook.payments.matching import AHEAD
from meterbook.payments.payment import Payment
from meterbook.payments.position import CAUGHT_UP
from meterbook.payments.receivables import Receivable
from meterbook.payments.recording import Notice, Recorded, Recorder
from meterbook.storage import rows, schema


class Payments:
    """A payment is known by its invoice and its reference, so each of these is safe to repeat."""

    def __init__(self, log: Log) -> None:
        self._log = log

    def list(
        self,
        customer: str | None = None,
        *,
        invoice: str | None = None,
        after: int = 0,
    ) -> Sequence[Payment]:
        columns = schema.payments.c
        with self._log.database.read() as tx:
            wanted = [columns.id > after]
            if invoice is not None:
                first = receivables.find(tx, invoice, self._log.now()).first_number
                wanted.append((columns.applies_to == first) | (columns.source == first))
            return payment.load(tx, *wanted, customers=None if customer is None else [customer])

    def add(
        self, invoice: str, amount: Amount | None, reference: str, *, date: When | None = None
    ) -> Recorded:
        """With no amount, it is for all that is open."""
        return self._record(Recorder.pay, invoice, amount, reference, date, None)

    def import_file(
        self, path: FilePath, options: FileOptions = FileOptions(), *, dry_run: bool = False
    ) -> ImportedPayments:
        """Record a bank statement's payments. A row that is in doubt is listed, and left out."""
        return importing.import_file(self._log, path, options, dry_run)

    def refund(
        self,
        invoice: str,
        amount: Amount | None,
        reference: str,
        *,
        date: When | None = None,
        reason: str | None = None,
    ) -> Recorded:
        """Money that went back. With no amount, it is all that was owed to the customer."""
        return self._record(Recorder.refund, invoice, amount, reference, date, reason)

    def fail(
        self, invoice: str, reference: str, *, date: When | None = None, reason: str | None = None
    ) -> Recorded:
        """An attempt that failed. A payment that has this reference is taken back."""
        return self._record(
            lambda recorder, notice, _: recorder.fail(notice),
            invoice,
            None,
            reference,
            date,
            reason,
        )

    def apply(
        self,
        credit: str,
        invoice: str,
        amount: Amount | None = None,
        *,
        reference: str | None = None,
    ) -> Recorded:
        """Settle an invoice from a credit note, or from what was overpaid on another invoice."""

        def work(recorder: Recorder, notice: Notice, size: Decimal | None) -> Recorded:
            return recorder.apply(notice, credit, size)

        return self._record(work, invoice, amount, reference or f"credit from {credit}", None, None)

    def reverse(self, payment_id: int, reason: str) -> Recorded:
        """Take back one that was recorded by mistake."""
        reason = names.reason(reason)
        with self._log.database.write() as tx:
            found = rows.is_id(payment_id) and payment.load(tx, schema.payments.c.id == payment_id)
            if not found:
                raise NotFound(
                    f"there is no payment {payment_id}; `meterbook payments list` shows them"
                )
            return Recorder(self._log, tx).reverse(found[0], reason)

    def catch_up(
        self, through: When, reason: str, *, but_for: Collection[str] = ()
    ) -> Sequence[Recorded]:
        """Settle all that was issued before a time, and is not with a payment processor."""
        reason, until, now = names.reason(reason), instant_of(through), self._log.now()
        with self._log.database.read() as tx:
            spared = {receivables.find(tx, number, now).first_number for number in but_for}
            spared |= receivables.with_a_processor(tx)
            found = list(receivables.open_at(tx, until - MICROSECOND))
        recorded = []
        for first in (its.first_number for its in found if its.first_number not in spared):
            with self._log.database.write() as tx:
                owed, recorder = receivables.find(tx, first, now), Recorder(self._log, tx)
                notice = Notice(first, f"{CAUGHT_UP}{rfc3339(until)}", until - MICROSECOND, reason)
                if owed.open:
                    recorded.append(
                        (recorder.pay if owed.open > 0 else recorder.refund)(notice, None)
                    )
        return recorded

    def _record(
        self,
        work: Callable[[Recorder, Notice, Decimal | None], Recorded],
        number: str,
        amount: Amount | None,
        reference: str,
        date: When | None,
        reason: str | None,
    ) -> Recorded:
        reference = names.required(reference, "reference", LONGEST_REFERENCE)
        with self._log.database.write() as tx:
            heading = invoices.find_intact(tx, number).inputs.heading
            at = instant_of(date, ZoneInfo(heading.timezone)) if date else None
            if at and at > self._log.now() + AHEAD:
                raise Refused(Fields("date"), " must not be in the future")
            notice = Notice(number, reference, at, reason and names.reason(reason))
            size = None if amount is None else exact_money(amount, heading.currency)
            return work(Recorder(self._log, tx), notice, size)

    def standing_of(self, numbers: Collection[str]) -> Mapping[str, Receivable]:
        """For each of some documents, the receivable that it counts with."""
        with self._log.database.read() as tx:
            return receivables.by_number(tx, numbers, self._log.now())

    def replaced_among(self, numbers: Collection[str]) -> Collection[str]:
        """Those that have been reissued, so that another document counts in their place."""
        column = schema.documents.c.replaces
        with self._log.database.read() as tx:
            return {row.replaces for row in rows.among(tx, select(column), column, numbers)}

    def set_off_with(self, owed: Receivable) -> Sequence[Receivable]:
        """The credits that could settle a debt, or the debts that a credit could settle."""
        with self._log.database.read() as tx:
            theirs = receivables.still_open(tx, self._log.now(), owed.customer) if owed.open else []
        same = (its for its in theirs if its.currency == owed.currency)
        return [its for its in same if (its.open > 0) != (owed.open > 0)]

    def announce_overdue(self) -> int:
        """Tell webhooks of the invoices that have become overdue, as a server does by itself."""
        return receivables.announce_overdue(self._log)


def list_receivables(log: Log, customer: str | None, as_of: When | None) -> list[Receivable]:
    now = log.now()
    if customer is not None:
        check_known(log, customer)
    if as_of and instant_of(as_of) > now:
        raise Refused(Fields("as_of"), " must not be in the future")
    with log.database.read() as tx:
        if as_of:
            return list(receivables.open_at(tx, instant_of(as_of) - MICROSECOND, customer))
        return receivables.still_open(tx, now, customer)
