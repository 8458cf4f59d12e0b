"""Catalog versions and accounts in the database."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime
from itertools import count
from typing import Any

import tomli_w
from msgspec.structs import replace
from sqlalchemy import Connection, delete, func, insert, select, union, update

from meterbook import codec
from meterbook.catalog.account import Account, Customer, Subscription
from meterbook.catalog.model import Catalog
from meterbook.catalog.parse import parse_toml
from meterbook.errors import NotFound
from meterbook.storage import rows
from meterbook.storage.schema import account_history, catalogs, customers, streams, subscriptions


def catalog_version(tx: Connection) -> int:
    return int(tx.scalar(select(func.max(catalogs.c.version))) or 0)


def current_catalog(tx: Connection, cut: int | None = None) -> Catalog:
    query = select(catalogs.c.body).order_by(catalogs.c.version.desc()).limit(1)
    body = tx.scalar(query if cut is None else query.where(catalogs.c.seq <= cut))
    return codec.decode(body, Catalog) if body else Catalog()


def written_tables(tx: Connection, version: int) -> dict[str, Any]:
    """A version of the catalog as its author wrote it, without customers."""
    toml = tx.scalar(select(catalogs.c.toml).where(catalogs.c.version == version))
    if toml is None and version:
        raise NotFound(f"there is no catalog version {version}")
    return parse_toml(toml or "")


def add_catalog(tx: Connection, catalog: Catalog, tables: dict[str, Any], seq: int) -> None:
    row = {"seq": seq, "body": codec.encode(catalog), "toml": tomli_w.dumps(tables)}
    tx.execute(insert(catalogs), {"version": catalog_version(tx) + 1, **row})


def load_accounts(tx: Connection, ids: Collection[str] | None = None) -> dict[str, Account]:
    held = defaultdict(list)
    query = select(subscriptions).order_by(subscriptions.c.id)
    for row in rows.among(tx, query, subscriptions.c.customer, ids):
        held[row.customer].append(codec.decode(row.body, Subscription))
    stored = sorted(rows.among(tx, select(customers), customers.c.id, ids))
    return {
        row.id: Account(
            codec.decode(row.body, Customer), tuple(held[row.id]), row.revision, row.examined
        )
        for row in stored
    }


def page_of_customers(tx: Connection, after: str, limit: int | None) -> list[Customer]:
    query = select(customers.c.body).where(customers.c.id > after).order_by(customers.c.id)
    return [codec.decode(body, Customer) for body in tx.scalars(query.limit(limit))]


def page_of_ids(tx: Connection, after: str, limit: int | None) -> list[str]:
    named = (
        select(one.label("id")).where(one > after) for one in (customers.c.id, streams.c.customer)
    )
    return list(tx.scalars(union(*named).order_by("id").limit(limit)))


def revisions(tx: Connection, ids: Collection[str] | None = None) -> dict[str, int]:
    query = select(customers.c.id, customers.c.revision)
    return {row.id: row.revision for row in rows.among(tx, query, customers.c.id, ids)}


def save_accounts(tx: Connection, accounts: Sequence[Account]) -> list[Account]:
    """Store the accounts at their next revision, and give new subscriptions their ids."""
    ids = count(rows.next_id(tx, subscriptions))
    saved = [
        replace(
            account,
            revision=account.revision + 1,
            subscriptions=tuple(
                one if one.id else replace(one, id=next(ids)) for one in account.subscriptions
            ),
        )
        for account in accounts
    ]
    customer_rows = [
        {
            "id": one.customer.id,
            "revision": one.revision,
            "examined": one.examined,
            "body": codec.encode(one.customer),
        }
        for one in saved
    ]
    rows.put(tx, customers, customer_rows)
    for part in rows.in_parts([account.customer.id for account in saved]):
        tx.execute(delete(subscriptions).where(subscriptions.c.customer.in_(part)))
    subscription_rows = [
        {"id": one.id, "customer": account.customer.id, "body": codec.encode(one)}
        for account in saved
        for one in account.subscriptions
    ]
    rows.add(tx, subscriptions, subscription_rows)
    return saved


def remember(tx: Connection, accounts: Sequence[Account], now: datetime) -> None:
    """Keep these versions of accounts whose terms or progress have changed."""
    past = [{"customer": one.customer.id, "at": now, "body": codec.encode(one)} for one in accounts]
    rows.add_numbered(tx, account_history, past)


def accounts_at(tx: Connection, time: datetime) -> dict[str, Account]:
    past = account_history.c
    latest = select(func.max(past.id)).where(past.at <= time).group_by(past.customer)
    found = tx.execute(select(past.customer, past.body).where(past.id.in_(latest)))
    return {customer: codec.decode(body, Account) for customer, body in found}


def mark_examined(tx: Connection, ids: Collection[str], cut: int) -> None:
    for part in rows.in_parts(ids):
        behind = customers.c.id.in_(part) & (customers.c.examined < cut)
        tx.execute(update(customers).where(behind).values(examined=cut))


def bump_revision(tx: Connection, customer: str) -> None:
    revised = update(customers).values(revision=customers.c.revision + 1)
    tx.execute(revised.where(customers.c.id == customer))
