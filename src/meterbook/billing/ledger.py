"""The double-entry ledger. Its entries are written with each document, and never change."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import Connection, select

from meterbook import decimals
from meterbook.billing.documents import Basis, Invoice, Posting
from meterbook.billing.locks import Locks, load_locks
from meterbook.decimals import ZERO, minus, plain
from meterbook.pricing.months import added
from meterbook.storage import rows
from meterbook.storage.schema import entries

Account = Literal["receivable", "revenue", "tax"]


class Entry(Struct, frozen=True, kw_only=True):
    document: str
    booked_at: datetime
    customer: str
    subscription_id: int
    account: Account
    currency: str
    amount: Decimal  # a debit; negative for a credit
    period_start: datetime
    period_end: datetime
    adjustment_for_period: datetime | None = None
    # On revenue: the month of the usage, and the month that recognizes it. They differ in a
    # catch-up, which is revenue for a month that was already locked.
    usage_month: str | None = None
    month: str | None = None

    @property
    def debit(self) -> Decimal | None:
        return self.amount if self.amount >= 0 else None

    @property
    def credit(self) -> Decimal | None:
        return self.amount.copy_abs() if self.amount < 0 else None

    @property
    def label(self) -> str:
        if self.month != self.usage_month:
            return f"catch-up in {self.month} for {self.usage_month}"
        kind = "adjustment" if self.adjustment_for_period else "usage"
        return f"{kind} for {self.month}" if self.month else ""


def entries_of(
    subscription_id: int, basis: Basis, invoice: Invoice, locks: Locks
) -> Iterator[Entry]:
    shared: dict[str, Any] = {
        "document": invoice.number,
        "booked_at": invoice.issued_at,
        "customer": invoice.customer,
        "subscription_id": subscription_id,
        "currency": invoice.currency,
    }
    own: dict[str, Any] = {"period_start": invoice.period_start, "period_end": invoice.period_end}
    yield Entry(**shared | own, account="receivable", amount=invoice.total)
    for posting in basis.postings:
        period = posting.terms.period
        for usage_month, month, amount in _recognized(posting, subscription_id, locks):
            yield Entry(
                **shared,
                account="revenue",
                amount=minus(ZERO, amount),
                period_start=period.start,
                period_end=period.end,
                adjustment_for_period=None if posting.billed is None else period.start,
                usage_month=usage_month,
                month=month,
            )
    if invoice.tax:
        yield Entry(**shared | own, account="tax", amount=minus(ZERO, invoice.tax))


def _recognized(
    posting: Posting, subscription_id: int, locks: Locks
) -> Iterator[tuple[str, str, Decimal]]:
    """Each month of usage, with a month that recognizes it, and the amount."""
    terms = posting.terms
    if posting.billed is not None:
        for month, amount in added(posting.billed_months, posting.months).items():
            yield month, locks.recognizing(month), amount
        return
    for month, whole in posting.months.items():
        parts = locks.first_invoiced(
            terms.customer, subscription_id, terms.period.start, month, whole
        )
        yield from ((month, recognizing, amount) for recognizing, amount in parts if amount)


def book(tx: Connection, issued: Sequence[tuple[int, Basis, Invoice]], seq: int) -> None:
    if issued:
        in_force = Locks(load_locks(tx), seq)
        made = (entry for one in issued for entry in entries_of(*one, in_force))
        rows.add_numbered(
            tx, entries, [asdict(one) | {"amount": plain(one.amount)} for one in made]
        )


def booked(tx: Connection, *conditions: Any) -> Iterator[Entry]:
    columns = [entries.c[name] for name in Entry.__struct_fields__]
    query = select(*columns).where(*conditions).order_by(entries.c.id)
    for row in tx.execute(query.execution_options(yield_per=5_000)).mappings():
        yield Entry(**{**row, "amount": decimals.parse(row["amount"]) or ZERO})
