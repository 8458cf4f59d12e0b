"""Whether applying a catalog would take back what a command or the API has changed since."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from sqlalchemy import Connection, select

from meterbook.accounts.account import Account
from meterbook.accounts.reading import customer_table, subscription_table
from meterbook.catalog.section import key_path
from meterbook.core import codec
from meterbook.core.instants import rfc3339
from meterbook.storage import rows
from meterbook.storage.schema import listings

_ERASED = "erased"  # no fact is this, since it is not JSON


def _facts(account: Account) -> dict[str, str]:
    details = customer_table(account.customer)
    for table in details.pop("commitments", ()):
        details |= {f"commitments[{table['name']}].{key}": value for key, value in table.items()}
    facts = {key: codec.encode(value) for key, value in details.items()}
    for subscription in (
        subscription for subscription in account.subscriptions if not subscription.default_start
    ):
        table = subscription_table(subscription, account.customer.zone)
        which = f"subscriptions[{subscription.plan} from {rfc3339(subscription.start)}]"
        facts |= {f"{which}.{key}": codec.encode(value) for key, value in table.items()}
    return facts


def remember(tx: Connection, listed: Iterable[Account]) -> None:
    """As an apply leaves them."""
    kept = [
        {"customer": account.customer.id, "body": codec.encode(_facts(account))}
        for account in listed
    ]
    rows.put(tx, listings, kept)


def erase(tx: Connection, customer: str, keys: Collection[str]) -> None:
    """So that a catalog file that still has these details cannot bring them back unnoticed."""
    if body := tx.scalar(select(listings.c.body).where(listings.c.customer == customer)):
        facts = codec.decode(body, dict[str, str])
        facts |= dict.fromkeys(facts.keys() & set(keys), _ERASED)
        rows.put(tx, listings, [{"customer": customer, "body": codec.encode(facts)}])


def undone(
    tx: Connection, stored: Mapping[str, Account], edited: Mapping[str, Account]
) -> Iterator[str]:
    """What the file would put back as it was, though nobody has edited that in the file."""
    found = rows.among(tx, select(listings), listings.c.customer, edited)
    applied = {row.customer: codec.decode(row.body, dict) for row in found}
    for name in sorted(edited.keys() & stored.keys()):
        then, now, new = applied.get(name, {}), _facts(stored[name]), _facts(edited[name])
        for key in sorted(now | new):
            if then.get(key) == _ERASED and key in new and key not in now:
                yield f"{key_path('customers', name)}.{key}, which has been erased"
            elif now.get(key) != then.get(key) == new.get(key):
                yield f"{key_path('customers', name)}.{key}, which is now {now.get(key, 'unset')}"
