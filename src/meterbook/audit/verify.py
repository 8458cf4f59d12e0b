"""Recomputes documents from the raw log and their frozen terms."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sqlalchemy import Connection, func, select

from meterbook.audit.records import changed_records
from meterbook.audit.replay import Verification, periods_of, replayed
from meterbook.audit.succession import Carried, Succession
from meterbook.core import codec
from meterbook.core.errors import Damaged
from meterbook.events import deletions
from meterbook.events.store import chain, integrity
from meterbook.events.store.integrity import Mismatch
from meterbook.events.store.view import View
from meterbook.invoicing.documents import invoices, numbering
from meterbook.invoicing.documents.invoices import Document
from meterbook.invoicing.stand_ins import ByPayer, by_payer, with_stand_ins
from meterbook.storage.database import Database
from meterbook.storage.schema import documents


def verify(
    database: Database, number: str | None = None, whole_log: bool = True, raw: bool = True
) -> Verification:
    """Without `whole_log`, the chain's stored checksums are trusted, and not worked out again.

    Unless it is `raw`, the summaries of archived events are trusted, and their files are not read.
    """
    with database.read() as tx:
        wanted = _wanted(tx, number)
        cuts = tx.scalars(select(documents.c.cut).where(wanted).distinct().order_by("cut")).all()
        last_id = tx.scalar(select(func.max(documents.c.id))) or 0
        found = [] if number else list(_gaps(tx))
        found += (changed := changed_records(tx) if whole_log else [])
        stand_ins: ByPayer = {}
        with suppress(Damaged):  # which is reported as a changed record
            stand_ins = by_payer(tx)
        recorded = None if number or changed else Carried.stored(tx, stand_ins)
        checksums, events, gone = chain.checksums_at(tx, cuts), 0, 0
        deleted = deletions.load(tx)
    if whole_log:
        log = integrity.check(database, raw)
        found += log.mismatches
        checksums, events, gone = log.checksums, log.events - log.deleted, log.deleted
    succession, checked, sealed = Succession(checksums), 0, list[str]()
    for cut in cuts:
        with database.read() as tx:
            at_cut = select(documents).where(
                wanted, documents.c.cut == cut, documents.c.id <= last_id
            )
            rows = tx.execute(at_cut.order_by(documents.c.id)).all()
            stored = [opened for row in rows if (opened := _opened(tx, row, found))]
        checked += sum(number in (None, row.number) for row in rows)
        for document in stored:
            found += succession.follow(
                with_stand_ins(document, stand_ins.get(document.invoice.customer))
            )
        chosen = [
            (document.invoice, document.inputs)
            for document in stored
            if number in (None, document.invoice.number)
        ]
        found += replayed(View(database, cut, raw=raw), chosen, stand_ins, deleted.seals)
        sealed += (
            str(invoice.number)
            for invoice, inputs in chosen
            if any(map(deleted.seals, periods_of(inputs)))
        )
    found += succession.unlike(recorded) if recorded else ()
    return Verification(checked, events, found, sealed or (), gone)


def _wanted(tx: Connection, number: str | None) -> Any:
    """All documents; or one, with the earlier ones that it builds on."""
    if number is None:
        return documents.c.id > 0
    row = tx.execute(select(documents).where(documents.c.number == number)).first()
    if row is None:
        raise invoices.unknown(number)
    return (documents.c.customer == row.customer) & (documents.c.id <= row.id)


def _gaps(tx: Connection) -> Iterator[Mismatch]:
    for prefix, missing in numbering.gaps(tx):
        yield Mismatch(f"the series {prefix}", f"{missing:,} of its numbers are missing")


def _opened(tx: Connection, row: Any, found: list[Mismatch]) -> Document | None:
    try:
        document = Document.of(row).with_cards(tx)
    except Damaged as error:
        found.append(Mismatch(row.number, str(error)))
        return None
    invoice = document.invoice
    if codec.checksum(row.body) != row.checksum or invoice.number != row.number:
        found.append(Mismatch(row.number, "the document is not the one that was issued"))
    if codec.checksum(row.basis) != invoice.checksums.basis:
        found.append(Mismatch(row.number, "its frozen terms are not the ones it was issued with"))
    return document
