"""The versions of the catalog, in the database."""

from typing import Any

import tomli_w
from sqlalchemy import Connection, func, insert, select, update

from meterbook.catalog.model import Catalog
from meterbook.catalog.parse import parse_toml
from meterbook.catalog.rate_cards import store as card_store
from meterbook.core import codec
from meterbook.core.errors import NotFound
from meterbook.storage import checked
from meterbook.storage.schema import (
    catalogs,
    decisions,
    head,
)

# The decisions that each add a version of the catalog.
APPLY, UPGRADE = "catalog.apply", "books.upgrade"


def catalog_version(tx: Connection) -> int:
    return int(tx.scalar(select(func.max(catalogs.c.version))) or 0)


def current_catalog(tx: Connection, cut: int | None = None) -> Catalog:
    query = select(catalogs).order_by(catalogs.c.version.desc()).limit(1)
    applied = select(func.max(decisions.c.seq)).where(decisions.c.kind.in_([APPLY, UPGRADE]))
    if cut is not None:
        query, applied = query.where(catalogs.c.seq <= cut), applied.where(decisions.c.seq <= cut)
    row = tx.execute(query).first()
    if (row.seq if row else None) != tx.scalar(applied):
        raise checked.damage("the latest catalog")
    return _opened(tx, row)


def catalog_at(tx: Connection, version: int) -> Catalog:
    return _opened(tx, tx.execute(select(catalogs).where(catalogs.c.version == version)).first())


def _opened(tx: Connection, row: Any) -> Catalog:
    return with_rate_cards(tx, checked.body_of(catalogs, row, Catalog) if row else Catalog())


def with_rate_cards(tx: Connection, catalog: Catalog) -> Catalog:
    """Their rows are not part of it as it is stored, or sent to another process."""
    in_plans = (card for plan in catalog.plans.values() for card in plan.rate_cards)
    card_store.attach(tx, [*catalog.rate_cards.values(), *in_plans])
    return catalog


def written_tables(tx: Connection, version: int) -> dict[str, Any]:
    """A version of the catalog as its author wrote it, without customers."""
    row = tx.execute(select(catalogs).where(catalogs.c.version == version)).first()
    if row is None and version:
        raise NotFound(f"there is no catalog version {version}")
    return parse_toml(checked.intact(catalogs, row).toml if row else "")


def add_catalog(tx: Connection, catalog: Catalog, tables: dict[str, Any], seq: int) -> None:
    row = {"seq": seq, "body": codec.encode(catalog), "toml": tomli_w.dumps(tables)}
    numbered = {"version": catalog_version(tx) + 1, **row}
    card_store.save(tx, catalog.rate_cards.values())
    tx.execute(insert(catalogs), checked.with_checksum(catalogs, numbered))
    if catalog.events or tx.scalar(select(head.c.trimming)):
        tx.execute(update(head), {"trimming": seq})


def every_version(tx: Connection) -> list[Catalog]:
    """Without their rate cards' rows, and the oldest first."""
    return checked.load(tx, catalogs, Catalog)
