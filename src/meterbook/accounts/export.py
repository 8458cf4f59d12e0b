"""The terms as catalog tables again, and what differs between two sets of them."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import date
from typing import Any, Literal

import tomli_w
from msgspec import Struct

from meterbook.accounts.account import Account
from meterbook.accounts.reading import customer_table, subscription_table
from meterbook.catalog.model import Catalog
from meterbook.catalog.rate_cards.card import RateCard
from meterbook.catalog.rate_cards.rows import FROM, written
from meterbook.catalog.section import key_path
from meterbook.core import codec

_NAMED_TABLES = ("sources", "events", "meters", "rate_cards", "tax_rates", "plans", "customers")
_MOST_ROWS_SHOWN = 50


class Change(Struct, frozen=True):
    action: Literal["add", "change", "remove"]
    key: str
    old: Any = None
    new: Any = None

    def __str__(self) -> str:
        if self.action == "change":
            return f"~ {self.key}: {_shown(self.old)} -> {_shown(self.new)}"
        sign, value = ("+", self.new) if self.action == "add" else ("-", self.old)
        shown = _shown(value)
        return f"{sign} {self.key}" + (f" = {shown}" if len(shown) <= 100 and value != {} else "")


def with_customers(tables: Mapping[str, Any], accounts: Iterable[Account]) -> dict[str, Any]:
    plans = tables.get("plans", {})
    customers = {}
    for account in accounts:
        customers[account.customer.id] = table = customer_table(account.customer)
        listed = [
            subscription_table(subscription, account.customer.zone)
            for subscription in sorted(
                account.subscriptions,
                key=lambda subscription: (subscription.start, subscription.plan),
            )
            if not subscription.finished or subscription.plan in plans
        ]
        if listed:
            table["subscriptions"] = listed
    return {**tables, "customers": customers} if customers else dict(tables)


def to_toml(tables: Mapping[str, Any]) -> str:
    return tomli_w.dumps(tables)


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Change]:
    empty: dict[str, Any] = {key: {} for key in _NAMED_TABLES}
    return list(_differences({**empty, **old}, {**empty, **new}, ""))


def changed_rows(old: Catalog, new: Catalog) -> Iterator[Change]:
    """In each rate card. A long list of changes ends with the number of the others."""
    for name, card in new.rate_cards.items():
        path, before = key_path("rate_cards", name), old.rate_cards.get(name)
        if before is None:
            yield Change("add", f"{path}.rows", new=len(card.table.rows))
        elif before.checksum != card.checksum:
            found = [*_differences(_by_label(before), _by_label(card), path)]
            yield from found[:_MOST_ROWS_SHOWN]
            if (more := len(found) - _MOST_ROWS_SHOWN) > 0:
                yield Change("add", f"{path}: further changes", new=more)


def _by_label(card: RateCard) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for cells in written(card):
        keys = [key for key in (*card.dimensions, FROM) if key in cells]
        label = ", ".join(f"{key} {cells.pop(key)}" for key in keys)
        found.setdefault(label or "any usage", {}).update(cells)
    return found


def _differences(old: Any, new: Any, path: str) -> Iterator[Change]:
    if old is None or new is None:
        if old is not new:
            yield Change("add" if old is None else "remove", path, old, new)
    elif isinstance(old, Mapping) and isinstance(new, Mapping):
        for key in {**new, **old}:
            yield from _differences(old.get(key), new.get(key), key_path(path, key))
    elif _is_tables(old) and _is_tables(new):
        before, after = dict(enumerate(old)), dict(enumerate(new))
        for place in range(max(len(old), len(new))):
            yield from _differences(before.get(place), after.get(place), f"{path}[{place}]")
    elif old != new:
        yield Change("change", path, old, new)


def _is_tables(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, Mapping) for item in value)


def _shown(value: object) -> str:
    return value.isoformat() if isinstance(value, date) else codec.encode(value)
