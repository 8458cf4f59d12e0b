"""What other systems call each customer."""

from collections.abc import Collection, Iterator, Sequence

from sqlalchemy import Connection, select, update

from meterbook.catalog import store
from meterbook.catalog.account import Customer
from meterbook.catalog.section import key_path
from meterbook.errors import quoted
from meterbook.storage import rows
from meterbook.storage.schema import external_ids

_ANY_SYSTEM = ""  # for ids that are given as a list
# Events arrive under these systems' ids, so each of them must name one customer.
SENDERS = ("stripe", "openmeter", "lago", "orb", "metronome")
_CURRENT = select(external_ids).where(external_ids.c.current)


def _claims(customer: Customer) -> set[tuple[str, str]]:
    if isinstance(ids := customer.external_ids, dict):
        return {(one, system) for system, one in ids.items()}
    return {(one, _ANY_SYSTEM) for one in ids}


def problems(tx: Connection, changed: Sequence[Customer]) -> Iterator[str]:
    names = {one.id for one in changed}
    wanted = {name for one in changed for name, _ in _claims(one)}
    stored = rows.among(tx, _CURRENT, external_ids.c.id, wanted)
    owners = {(row.id, row.system): row.customer for row in stored if row.customer not in names}
    for one in changed:
        for claim in sorted(_claims(one)):
            owner = owners.setdefault(claim, one.id)
            if owner != one.id and claim[1] in (*SENDERS, _ANY_SYSTEM):
                path = key_path("customers", one.id)
                yield f"{path}.external_ids: {quoted(claim[0])} already stands for {owner}"


def save(tx: Connection, changed: Sequence[Customer]) -> None:
    for part in rows.in_parts([one.id for one in changed]):
        tx.execute(
            update(external_ids).where(external_ids.c.customer.in_(part)), {"current": False}
        )
    claimed = [
        {"id": name, "system": system, "customer": one.id, "current": True}
        for one in changed
        for name, system in _claims(one)
    ]
    rows.put(tx, external_ids, claimed)


def customers_called(tx: Connection, system: str, names: Collection[str]) -> dict[str, str]:
    """The customer that each name stands for, where it is not simply their own id."""
    query = _CURRENT.where(external_ids.c.system.in_([system, _ANY_SYSTEM]))
    found = list(rows.among(tx, query, external_ids.c.id, names))
    listed = {row.id: row.customer for row in found if row.system == _ANY_SYSTEM}
    own = store.revisions(tx, listed)
    named = {row.id: row.customer for row in found if row.system == system}
    return {name: customer for name, customer in listed.items() if name not in own} | named


def once_called(tx: Connection, system: str, names: Collection[str]) -> list[tuple[str, str]]:
    """Each name, with a customer that it no longer stands for."""
    columns = external_ids.c
    query = select(external_ids).where(columns.system.in_([system, _ANY_SYSTEM]), ~columns.current)
    return [(row.id, row.customer) for row in rows.among(tx, query, columns.id, names)]


def out_of_step(tx: Connection) -> list[str]:
    """The ids that do not stand for the customers who have them."""
    listed = {(row.id, row.system, row.customer) for row in tx.execute(_CURRENT)}
    customers = store.page_of_customers(tx, "", None)
    claimed = {(*claim, one.id) for one in customers for claim in _claims(one)}
    return [f"the external id {name} of {owner}" for name, _, owner in sorted(listed ^ claimed)]
