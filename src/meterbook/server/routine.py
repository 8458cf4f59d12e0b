"""The month's routine: what the server does by itself, and how often."""

from collections.abc import Callable
from datetime import timedelta

from msgspec import Struct

from meterbook import codec
from meterbook.billing.close import close
from meterbook.billing.horizon import Request
from meterbook.books import Books
from meterbook.monitor import notices
from meterbook.monitor.gauges import CloseSummary


class Task(Struct, frozen=True):
    name: str
    every: timedelta
    work: Callable[[Books], object]

    def __call__(self, books: Books) -> str:
        return codec.encode(self.work(books))


def _close(books: Books) -> CloseSummary:
    closing = close(books.log, Request(scheduled=True))
    notices.announce_waiting(books.log, closing)
    return CloseSummary(len(closing.issued), len(closing.blocked))


def _spend(books: Books) -> int:
    return notices.announce_spend(books.log)


def _reconcile(books: Books) -> int:
    return len(books.reconcile().diffs)


# Each lane has a process of its own, so that a long check delays no invoice.
LANES = [
    [
        Task("close", timedelta(seconds=15), _close),
        Task("spend", timedelta(seconds=30), _spend),
    ],
    [
        Task("refresh", timedelta(minutes=1), Books.refresh),
        Task("compact", timedelta(minutes=2), Books.compact),
    ],
    [
        Task("alerts", timedelta(minutes=5), Books.alerts),
        Task("unbilled", timedelta(minutes=15), Books.unbilled),
        Task("reconcile", timedelta(days=1), _reconcile),
    ],
]
