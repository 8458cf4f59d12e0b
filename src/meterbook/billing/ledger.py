"""The double-entry ledger. Its entries are written with each document, and never change."""

import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import Connection, select

from meterbook import codec, decimals, names
from meterbook.billing.documents import Basis, Invoice
from meterbook.decimals import ZERO, minus, plain
from meterbook.errors import Refused, quoted
from meterbook.instants import FOREVER, When, instant_of
from meterbook.log.chain import Log
from meterbook.periods import month_after, month_of
from meterbook.pricing.months import added
from meterbook.storage import rows
from meterbook.storage.schema import decisions, entries

_LOCK = "ledger.lock"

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
    subscription_id: int, basis: Basis, invoice: Invoice, locked: str | None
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
        for month, amount in added(posting.billed_months, posting.months).items():
            yield Entry(
                **shared,
                account="revenue",
                amount=minus(ZERO, amount),
                period_start=period.start,
                period_end=period.end,
                adjustment_for_period=None if posting.billed is None else period.start,
                usage_month=month,
                month=recognizing(month, locked),
            )
    if invoice.tax:
        yield Entry(**shared | own, account="tax", amount=minus(ZERO, invoice.tax))


def recognizing(usage_month: str, locked: str | None) -> str:
    return max(usage_month, month_after(locked)) if locked else usage_month


def book(tx: Connection, issued: Sequence[tuple[int, Basis, Invoice]]) -> None:
    locked = locked_through(tx) if issued else None
    made = (entry for one in issued for entry in entries_of(*one, locked))
    rows.add_numbered(tx, entries, [asdict(one) | {"amount": plain(one.amount)} for one in made])


def locks(tx: Connection, as_of: datetime = FOREVER) -> list[str]:
    query = select(decisions.c.detail).where(decisions.c.kind == _LOCK, decisions.c.at <= as_of)
    return [codec.decode(detail, dict)["month"] for detail in tx.scalars(query)]


def locked_through(tx: Connection, as_of: datetime = FOREVER) -> str | None:
    return max(locks(tx, as_of), default=None)


def booked(tx: Connection, *conditions: Any) -> Iterator[Entry]:
    columns = [entries.c[name] for name in Entry.__struct_fields__]
    query = select(*columns).where(*conditions).order_by(entries.c.id)
    for row in tx.execute(query.execution_options(yield_per=5_000)).mappings():
        yield Entry(**{**row, "amount": decimals.parse(row["amount"]) or ZERO})


class Ledger:
    def __init__(self, log: Log) -> None:
        self._log = log

    def journal(self, start: When | None = None, end: When | None = None) -> Sequence[Entry]:
        """The entries that were booked from `start` up to `end`."""
        within = [entries.c.booked_at >= instant_of(start)] if start else []
        within += [entries.c.booked_at < instant_of(end)] if end else []
        with self._log.database.read() as tx:
            return list(booked(tx, *within))

    def lock(self, month: str, reason: str) -> None:
        """Fix the revenue of a month and all before it. Later changes go to the month after."""
        reason = names.reason(reason)
        if not re.fullmatch(r"20[0-9]{2}-(0[1-9]|1[0-2])", month):
            raise Refused(f"{quoted(month)} is not a month; write one like 2026-03")
        with self._log.database.write() as tx:
            if month >= month_of(self._log.now(), UTC):
                raise Refused(f"{month} has not ended")
            if month <= (locked := locked_through(tx) or ""):
                raise Refused(f"revenue is already locked through {locked}")
            self._log.decide(tx, _LOCK, f"locked revenue through {month}", reason, month=month)
