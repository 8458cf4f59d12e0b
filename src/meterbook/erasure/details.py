"""Erases a customer's own details: from their account, its history, and the list of changes."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection, select, update

from meterbook.accounts import account_store, undoing
from meterbook.accounts.account import Account, Customer
from meterbook.accounts.checks import problems_of
from meterbook.catalog.model import Catalog
from meterbook.catalog.section import key_path
from meterbook.core import codec
from meterbook.core.errors import Refused
from meterbook.core.field_sets import leaves
from meterbook.erasure.texts import is_unmistakable
from meterbook.events.erasures import ERASED
from meterbook.storage.schema import account_history
from meterbook.storage.wiping import unguarded

DETAILS = ("name", "address", "email", "tax_id", "po_number", "note", "metadata")


def versions_of(tx: Connection, customer: str) -> dict[int, Account]:
    found = tx.execute(select(account_history).where(account_history.c.customer == customer))
    return {row.id: codec.decode(row.body, Account) for row in found}


def texts_of(customer: Customer) -> Iterator[str]:
    for name in DETAILS:
        for _, value in leaves(getattr(customer, name)):
            # Metadata has words such as "enterprise", which other texts have by chance.
            if isinstance(value, str) and (name != "metadata" or is_unmistakable(value)):
                yield from {value, *filter(is_unmistakable, value.splitlines())} - {customer.id}


def without_details(catalog: Catalog, account: Account) -> Account:
    blank = _blank(account)
    if not (problems := [*problems_of(catalog, blank, account)]):
        return blank
    if not all(subscription.finished for subscription in account.subscriptions):
        raise Refused(
            f"{account.customer.id} has periods to come, whose invoices need those details"
            f" ({problems[0]}); end the subscription and close its last period first"
        )
    return replace(blank, customer=replace(blank.customer, tax=None))


def erase(tx: Connection, catalog: Catalog, account: Account) -> list[str]:
    """Gives the names of the details that there were."""
    customer, had = account.customer.id, set[str]()
    account_store.save_accounts(tx, [without_details(catalog, account)])
    undoing.erase(tx, customer, DETAILS)
    with unguarded(tx, account_history):
        for number, version in versions_of(tx, customer).items():
            had.update(name for name in DETAILS if getattr(version.customer, name))
            row = account_history.c.id == number
            tx.execute(update(account_history).where(row), {"body": codec.encode(_blank(version))})
    return [name for name in DETAILS if name in had]


def _blank(account: Account) -> Account:
    nothing = {name: getattr(Customer(""), name) for name in DETAILS}
    return replace(account, customer=replace(account.customer, **nothing))


class Changes:
    """An edit lists each change with its old and its new value."""

    def __init__(self, customer: str) -> None:
        self._path = key_path("customers", customer)
        self._key = re.compile(rf"{re.escape(self._path)}\.({'|'.join(DETAILS)})(?![\w-])")
        self._quoted = codec.encode(self._path)[:-1]

    def in_summary(self, summary: str) -> str:
        whole = rf"[~+-] {re.escape(self._path)}(?= =)"
        found = self._key.search(summary) or re.search(whole, summary)
        return f"{summary[: found.end()]} {ERASED}" if found else summary

    def in_json(self, body: str) -> str:
        if self._quoted not in body:
            return body
        record = msgspec.json.decode(body)
        new = [self._without(change) for change in record.get("changes", ())]
        if new == record.get("changes", []):
            return body
        return msgspec.json.encode(record | {"changes": new}).decode()

    def _without(self, change: dict[str, Any]) -> dict[str, Any]:
        found = self._key.match(change["key"])

        def erased(value: Any) -> Any:
            if change["key"] == self._path and value:
                return value | dict.fromkeys(value.keys() & set(DETAILS), ERASED)
            return ERASED if found and value is not None else value

        return change | {side: erased(change[side]) for side in ("old", "new")}
