"""A document in words, laid out once for the PDF, the HTML file and the pages."""

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from itertools import groupby
from zoneinfo import ZoneInfo

from msgspec import Struct

from meterbook.catalog.price_models import PRICE_MODELS
from meterbook.catalog.price_models.base import PriceModel
from meterbook.catalog.tiers import TierUse
from meterbook.core.decimals import ZERO
from meterbook.core.display import day, named, shown
from meterbook.core.periods import Span, describe
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.documents.rendering.layout import (
    as_money,
    grouped,
    quantity_of,
    readable,
    volume_of,
)
from meterbook.rating.lines import Line

_MOST_OF_A_BREAKDOWN = 12


class Detail(Struct, frozen=True):
    words: str
    quantity: str = ""
    price: str = ""
    amount: str = ""


class Row(Struct, frozen=True):
    number: int
    description: str
    quantity: str
    price: str
    tax_rate: str
    amount: str
    details: Sequence[Detail]
    has_events: bool


class RowGroup(Struct, frozen=True):
    title: str | None
    subtotal: str
    rows: Sequence[Row]


class SheetSection(Struct, frozen=True):
    title: str
    corrects: str | None  # the number of the invoice that these lines adjust
    groups: Sequence[RowGroup]


class Party(Struct, frozen=True):
    name: str
    lines: Sequence[str]


class Sheet(Struct, frozen=True, kw_only=True):
    title: str
    number: str
    currency: str
    seller: Party
    buyer: Party
    facts: Sequence[tuple[str, str]]
    sections: Sequence[SheetSection]
    taxed: bool
    sums: Sequence[tuple[str, str]]
    total: tuple[str, str]
    shares: Sequence[tuple[str, str]]  # of the total, by customer
    notes: Sequence[str]
    footer: str


def sheet_of(invoice: Invoice, corrects: Mapping[datetime, str]) -> Sheet:
    """`corrects` has the first invoice of each period that this one adjusts."""
    seller, buyer, is_credit = invoice.seller, invoice.bill_to, invoice.kind == "credit_note"
    period = describe(Span(invoice.period_start, invoice.period_end), ZoneInfo(invoice.timezone))
    period = re.sub(r"^(\d+) (.+) to (\d+) \2$", r"\1 to \3 \2", period)  # the month once
    is_owed = invoice.total > 0 and not invoice.paid_by
    facts = {
        "Invoiced to": invoice.paid_by,
        "Issued": invoice.number and day(invoice.issue_date),
        "Due": invoice.number and is_owed and day(invoice.due_date),
        "Period": invoice.purpose not in ("one_off", "prepaid", "commitment") and period,
        "Time zone": invoice.timezone.replace("_", " "),
        "Amends": invoice.amends,
        "Cancels": invoice.cancels,
        "Replaces": invoice.replaces,
        "Purchase order": buyer.po_number,
        "Payment terms": is_owed and seller.payment_terms,
    }
    taxes = [(line.description, shown(line.amount)) for line in invoice.lines if line.kind == "tax"]
    return Sheet(
        title=invoice.title if invoice.number else "Preview",
        number=invoice.number or "",
        currency=invoice.currency,
        seller=_party(seller.name, seller.address, seller.tax_id),
        buyer=_party(buyer.name, buyer.address, buyer.tax_id),
        facts=[(label, fact) for label, fact in facts.items() if fact],
        sections=list(_sections(invoice, corrects)),
        taxed=bool(taxes),
        sums=[("Subtotal", shown(invoice.subtotal)), *taxes] if taxes else [],
        total=("Total credit" if is_credit else "Total", shown(invoice.total)),
        shares=[(share.customer, shown(share.total)) for share in invoice.shares],
        notes=[note for note in (buyer.note,) if note],
        footer=seller.footer or "",
    )


def _party(name: str | None, address: str | None, tax_id: str | None) -> Party:
    return Party(name or "", [*(address or "").splitlines(), *[f"Tax ID {tax_id}"] * bool(tax_id)])


def _sections(invoice: Invoice, corrects: Mapping[datetime, str]) -> Iterator[SheetSection]:
    numbered = [(n, line) for n, line in enumerate(invoice.lines, 1) if line.kind != "tax"]
    for (start, ahead, other), of_period in groupby(
        numbered,
        lambda pair: (pair[1].adjustment_for_period, pair[1].advance_period, pair[1].period),
    ):
        lines = list(of_period)
        groups = [
            RowGroup(group.title, shown(group.subtotal), [row_of(*line) for line in group.lines])
            for group in grouped(lines)
        ]
        if start:
            title = f"Adjustments for {lines[0][1].adjusted_period}"
            yield SheetSection(title, corrects.get(start), groups)
        else:
            title = f"In advance for {ahead}" if ahead else other or invoice.period
            yield SheetSection(title[0].upper() + title[1:], None, groups)


def row_of(number: int, line: Line) -> Row:
    return Row(
        number,
        line.item,
        quantity_of(line),
        "" if line.unit_price is None or line.transactions else _price(line, line.unit_price),
        "" if line.tax_rate is None else f"{shown(line.tax_rate)}%",
        shown(line.amount),
        list(_details(line)),
        bool(line.meter),
    )


def _price(line: Line, price: Decimal) -> str:
    model = PRICE_MODELS[line.model] if line.model else PriceModel  # a fee has none
    return model.price_words(as_money(line, price), line.per)


def _details(line: Line) -> Iterator[Detail]:
    if volume := volume_of(line):
        yield Detail(volume)
    if line.credits:
        yield Detail("In credits", readable(line.credits))
    if line.included and not line.adjustment_for_period:
        yield Detail("Included in the period", readable(line.included))
    for tier in line.tiers:
        flat = f" + {readable(tier.flat)}" if tier.flat else ""
        yield Detail(_tier(tier), readable(tier.quantity), _price(line, tier.unit_price) + flat)
    for share in line.shares if line.meter else ():
        yield Detail(share.customer, readable(share.quantity or ZERO), amount=shown(share.amount))
    if len(line.breakdown) > 1:
        for use in line.breakdown[:_MOST_OF_A_BREAKDOWN]:
            yield Detail(named(use.dimensions), readable(use.quantity))
        if (more := len(line.breakdown) - _MOST_OF_A_BREAKDOWN) > 0:
            yield Detail(f"and {more:,} more")


def _tier(tier: TierUse) -> str:
    return "Top tier" if tier.up_to is None else f"Tier up to {shown(tier.up_to)}"
