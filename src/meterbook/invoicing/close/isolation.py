"""Keeps an error in one customer's account from stopping work on all the others."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from meterbook.accounts import account_store
from meterbook.core.errors import Damaged, DamagedRecord, MeterbookError, NoRoom, Unavailable
from meterbook.events.store.chain import Log
from meterbook.invoicing.close.blocks import Blocked
from meterbook.invoicing.snapshot import VersionConflict

T = TypeVar("T")

_LONGEST_REASON = 500
_logger = logging.getLogger("meterbook")


def isolated(
    log: Log, customers: Collection[str] | None, work: Callable[[Collection[str] | None], T]
) -> tuple[T, list[Blocked]]:
    """The work for those of the customers for whom it succeeds, and the others as blocked.

    It must only read, since it is tried on ever smaller groups to find who makes it fail.
    """
    try:
        return work(customers), []
    except Exception as error:
        if not may_be_one_accounts(error):
            raise
    work(())  # if this fails too, the fault is in no account
    with log.database.read() as tx:
        names = account_store.page_of_ids(tx, "", None) if customers is None else sorted(customers)
    failed = list(_failing(log, names, work))
    return work(set(names).difference(blocked.customer for blocked in failed)), failed


def _failing(
    log: Log, names: Sequence[str], work: Callable[[Collection[str]], object]
) -> Iterator[Blocked]:
    for half in filter(None, halves(names)):
        try:
            work(set(half))
            continue
        except Exception as error:
            if not may_be_one_accounts(error):
                raise
            if len(half) == 1:
                yield blocked_by(log, half[0], error)
                continue
        yield from _failing(log, half, work)


def halves(items: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
    return items[: len(items) // 2], items[len(items) // 2 :]


def may_be_one_accounts(error: Exception) -> bool:
    """An outage is nobody's fault, and neither is damage to the log that all customers share."""
    is_shared = isinstance(error, VersionConflict | Unavailable | Damaged | OSError)
    return not is_shared or isinstance(error, NoRoom | DamagedRecord)


def blocked_by(log: Log, customer: str, error: Exception) -> Blocked:
    reason, start = str(error), None
    if not isinstance(error, MeterbookError):
        _logger.error("an account could not be worked out", exc_info=error)
        reason = f"working out this account failed, with {type(error).__name__}: {error}"
    with suppress(DamagedRecord), log.database.read() as tx:
        held = (
            subscription
            for account in account_store.load_accounts(tx, [customer]).values()
            for subscription in account.subscriptions
        )
        start = min(
            (subscription.open_span.start for subscription in held if not subscription.finished),
            default=None,
        )
    return Blocked(customer, start, reason[:_LONGEST_REASON])
