"""Reports on the whole books, for pages and metrics that must not wait for a scan.

The scheduler keeps a copy of each. Small books are simply read afresh.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import partial
from typing import Any, Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.core import codec
from meterbook.core.decimals import ZERO, total
from meterbook.core.errors import Refused
from meterbook.events.store import chain
from meterbook.events.store.chain import Log
from meterbook.invoicing.close.blocks import Blocked
from meterbook.invoicing.close.cutoff import CloseOptions
from meterbook.invoicing.close.run import close
from meterbook.invoicing.spend import in_open_periods
from meterbook.invoicing.unbilled.entries import Unbilled
from meterbook.invoicing.unbilled.report import unbilled
from meterbook.ledger.revenue import MonthRevenue, revenue
from meterbook.monitoring import leases
from meterbook.monitoring.lateness.report import Lateness, lateness
from meterbook.monitoring.lateness.strategies import Outcome, simulate_grace
from meterbook.storage import rows, schema

T = TypeVar("T")

# Books within all of these are small.
SMALL = {"events": 50_000, "customers": 200, "documents": 2_000}
_LARGEST_SPENDERS = 8


class Figure(Struct, Generic[T], frozen=True):
    value: T
    at: datetime
    kept: bool = True  # False if it was worked out just now
    next_document: int = 0  # the id that the next one would then have had
    is_outdated: bool = False  # documents have been issued since


@dataclass(frozen=True)
class ScheduledReport(Generic[T]):
    name: str
    kind: Any
    work_out: Callable[[Log], T]
    is_quick: bool = False  # enough so that a page can wait for it, when the copy is outdated

    def afresh(self, log: Log) -> Figure[T]:
        with log.database.read() as tx:
            at, next_document = log.now(), rows.next_id(tx, schema.documents)
        return Figure(self.work_out(log), at, next_document=next_document)

    def stored(self, tx: Connection) -> Figure[T] | None:
        kept, figure = leases.result_of(tx, self.name), Figure.__class_getitem__(self.kind)  # type: ignore[attr-defined]
        return codec.decode(kept, figure) if kept else None

    def read(self, log: Log) -> Figure[T] | None:
        """None if the scheduler has yet to make it."""
        with log.database.read() as tx:
            if not _is_small(tx):
                kept = self.stored(tx)
                if kept is None or kept.next_document == rows.next_id(tx, schema.documents):
                    return kept
                if not self.is_quick:
                    return replace(kept, is_outdated=True)
        return Figure(self.work_out(log), log.now(), kept=False)


def _is_small(tx: Connection) -> bool:
    return chain.head_of(tx).events <= SMALL["events"] and all(
        rows.count(tx, table) <= SMALL[table.name] for table in (schema.customers, schema.documents)
    )


class Outlook(Struct, frozen=True):
    """What a close would do now, and which period is the next to wait."""

    ready: int
    blocked: list[Blocked]
    period: str | None
    period_end: datetime | None
    closes_at: datetime | None


def _outlook(log: Log) -> Outlook:
    found = close(log, CloseOptions(dry_run=True))
    return Outlook(
        len(found.issued), found.blocked, found.next_period, found.next_period_end, found.next_close
    )


class Spend(Struct, frozen=True):
    """In open periods, in one currency, before tax."""

    currency: str
    total: Decimal
    customers: int
    largest: list[tuple[str, Decimal]]


def _spend(log: Log) -> list[Spend]:
    spent: dict[str, dict[str, Decimal]] = defaultdict(dict)
    for period in in_open_periods(log, None):
        theirs = spent[period.currency or ""]
        theirs[period.customer] = total([period.spend or ZERO], theirs.get(period.customer, ZERO))
    return [
        Spend(
            code,
            total(spends.values()),
            len(spends),
            sorted(spends.items(), key=lambda pair: pair[1], reverse=True)[:_LARGEST_SPENDERS],
        )
        for code, spends in sorted(spent.items())
    ]


def hasten_after_close(log: Log) -> None:
    """These describe what has yet to be billed, which a close changes."""
    for report in (OUTLOOK, SPEND, UNBILLED):
        leases.hasten(log.database, report.name)


def _policies(log: Log) -> list[Outcome]:
    try:
        return simulate_grace(log, ())
    except Refused:  # there is no history to replay yet
        return []


OUTLOOK = ScheduledReport("outlook", Outlook, _outlook, is_quick=True)
SPEND = ScheduledReport("spend", list[Spend], _spend)
UNBILLED = ScheduledReport("unbilled", list[Unbilled], unbilled)
LATENESS = ScheduledReport(
    "lateness", Lateness, partial(lateness, customer=None, start=None, end=None)
)
REVENUE = ScheduledReport("revenue", list[MonthRevenue], partial(revenue, as_of=None))
POLICIES = ScheduledReport("policies", list[Outcome], _policies)
NAMES = [
    scheduled_report.name
    for scheduled_report in (OUTLOOK, SPEND, UNBILLED, LATENESS, REVENUE, POLICIES)
]
