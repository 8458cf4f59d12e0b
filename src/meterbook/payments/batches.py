"""Records many new payments in one transaction, and works out each invoice only once for them."""

from collections.abc import Mapping, Sequence

from meterbook.payments import receivables
from meterbook.payments.matching import NewPayment
from meterbook.payments.position import IMPORTED
from meterbook.payments.receivables import Receivable
from meterbook.payments.recording import Notice, Recorder


class BatchRecorder(Recorder):
    def pay_all(
        self, wanted: Sequence[NewPayment], before: Mapping[str, Receivable], file: str
    ) -> None:
        """The caller has seen, in this transaction, that none is a repeat."""
        last = {}
        for its in wanted:
            notice = Notice(
                its.first_number, its.reference, its.at, f"{IMPORTED}{file}, row {its.row}"
            )
            last[its.first_number] = self._store(
                before[its.first_number], "payment", notice, its.amount
            )
        receivables.refresh(self._tx, last, self._now)
        for number, new in last.items():
            self._follow_up(before[number], new)
