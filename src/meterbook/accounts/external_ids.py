"""What other systems call each customer."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, exists, select, update

from meterbook.accounts import account_store
from meterbook.accounts.account import Account, Customer
from meterbook.catalog import catalog_store
from meterbook.catalog.section import key_path
from meterbook.core.errors import quoted
from meterbook.storage import rows
from meterbook.storage.prepared import Prepared
from meterbook.storage.schema import external_ids, streams

_ANY_SYSTEM = ""  # for ids that are given as a list
# These systems' calls are served, so each of their ids must name one customer.
SENDERS = ("stripe", "openmeter", "lago", "orb", "metronome")
_EVERY = select(external_ids)
_ANY = Prepared(select(_EVERY.exists()))
_CURRENT = _EVERY.where(external_ids.c.current)
_WITH_EVENTS = _CURRENT.where(exists().where(streams.c.customer == external_ids.c.id))


def _claims(customer: Customer) -> set[tuple[str, str]]:
    if isinstance(ids := customer.external_ids, dict):
        return {(external_id, system) for system, external_id in ids.items()}
    return {(external_id, _ANY_SYSTEM) for external_id in ids}


def problems(
    tx: Connection, stored: Mapping[str, Account], edited: Mapping[str, Account]
) -> Iterator[str]:
    """Only what an edit adds is looked at, so that a clash in stored books stops no other edit."""
    had = {name: _claims(stored[name].customer) if name in stored else set() for name in edited}
    has = {name: _claims(account.customer) for name, account in edited.items()}
    new = {name for name in edited if name not in stored or not has_own_terms(stored[name])}
    wanted = {external_id for name in edited for external_id, _ in has[name] - had[name]}
    found = rows.among(tx, _CURRENT, external_ids.c.id, wanted | new)
    claims = {(row.id, row.system, row.customer) for row in found if row.customer not in edited}
    claims |= {(*claim, name) for name, its in has.items() for claim in its}
    accounts = account_store.load_accounts(tx, wanted) | dict(edited)
    by_id = defaultdict(list)
    for external_id, system, owner in sorted(claims):
        by_id[external_id].append((system, owner))
    for name, account in edited.items():
        path = key_path("customers", name)
        for external_id, system in sorted(has[name] - had[name]):
            rivals = [owner for its, owner in by_id[external_id] if its == system and owner != name]
            if (
                external_id != name
                and external_id in accounts
                and has_own_terms(accounts[external_id])
            ):
                yield f"{path}.external_ids: {quoted(external_id)} is another customer's own id"
            elif rivals and system in (*SENDERS, _ANY_SYSTEM):
                yield f"{path}.external_ids: {quoted(external_id)} already stands for {rivals[0]}"
        # Where the edit also adds the link, it has been reported from that side.
        owners = [
            owner
            for system, owner in by_id[name]
            if owner != name and (owner not in edited or (name, system) in had[owner])
        ]
        if owners and name in new and has_own_terms(account):
            yield f"{path}: {quoted(name)} is an external id of {owners[0]}"


def has_own_terms(account: Account) -> bool:
    """False for a name that only events gave, and that only the default subscription serves."""
    return not account.is_by_default or account.customer != Customer(account.customer.id)


def save(tx: Connection, changed: Sequence[Customer]) -> None:
    for part in rows.in_parts([customer.id for customer in changed]):
        tx.execute(
            update(external_ids).where(external_ids.c.customer.in_(part)), {"current": False}
        )
    claimed = [
        {"id": name, "system": system, "customer": customer.id, "current": True}
        for customer in changed
        for name, system in _claims(customer)
    ]
    rows.put(tx, external_ids, claimed)


class Directory:
    """Whose events are whose, for some names that events give."""

    def __init__(self, tx: Connection, names: Collection[str]) -> None:
        self._links: dict[str, list[Any]] = defaultdict(list)
        self._aliases: dict[str, set[str]] = defaultdict(set)
        columns = external_ids.c
        names = names if _ANY.scalar(tx) else ()  # each commit asks, and most books have none
        for row in rows.among(tx, _EVERY, columns.id, names):
            self._links[row.id].append(row)
        owners = {*names, *(row.customer for its in self._links.values() for row in its)}
        used = list(rows.among(tx, _WITH_EVENTS, columns.customer, owners))
        accounts = account_store.load_accounts(tx, {*self._links, *(row.id for row in used)})
        self._customers = {name for name, account in accounts.items() if has_own_terms(account)}
        # Those whose earlier events have a subscription, and so are billed where they are.
        has_default = used and catalog_store.current_catalog(tx).default_subscription
        self._billed = {row.id for row in used if has_default or row.id in accounts}
        for row in used:
            if row.id not in self._customers:
                self._aliases[row.customer].add(row.id)

    def __bool__(self) -> bool:
        return bool(self._links or self._aliases)

    def is_linked(self, name: str) -> bool:
        """Whether it is an external id, or ever was."""
        return name in self._links

    def has_own_terms(self, name: str) -> bool:
        return name in self._customers

    def owners(self, name: str, vendor: str | None) -> list[str]:
        """The customers whom a name could mean. The vendor's id comes first, and then one's own."""
        links = [row for row in self._links.get(name, ()) if row.current]
        if by_vendor := [row.customer for row in links if row.system == vendor]:
            return by_vendor
        if not links or name in self._customers:
            return [name]
        return sorted({row.customer for row in links})

    def earlier_owners(self, name: str, owner: str) -> list[str]:
        """The other names that an event of this owner may have been stored under, before a link."""
        former = {row.customer for row in self._links.get(name, ()) if not row.current}
        aliases = self._aliases.get(owner, set())
        aliases = aliases & self._billed if name == owner else aliases
        return sorted({name, *former, *aliases} - {owner})


def linked(tx: Connection, names: Collection[str] | None) -> frozenset[str]:
    """Those of the names, or of all, that have events and now stand for another customer."""
    query = _WITH_EVENTS.where(external_ids.c.id != external_ids.c.customer)
    found = tx.execute(query) if names is None else rows.among(tx, query, external_ids.c.id, names)
    return frozenset(row.id for row in found)


def ever_of(tx: Connection, customers: Collection[str]) -> set[str]:
    """The ids that they have, or have had."""
    return {row.id for row in rows.among(tx, _EVERY, external_ids.c.customer, customers)}


def claimed_by(customers: Iterable[Customer]) -> frozenset[str]:
    return frozenset(name for customer in customers for name, _ in _claims(customer))


def out_of_step(tx: Connection) -> list[str]:
    """The ids that do not stand for the customers who have them."""
    stored = {(row.id, row.system, row.customer) for row in tx.execute(_CURRENT)}
    customers = account_store.page_of_customers(tx, "", None)
    claimed = {(*claim, customer.id) for customer in customers for claim in _claims(customer)}
    return [f"the external id {name} of {owner}" for name, _, owner in sorted(stored ^ claimed)]


def listed(tx: Connection) -> set[str]:
    return {row.id for row in tx.execute(_CURRENT)}
