"""The month's routine: what the server does by itself, and how often."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any

from msgspec import Struct

from meterbook.audit.reconcile import reconcile
from meterbook.books import Books
from meterbook.core import codec
from meterbook.integrations.payments.sync import has_key
from meterbook.invoicing.close.cutoff import CloseOptions
from meterbook.invoicing.close.run import close
from meterbook.monitoring import figures
from meterbook.monitoring.alerts import notices
from meterbook.monitoring.figures import ScheduledReport
from meterbook.retention.pruning import has_retention


class Task(Struct, frozen=True):
    name: str
    every: timedelta
    work: Callable[[Books], object]

    def __call__(self, books: Books) -> str:
        return codec.encode(self.work(books))


def _close(books: Books) -> int:
    closing = close(books.log, CloseOptions(scheduled=True))
    notices.announce_waiting(books.log, closing)
    if closing.issued:
        figures.hasten_after_close(books.log)
    return len(closing.issued)


def _announce_overdue(books: Books) -> int:
    return books.payments.announce_overdue()


def _sync(books: Books) -> int:
    return books.sync.keep_up()


def _prune(books: Books) -> int:
    return books.prune().events if has_retention(books.log) else 0


def _reconcile(books: Books) -> int:
    downstream = books.sync.compared(after_a_run=True)
    return len(reconcile(books.log, None, downstream=downstream, scheduled=True).diffs)


def _work_out(report: ScheduledReport[Any], books: Books) -> object:
    return report.afresh(books.log)


def _keeping(report: ScheduledReport[Any], every: timedelta) -> Task:
    return Task(report.name, every, partial(_work_out, report))


# Each lane has a process of its own, so that a long check delays no invoice.
LANES = [
    [
        Task("close", timedelta(seconds=15), _close),
        Task("overdue", timedelta(minutes=1), _announce_overdue),
        _keeping(figures.OUTLOOK, timedelta(minutes=1)),
    ],
    [
        Task("refresh", timedelta(minutes=1), Books.refresh),
        Task("compact", timedelta(minutes=2), Books.compact),
        Task("prune", timedelta(days=1), _prune),
        _keeping(figures.SPEND, timedelta(minutes=5)),
    ],
    [
        Task("alerts", timedelta(minutes=5), Books.alerts),
        _keeping(figures.UNBILLED, timedelta(minutes=15)),
        _keeping(figures.LATENESS, timedelta(hours=1)),
        _keeping(figures.REVENUE, timedelta(hours=1)),
        _keeping(figures.POLICIES, timedelta(days=1)),
        Task("reconcile", timedelta(days=1), _reconcile),
    ],
]


def lanes(settings: Mapping[str, str]) -> list[list[Task]]:
    """A server without a payment processor's key leaves the sending to one that has it."""
    sending = [Task("sync", timedelta(minutes=1), _sync)]
    return [*LANES, sending] if has_key(settings) else LANES
