"""Whether the books have heard of a customer, by their terms or by their events."""

from meterbook.catalog import store
from meterbook.errors import NotFound, did_you_mean, quoted
from meterbook.log.chain import Log
from meterbook.log.events import current_view


def check_known(log: Log, customer: str) -> None:
    with log.database.read() as tx:
        stored = store.revisions(tx, [customer])
    if not (stored or current_view(log).streams([customer])):
        raise unknown(log, customer)


def unknown(log: Log, customer: str) -> NotFound:
    with log.database.read() as tx:
        hint = did_you_mean(customer, store.revisions(tx))
    return NotFound(f"there is no customer {quoted(customer)}{hint}")
