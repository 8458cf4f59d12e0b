"""What a child sees of their parent's document."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from meterbook.core.decimals import minus, total
from meterbook.core.errors import NotFound, quoted
from meterbook.core.tax import rates_of
from meterbook.invoicing.documents.inputs import (
    BillTo,
)
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.documents.tax import TaxAmount
from meterbook.rating.lines import Line, total_of
from meterbook.rating.shares import as_seen_by


def share_of(invoice: Invoice, child: str) -> Invoice:
    """A statement of one child's part of their parent's document."""
    own = next((share for share in invoice.shares if share.customer == child), None)
    if own is None or child == invoice.customer:
        raise NotFound(f"{invoice.number} has no share for a child {quoted(child)}")
    lines = as_seen_by(child, invoice.lines)
    return replace(
        invoice,
        kind="statement",
        customer=child,
        paid_by=invoice.bill_to.name,
        bill_to=BillTo(child, None, None, None, None),
        lines=lines,
        taxes=tuple(_taxes(invoice, child, lines)),
        shares=(),
        subtotal=own.subtotal,
        tax=own.tax,
        total=own.total,
    )


def _taxes(invoice: Invoice, child: str, lines: Sequence[Line]) -> Iterator[TaxAmount]:
    for tax in invoice.taxes:
        nothing = minus(tax.amount, tax.amount)
        amount = total((its.amount for its in tax.shares if its.customer == child), nothing)
        if bearing := [its for its in lines if its.is_a_charge and tax.rate in rates_of(its.tax)]:
            taxable = minus(total_of(bearing), amount if tax.is_included else nothing)
            yield replace(tax, taxable=taxable, amount=amount, shares=())
