"""A close for one customer that issues exactly what a person has just looked at, or nothing."""

from meterbook.core.errors import Refused
from meterbook.events.known import check_known
from meterbook.events.store.chain import Log
from meterbook.invoicing.close import previews
from meterbook.invoicing.close.cutoff import CloseOptions
from meterbook.invoicing.close.run import Closing, close


def due(log: Log, customer: str | None) -> Closing:
    """What a close would do now. It is not remembered, so no other close is held to it."""
    if customer is None:
        return close(log, CloseOptions(dry_run=True))
    check_known(log, customer)
    return close(log, CloseOptions(dry_run=True, customers=[customer]))


def issue(log: Log, customer: str, reviewed: str) -> Closing:
    """`reviewed` is `previews.checksum_of` the documents that were due."""
    check_known(log, customer)
    closing = close(log, CloseOptions(customers=[customer]), reviewed)
    is_changed = any(blocked.reason == previews.CHANGED for blocked in closing.blocked)
    if is_changed and not (closing.issued or closing.statements):
        raise Refused(previews.CHANGED)
    return closing
