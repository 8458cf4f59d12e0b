"""Whether the books have heard of a customer, by their terms or by their events."""

from meterbook.accounts import account_store
from meterbook.core.errors import NotFound, did_you_mean, quoted
from meterbook.events.corrections import current_view
from meterbook.events.store.chain import Log


def check_known(log: Log, customer: str) -> None:
    with log.database.read() as tx:
        stored = account_store.revisions(tx, [customer])
    if not (stored or current_view(log).streams([customer])):
        raise unknown(log, customer)


def unknown(log: Log, customer: str) -> NotFound:
    with log.database.read() as tx:
        hint = did_you_mean(customer, account_store.revisions(tx))
    return NotFound(f"there is no customer {quoted(customer)}{hint}")
