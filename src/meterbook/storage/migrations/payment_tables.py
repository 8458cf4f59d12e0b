"""The part of format 0002 that is about payments and receivables."""

import json
from datetime import datetime
from decimal import Decimal
from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Connection, Text, UniqueConstraint, text

from meterbook.core.decimals import ZERO, total
from meterbook.core.instants import to_micros

_ADD = """
    INSERT INTO receivables
        (id, number, applies_to, kind, customer, currency, total, issued_at, due_date,
        timezone, is_open)
    VALUES
        (:id, :number, :applies_to, :kind, :customer, :currency, :total, :issued_at, :due_date,
        :timezone, :is_open)"""


def _texts(names: str) -> list[Column[str]]:
    return [Column(name, Text, nullable=False) for name in names.split()]


def create(number: Any) -> None:
    op.create_table(
        "receivables",
        Column("id", number, primary_key=True, autoincrement=False),
        *_texts("number applies_to kind customer currency total"),
        Column("issued_at", BigInteger, nullable=False),
        *_texts("due_date timezone"),
        Column("is_open", Boolean, nullable=False),
        Column("overdue_at", BigInteger),
        UniqueConstraint("number", name="receivables_number_once"),
    )
    op.create_index("receivables_by_invoice", "receivables", ["applies_to"])
    op.create_index("receivables_by_kind", "receivables", ["kind", "customer"])
    op.create_index("receivables_open", "receivables", ["is_open", "overdue_at"])
    op.create_table(
        "payments",
        Column("id", number, primary_key=True, autoincrement=False),
        *_texts("customer applies_to reference body"),
        Column("source", Text),
        Column("checksum", Text),
    )
    op.create_index("payments_by_invoice", "payments", ["applies_to"])
    for column in ("customer", "source", "reference"):
        op.create_index(f"payments_by_{column}", "payments", [column])
    op.create_table(
        "processor_progress", Column("processor", Text, primary_key=True), *_texts("body")
    )


def list_documents(tx: Connection) -> None:
    """None is announced as overdue, since the books do not know which of them have been paid."""
    listed: dict[str, dict[str, Any]] = {}
    owed: dict[str, Decimal] = {}
    query = text("SELECT id, body FROM documents ORDER BY id").execution_options(yield_per=500)
    for key, body in tx.execute(query):
        document = json.loads(body)
        number, amount = document["number"], Decimal(document["total"])
        applies_to, kind, amended = number, "document", listed.get(document["amends"])
        if copied := listed.get(document["cancels"] or document["replaces"]):
            applies_to, kind = copied["applies_to"], copied["kind"]
        elif amended and amount < 0 < Decimal(amended["total"]):
            applies_to, kind = amended["applies_to"], "credit"
        owed[applies_to] = total([amount], owed.get(applies_to, ZERO))
        same = ("number", "customer", "currency", "total", "due_date", "timezone")
        listed[number] = {name: document[name] for name in same} | {
            "id": key,
            "applies_to": applies_to,
            "kind": kind,
            "issued_at": to_micros(datetime.fromisoformat(document["issued_at"])),
        }
    if listed:
        rows = [row | {"is_open": bool(owed.get(number))} for number, row in listed.items()]
        tx.execute(text(_ADD), rows)
