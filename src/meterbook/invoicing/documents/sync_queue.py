"""The documents that are owed to a payment processor, and how each stands there."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, Literal

from msgspec import Struct
from sqlalchemy import Connection, select

from meterbook.accounts import account_store
from meterbook.catalog.model import Catalog
from meterbook.core import codec
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.storage import rows
from meterbook.storage.schema import documents, invoice_syncs

# "carried" is too small to charge: the processor adds it to the customer's next invoice.
Payment = Literal["open", "paid", "carried", "credited", "void", "uncollectible"]
State = Literal["waiting", "skipped"] | Payment
UNSETTLED = ("open", "uncollectible")


class InvoiceSync(Struct, frozen=True, kw_only=True):
    number: str
    customer: str
    processor: str
    state: State = "waiting"
    queued_at: datetime
    live: bool | None = None  # whether it went to the processor's live mode, or its test mode
    remote_id: str | None = None
    url: str | None = None  # where the customer can pay
    paid_at: datetime | None = None
    failures: int = 0
    failed_at: datetime | None = None
    error: str | None = None


def queue(tx: Connection, catalog: Catalog, issued: Sequence[Invoice]) -> None:
    """As they are issued, so that linking a customer never sends what was settled another way."""
    if not catalog.sync:
        return
    accounts = account_store.load_accounts(tx, {invoice.customer for invoice in issued})
    owed: list[InvoiceSync] = []
    for invoice in issued:
        linked = [name for name in catalog.sync if accounts[invoice.customer].customer.id_at(name)]
        if linked and not _copies_what_stayed_here(tx, invoice):
            owed.append(first(invoice, linked[0], invoice.issued_at))
    save(tx, owed)


def _copies_what_stayed_here(tx: Connection, invoice: Invoice) -> bool:
    if not (number := invoice.cancels or invoice.replaces):
        return False
    original = find(tx, number)
    return not original or (original.state == "skipped" and not original.remote_id)


def first(invoice: Invoice, processor: str, now: datetime) -> InvoiceSync:
    return InvoiceSync(
        number=str(invoice.number), customer=invoice.customer, processor=processor, queued_at=now
    )


def load(tx: Connection, *conditions: Any) -> list[InvoiceSync]:
    """In the order of their documents."""
    query = select(invoice_syncs.c.body).join(
        documents, documents.c.number == invoice_syncs.c.number
    )
    found = tx.scalars(query.where(*conditions).order_by(documents.c.id))
    return [codec.decode(body, InvoiceSync) for body in found]


def find(tx: Connection, number: str) -> InvoiceSync | None:
    return next(iter(load(tx, invoice_syncs.c.number == number)), None)


def save(tx: Connection, changed: Iterable[InvoiceSync]) -> None:
    stored = [
        {
            "number": sync.number,
            "processor": sync.processor,
            "state": sync.state,
            "live": sync.live,
            "body": codec.encode(sync),
        }
        for sync in changed
    ]
    rows.put(tx, invoice_syncs, stored)
