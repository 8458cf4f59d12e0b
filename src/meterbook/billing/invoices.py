"""Issued documents: their gapless numbers, and looking them up."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, func, select

from meterbook import codec, names
from meterbook.billing import closed, ledger
from meterbook.billing.documents import Basis, Invoice, Posting
from meterbook.catalog.model import Numbering
from meterbook.errors import Damaged, NotFound, quoted
from meterbook.log import chain, outbox
from meterbook.log.chain import Log
from meterbook.periods import month_of
from meterbook.storage import rows
from meterbook.storage.schema import documents, periods


class Document(Struct, frozen=True):
    id: int
    seq: int  # where the log stood when it was stored
    subscription_id: int
    invoice: Invoice
    basis: Basis

    @classmethod
    def of(cls, row: Any) -> "Document":
        invoice, basis = codec.decode(row.body, Invoice), codec.decode(row.basis, Basis)
        return cls(row.id, row.seq, row.subscription_id, invoice, basis)


def issue(
    tx: Connection, numbering: Numbering, drafts: Sequence[tuple[int, Basis, Invoice]]
) -> list[Invoice]:
    """Number and store the documents, each given with its subscription's id and its basis."""
    series = {"invoice": numbering.invoice, "credit_note": numbering.credit_note}
    last = {kind: _last_serial(tx, one.prefix) or one.first - 1 for kind, one in series.items()}
    issued, stored, seq = [], [], chain.head_of(tx).seq
    for subscription_id, basis, draft in drafts:
        last[draft.kind] += 1
        prefix, serial = series[draft.kind].prefix, last[draft.kind]
        invoice = replace(draft, number=f"{prefix}{serial:0{series[draft.kind].digits}}")
        body = codec.encode(invoice)
        issued.append(invoice)
        stored.append(
            {
                "number": invoice.number,
                "prefix": prefix,
                "serial": serial,
                "customer": invoice.customer,
                "subscription_id": subscription_id,
                "cut": invoice.cut,
                "seq": seq,
                "kind": invoice.kind,
                "month": month_of(invoice.period_start, ZoneInfo(invoice.timezone)),
                "adjusts": any(line.adjustment_for_period for line in invoice.lines),
                "words": names.folded(
                    f"{invoice.number} {invoice.customer} {invoice.bill_to.name}"
                ),
                "body": body,
                "basis": codec.encode(basis),
                "checksum": codec.checksum(body),
            }
        )
    rows.add_numbered(tx, documents, stored)
    ledger.book(
        tx, [(key, basis, one) for (key, basis, _), one in zip(drafts, issued, strict=True)], seq
    )
    if issued:
        outbox.announce(tx, "invoice.issued", issued, issued[0].issued_at)
    return issued


def _last_serial(tx: Connection, prefix: str) -> int:
    last = select(func.max(documents.c.serial)).where(documents.c.prefix == prefix)
    return int(tx.scalar(last) or 0)


def numbering_problems(tx: Connection, numbering: Numbering) -> Iterator[str]:
    for key, series in (("invoice", numbering.invoice), ("credit_note", numbering.credit_note)):
        in_series = select(documents.c.serial, documents.c.body).where(
            documents.c.prefix == series.prefix
        )
        if begun := tx.execute(in_series.order_by(documents.c.serial).limit(1)).first():
            path = f"numbering.{key}"
            if codec.decode(begun.body, Invoice).kind != key:
                yield f"{path}.prefix: {series.prefix} already numbers the other kind of document"
            elif begun.serial != series.first:
                yield (
                    f"{path}.first: the series {series.prefix} began at {begun.serial}, and may"
                    " have no gaps; to start at another number, give it a new prefix"
                )


def unknown(number: str) -> NotFound:
    return NotFound(f"there is no document {quoted(number)}; `meterbook invoices list` shows them")


def find(tx: Connection, number: str) -> Document:
    if (row := tx.execute(select(documents).where(documents.c.number == number)).first()) is None:
        raise unknown(number)
    return Document.of(row)


def each(tx: Connection) -> Iterator[Document]:
    query = select(documents).order_by(documents.c.id).execution_options(yield_per=500)
    return map(Document.of, tx.execute(query))


def previous_posting(tx: Connection, document: Document, posting: Posting) -> tuple[int, Posting]:
    """The last document before this one to post to a period: its cut, and its posting."""
    earlier = select(documents).where(
        documents.c.customer == document.invoice.customer,
        documents.c.subscription_id == document.subscription_id,
        documents.c.id < document.id,
    )
    for one in map(Document.of, tx.execute(earlier.order_by(documents.c.id.desc())).all()):
        for found in one.basis.postings:
            if found.terms.period == posting.terms.period:
                return one.basis.cut, found
    raise Damaged(f"the first invoice for {posting.terms.label} is missing")


class Search(Struct, frozen=True):
    words: str = ""  # each must be in the number, or the customer's id or name
    customer: str | None = None
    kind: str | None = None
    month: str | None = None
    adjusting: bool = False


class Related(Struct, frozen=True):
    """A document's ties to others, through adjustments."""

    corrects: dict[datetime, str]  # the first invoice of each period that it adjusts
    corrected_by: list[Invoice]


class Invoices:
    def __init__(self, log: Log) -> None:
        self._database = log.database

    def list(
        self, customer: str | None = None, *, after: str | None = None, limit: int | None = None
    ) -> Sequence[Invoice]:
        """Invoices and credit notes, in the order that they were issued. `after` is a number."""
        query = select(documents.c.body).order_by(documents.c.id).limit(limit)
        if customer is not None:
            query = query.where(documents.c.customer == customer)
        with self._database.read() as tx:
            if after:
                query = query.where(documents.c.id > find(tx, after).id)
            return [codec.decode(body, Invoice) for body in tx.scalars(query)]

    def search(self, wanted: Search, before: str | None, limit: int) -> Sequence[Invoice]:
        """The newest first. `before` is a number."""
        columns = documents.c
        tests = [
            columns.words.contains(one, autoescape=True)
            for one in names.folded(wanted.words).split()
        ]
        for name in ("customer", "kind", "month"):
            tests += [columns[name] == value] if (value := getattr(wanted, name)) else []
        tests += [columns.adjusts] * wanted.adjusting
        with self._database.read() as tx:
            tests += [columns.id < find(tx, before).id] if before else []
            query = select(columns.body).where(*tests).order_by(columns.id.desc()).limit(limit)
            return [codec.decode(body, Invoice) for body in tx.scalars(query)]

    def related(self, number: str) -> Related:
        with self._database.read() as tx:
            one = find(tx, number)
            starts = {line.adjustment_for_period for line in one.invoice.lines} - {None}
            its = periods.c.subscription_id == one.subscription_id, periods.c.starts_at.in_(starts)
            corrects = {key[1]: period.invoice for key, period in closed.load(tx, *its).items()}
            query = select(documents.c.body).where(
                documents.c.customer == one.invoice.customer,
                documents.c.subscription_id == one.subscription_id,
                documents.c.id > one.id,
                documents.c.adjusts,
            )
            later = [codec.decode(body, Invoice) for body in tx.scalars(query.order_by("id"))]
        own = one.invoice.period_start
        return Related(
            corrects, [it for it in later if any(n.adjustment_for_period == own for n in it.lines)]
        )

    def show(self, number: str) -> Invoice:
        with self._database.read() as tx:
            return find(tx, number).invoice
