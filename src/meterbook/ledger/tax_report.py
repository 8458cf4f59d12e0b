"""The tax on documents, by rate and by the month in which they were issued."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC
from decimal import Decimal

from msgspec import Struct
from sqlalchemy import select

from meterbook.core import codec
from meterbook.core.decimals import ZERO, total
from meterbook.core.instants import When, instant_of
from meterbook.core.money import Currency
from meterbook.core.periods import month_of
from meterbook.core.tax import Exemption
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.storage.database import Database
from meterbook.storage.schema import documents, receivables

_Rate = tuple[str | None, Decimal | None, Exemption | None]


class TaxRow(Struct, frozen=True):
    month: str  # in UTC, as the ledger has it
    currency: str
    name: str | None  # None for a bare percentage
    percent: Decimal | None  # None for what bears no tax at all
    exemption: Exemption | None
    taxable: Decimal
    tax: Decimal
    documents: int


def tax_report(database: Database, start: When | None, end: When | None) -> list[TaxRow]:
    issued_at = receivables.c.issued_at
    query = select(documents.c.body).join(receivables, receivables.c.id == documents.c.id)
    query = query.where(issued_at >= instant_of(start)) if start else query
    query = query.where(issued_at < instant_of(end)) if end else query
    sums = defaultdict[tuple[str, str, _Rate], tuple[Decimal, Decimal, int]](
        lambda: (ZERO, ZERO, 0)
    )
    with database.read() as tx:
        for body in tx.scalars(query.execution_options(yield_per=500)):
            invoice, seen = codec.decode(body, Invoice), set()
            for rate, taxable, tax in _by_rate(invoice):
                old = sums[key := (month_of(invoice.issued_at, UTC), invoice.currency, rate)]
                sums[key] = (
                    total([old[0], taxable]),
                    total([old[1], tax]),
                    old[2] + (rate not in seen),
                )
                seen.add(rate)
    found = [
        TaxRow(
            month,
            code,
            *rate,
            Currency.of(code).round(taxable),
            Currency.of(code).round(tax),
            count,
        )
        for (month, code, rate), (taxable, tax, count) in sums.items()
    ]
    return sorted(
        found,
        key=lambda row: (row.month, row.currency, row.percent is None, row.name or "", row.percent),
    )


def _by_rate(invoice: Invoice) -> Iterator[tuple[_Rate, Decimal, Decimal]]:
    for tax in invoice.taxes:
        if tax.taxable or tax.amount:
            yield (tax.name, tax.percent, tax.exemption), tax.taxable, tax.amount
    untaxed = total(its.amount for its in invoice.lines if its.is_a_charge and its.tax_rate is None)
    if untaxed and invoice.purpose != "write_off":
        yield (None, None, None), untaxed, ZERO
