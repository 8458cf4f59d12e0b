"""An invoice or credit note, and the frozen basis that it is a pure function of."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Literal
from zoneinfo import ZoneInfo

from msgspec import Struct
from msgspec.structs import replace

from meterbook import codec
from meterbook.catalog.account import Customer
from meterbook.catalog.model import Seller
from meterbook.catalog.terms import Terms
from meterbook.decimals import plain
from meterbook.metering.jobs import Bounds, Measurement
from meterbook.money import Currency, percent_of
from meterbook.pricing.adjustments import differences
from meterbook.pricing.lines import Line
from meterbook.pricing.months import Months, by_month
from meterbook.pricing.rating import Rating

ClosedBy = Literal["watermark", "through", "forced"]


class BillTo(Struct, frozen=True):
    name: str
    address: str | None
    tax_id: str | None
    po_number: str | None
    note: str | None

    @classmethod
    def of(cls, one: Customer) -> "BillTo":
        return cls(one.name or one.id, one.address, one.tax_id, one.po_number, one.note)


class Posting(Struct, frozen=True):
    """What one document says about one period."""

    terms: Terms
    bounds: Bounds
    rated: tuple[Line, ...]  # the whole period, at the document's cut
    billed: tuple[Line, ...] | None  # what earlier documents came to; None on its first invoice
    months: Months  # `rated`, by the month of the usage
    billed_months: Months

    @classmethod
    def of(cls, terms: Terms, bounds: Bounds, measured: Measurement, rating: Rating) -> "Posting":
        return cls(
            terms, bounds, rating.lines, None, by_month(terms, measured.monthly, rating.amount), {}
        )


class Basis(Struct, frozen=True):
    postings: tuple[Posting, ...]  # the document's own period first
    seller: Seller
    bill_to: BillTo
    issued_at: datetime
    cut: int
    log_checksum: str
    closed_by: ClosedBy | None  # None on an amendment, which closes nothing
    amends: str | None = None


class Checksums(Struct, frozen=True):
    log: str  # of every event and decision up to the cut
    basis: str


class Invoice(Struct, frozen=True, kw_only=True):
    number: str | None  # None on a preview
    kind: Literal["invoice", "credit_note"]
    customer: str
    currency: str
    period_start: datetime
    period_end: datetime
    period: str
    timezone: str
    amends: str | None
    issued_at: datetime
    issue_date: date
    due_date: date
    subtotal: Decimal
    tax: Decimal
    total: Decimal
    lines: tuple[Line, ...]
    seller: Seller
    bill_to: BillTo
    closed_by: ClosedBy | None
    cut: int
    checksums: Checksums


def compose(basis: Basis) -> Invoice:
    own = basis.postings[0].terms
    currency, issued = own.currency, basis.issued_at.astimezone(ZoneInfo(own.timezone))
    billed_in = f"{issued:%B}" if basis.amends else _short(own.label)
    lines = [line for posting in basis.postings for line in _lines(posting, billed_in)]
    taxes = _tax_lines(lines, currency)
    total = currency.total(line.amount for line in [*lines, *taxes])
    return Invoice(
        number=None,
        kind="credit_note" if total < 0 else "invoice",
        customer=own.customer,
        currency=currency.code,
        period_start=own.period.start,
        period_end=own.period.end,
        period=own.label,
        timezone=own.timezone,
        amends=basis.amends,
        issued_at=basis.issued_at,
        issue_date=issued.date(),
        due_date=issued.date() + timedelta(days=basis.seller.days_to_pay),
        subtotal=currency.total(line.amount for line in lines),
        tax=currency.total(line.amount for line in taxes),
        total=total,
        lines=(*lines, *taxes),
        seller=basis.seller,
        bill_to=basis.bill_to,
        closed_by=basis.closed_by,
        cut=basis.cut,
        checksums=Checksums(basis.log_checksum, codec.checksum(codec.encode(basis))),
    )


def _lines(posting: Posting, billed_in: str) -> Iterator[Line]:
    terms = posting.terms
    if posting.billed is None:
        yield from (replace(line, tax_rate=terms.tax) for line in posting.rated)
        return
    for line in differences(posting.billed, posting.rated):
        words = f"{line.kind.capitalize()} for {terms.label}, billed in {billed_in}"
        yield replace(
            line,
            description=f"{words}: {line.description}",
            adjustment_for_period=terms.period.start,
            adjusted_period=terms.label,
            tax_rate=terms.tax,
        )


def _short(label: str) -> str:
    """April, for April 2026."""
    month, *rest = label.split()
    return month if len(rest) == 1 and month.isalpha() else label


def _tax_lines(lines: Sequence[Line], currency: Currency) -> list[Line]:
    taxed = defaultdict(list)
    for line in lines:
        if line.tax_rate:
            taxed[line.tax_rate].append(line.amount)
    bases = {rate: currency.total(amounts) for rate, amounts in taxed.items()}
    return [
        Line(
            kind="tax",
            description=f"Tax at {plain(rate)}% on {base:,f}",
            amount=currency.round(percent_of(base, rate)),
            tax_rate=rate,
            ref=f"tax.{place}",
        )
        for place, (rate, base) in enumerate(bases.items())
    ]
