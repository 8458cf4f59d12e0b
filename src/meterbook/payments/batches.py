"""Records many new payments in one transaction, and works out each invoice only once for them."""

from collections.abc import Mapping, Sequence

from meterbook.core.decimals import plain
from meterbook.core.money import Currency
from meterbook.ledger import journal
from meterbook.payments import payment, receivables
from meterbook.payments.matching import NewPayment
from meterbook.payments.payment import Payment
from meterbook.payments.position import IMPORTED
from meterbook.payments.receivables import Receivable
from meterbook.payments.recording import Recorder
from meterbook.storage import rows
from meterbook.storage.schema import payments


class BatchRecorder(Recorder):
    def pay_all(
        self, wanted: Sequence[NewPayment], before: Mapping[str, Receivable], file: str
    ) -> None:
        """The caller has seen, in this transaction, that none is a repeat."""
        log, tx, now = self._log, self._tx, self._now
        numbers = {its.first_number for its in wanted}
        made = []
        for key, its in enumerate(wanted, rows.next_id(tx, payments)):
            owed = before[its.first_number]
            new = Payment(
                id=key,
                kind="payment",
                customer=owed.customer,
                invoice=owed.number,
                applies_to=owed.first_number,
                currency=owed.currency,
                amount=Currency.of(owed.currency).round(its.amount),
                reference=its.reference,
                paid_at=min(its.at or now, now),
                recorded_at=now,
                reason=f"{IMPORTED}{file}, row {its.row}",
            )
            summary = f"payment {new.id}: {plain(new.amount)} {new.currency} on {new.invoice}"
            log.decide(tx, payment.RECORDING, summary, new.reason, payment=new)
            payment.save(tx, new)
            made.append(new)
        journal.book(tx, [entry for new in made for entry in new.entries()])
        receivables.refresh(tx, numbers, now)
        for number, last in {new.applies_to: new for new in made}.items():
            self._follow_up(before[number], last)
