"""The tables of money. Documents and entries never change, so only the last file of each grows."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from msgspec.structs import asdict
from sqlalchemy import select

from meterbook.catalog.model import Catalog
from meterbook.core import codec
from meterbook.core.decimals import plain, trimmed
from meterbook.credits.balances import Balance, balances
from meterbook.events.store.chain import Log
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.ledger import journal
from meterbook.ledger.operations import coded
from meterbook.storage import checked
from meterbook.storage.database import Database
from meterbook.storage.schema import documents, entries
from meterbook.warehouse.destination import Destination
from meterbook.warehouse.tables import BALANCES, INVOICE_LINES, LEDGER_ENTRIES, Table

# These decide which file a row is in, so changing one needs a new format of the manifest.
DOCUMENTS_IN_A_FILE, ENTRIES_IN_A_FILE = 2_000, 50_000

Row = dict[str, Any]


def write_lines(database: Database, destination: Destination, last: int) -> None:
    for name, ids in _files(INVOICE_LINES, last, DOCUMENTS_IN_A_FILE):
        if not destination.is_current(name, inputs := str(len(ids))):
            destination.put(
                INVOICE_LINES, name, INVOICE_LINES.in_parts(_lines(database, ids)), inputs
            )


def write_entries(
    database: Database, destination: Destination, last: int, catalog: Catalog
) -> None:
    of_rates = {name: rate.account_code for name, rate in catalog.tax_rates.items()}
    for name, ids in _files(LEDGER_ENTRIES, last, ENTRIES_IN_A_FILE):
        inputs = codec.checksum(len(ids), catalog.account_codes, of_rates)[:32]
        if not destination.is_current(name, inputs):
            rows = _entries(database, ids, catalog)
            destination.put(LEDGER_ENTRIES, name, LEDGER_ENTRIES.in_parts(rows), inputs)


def write_balances(log: Log, destination: Destination) -> None:
    """They change with the clock too, so each run works them out."""
    rows = map(_balance, balances(log, None))
    destination.put(BALANCES, BALANCES.file("current"), BALANCES.in_parts(rows))


def _files(table: Table, last: int, size: int) -> Iterator[tuple[str, range]]:
    """There is always one, so that a query finds the columns."""
    for number, first in enumerate(range(1, max(last, 1) + 1, size), 1):
        yield table.file(f"{number:06}"), range(first, min(first + size, last + 1))


def _lines(database: Database, ids: range) -> Iterator[Row]:
    query = select(*documents.c["number", "subscription_id", "body", "checksum"])
    query = query.where(documents.c.id.between(ids.start, ids.stop - 1)).order_by(documents.c.id)
    with database.read() as tx, tx.execute(query.execution_options(yield_per=100)) as found:
        for row in found:
            if codec.checksum(row.body) != row.checksum:
                raise checked.damage(row.number)
            yield from _lines_of(codec.decode(row.body, Invoice), row.subscription_id)


def _lines_of(invoice: Invoice, subscription_id: int) -> Iterator[Row]:
    heading = asdict(invoice) | {"document": invoice.number, "document_kind": invoice.kind}
    for number, line in enumerate(invoice.lines, 1):
        yield {
            **heading,
            **asdict(line),
            **_numbers(line, "quantity", "per", "tax_rate"),
            "line": number,
            "subscription_id": line.subscription or subscription_id or None,
            "unit_price": None if line.unit_price is None else plain(line.unit_price),
            "grant_id": line.grant,
        }


def _entries(database: Database, ids: range, catalog: Catalog) -> Iterator[Row]:
    with database.read() as tx:
        postings = journal.booked(tx, entries.c.id.between(ids.start, ids.stop - 1))
        for number, posting in zip(ids, postings, strict=True):
            own = {"id": number, "subscription_id": posting.subscription_id or None}
            yield asdict(coded(posting, catalog)) | own


def _balance(grant: Balance) -> Row:
    taken = "drawn", "expired", "revoked", "refunded", "rolled_over"
    return {
        **asdict(grant),
        **_numbers(grant, "amount", *taken, "balance", "unbilled", "available"),
        "grant_id": grant.id,
        "commitment": grant.step and grant.step.name,
        "postpaid": grant.is_postpaid,
        "starts_at": grant.start,
        "expires_at": grant.expires,
        "unit": grant.unit,
    }


def _numbers(record: object, *names: str) -> dict[str, Decimal | None]:
    """At the 12 places that metering keeps. The catalog lets a number have more."""
    given = {name: getattr(record, name) for name in names}
    return {name: number and trimmed(number) for name, number in given.items()}
