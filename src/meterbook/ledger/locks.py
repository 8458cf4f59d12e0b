"""Locked months: where revenue for a month is recognized once that month has been reported."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from decimal import Decimal

from msgspec import Struct
from sqlalchemy import Connection, select

from meterbook.core import codec
from meterbook.core.decimals import ZERO, minus, summed
from meterbook.core.periods import month_after
from meterbook.rating.months import Months
from meterbook.storage.schema import decisions

LOCK = "ledger.lock"


class Accrual(Struct, frozen=True):
    """What a period that was still open had earned in a month, when that month was locked."""

    customer: str
    subscription_id: int | None  # None for a default subscription with no invoice yet
    period_start: datetime
    currency: str
    month: str
    amount: Decimal


class Lock(Struct, frozen=True):
    month: str
    accruals: Sequence[Accrual]
    # Whether the month was reported with its fees in advance released. In format 0001 none was.
    with_releases: bool = False


def load_locks(tx: Connection) -> dict[int, Lock]:
    """By seq."""
    query = select(decisions.c.seq, decisions.c.detail).where(decisions.c.kind == LOCK)
    return {seq: codec.decode(detail, Lock) for seq, detail in tx.execute(query)}


class Locks:
    def __init__(self, locks: dict[int, Lock], cut: int) -> None:
        in_force = [lock for seq, lock in locks.items() if seq <= cut]
        self.through = max((lock.month for lock in in_force), default="")
        without = max((lock.month for lock in in_force if not lock.with_releases), default="")
        self.releasing_from = without and month_after(without)
        self.accruals = [accrual for lock in in_force for accrual in lock.accruals]
        self._kept = defaultdict[tuple[str, int | None, datetime], Months](dict)
        for its in self.accruals:
            self._kept[its.customer, its.subscription_id, its.period_start][its.month] = its.amount

    def recognizing(self, usage_month: str) -> str:
        return usage_month if usage_month > self.through else month_after(self.through)

    def first_invoiced(
        self, customer: str, subscription_id: int, start: datetime, months: Months
    ) -> Iterator[tuple[str, str, Decimal]]:
        """Each month of usage, with a month that recognizes it, and the amount.

        A locked month keeps what it had accrued; the rest catches up.
        """
        kept = summed(*(self._kept.get((customer, n, start), {}) for n in (subscription_id, None)))
        # Entries of format 0001 leave out a locked month that turned out to earn nothing.
        gone = {month: ZERO for month in kept if month >= self.releasing_from}
        for month, whole in summed(months, gone).items():
            if accrued := kept.get(month, ZERO):
                yield month, month, accrued
            if rest := minus(whole, accrued):
                yield month, self.recognizing(month), rest
