"""Which customers need a visit, and how far a processor's events have been read."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from uuid import uuid4

from msgspec import Struct
from sqlalchemy import Connection, func, select

from meterbook.core import codec
from meterbook.integrations.payments.processor import Hint
from meterbook.payments import payment
from meterbook.storage import rows, schema
from meterbook.storage.database import Database


class Due(Struct, frozen=True):
    token: str  # new with each reason, so that one which arrives during a visit is not lost
    failures: int = 0
    failed_at: datetime | None = None


class Progress(Struct):
    live: bool | None = None
    cursor: str | None = None  # the processor's own
    polled_at: datetime | None = None
    last_payment: int = 0  # in the books, of those that have made their customer due
    due: dict[str, Due] = {}  # by customer

    def add(self, customers: Iterable[str]) -> None:
        self.due |= {customer: Due(uuid4().hex) for customer in customers}


def load(tx: Connection, processor: str) -> Progress:
    columns = schema.processor_progress.c
    body = tx.scalar(select(columns.body).where(columns.processor == processor))
    return codec.decode(body, Progress) if body else Progress()


@contextmanager
def changing(database: Database, processor: str) -> Iterator[tuple[Connection, Progress]]:
    with database.write() as tx:
        yield tx, (progress := load(tx, processor))
        row = {"processor": processor, "body": codec.encode(progress)}
        rows.put(tx, schema.processor_progress, [row])


def with_documents(tx: Connection, processor: str, among: set[str] | None = None) -> set[str]:
    """The customers of whom the processor may have anything."""
    documents, syncs = schema.documents.c, schema.invoice_syncs.c
    query = select(documents.customer).join(schema.invoice_syncs, syncs.number == documents.number)
    query = query.where(syncs.processor == processor, syncs.live.is_not(None)).distinct()
    return {row.customer for row in rows.among(tx, query, documents.customer, among)}


def hinted_at(tx: Connection, processor: str, hints: Iterable[Hint]) -> set[str]:
    hints, found = set(hints), set[str]()
    ids, payments, documents = schema.external_ids.c, schema.payments.c, schema.documents.c
    linked = select(ids.customer).where(ids.system == processor)
    for query, column, values in (
        (linked, ids.id, {hint.customer for hint in hints}),
        (select(payments.customer), payments.reference, {hint.reference for hint in hints}),
        (select(documents.customer), documents.number, {hint.number for hint in hints}),
    ):
        found |= {row.customer for row in rows.among(tx, query, column, values - {None})}
    return with_documents(tx, processor, found)


def last_payment(tx: Connection) -> int:
    return tx.scalar(select(func.max(schema.payments.c.id))) or 0


def paid_by_hand(tx: Connection, processor: str, after: int) -> set[str]:
    """The customers for whom a person has recorded something since that payment."""
    recent = payment.load(tx, schema.payments.c.id > after)
    return with_documents(tx, processor, {its.customer for its in recent if not its.processor})
