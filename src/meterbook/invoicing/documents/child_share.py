"""What a child sees of their parent's document."""

from msgspec.structs import replace

from meterbook.core.errors import NotFound, quoted
from meterbook.invoicing.documents.inputs import (
    BillTo,
)
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.rating.shares import as_seen_by


def share_of(invoice: Invoice, child: str) -> Invoice:
    """A statement of one child's part of their parent's document."""
    own = next((share for share in invoice.shares if share.customer == child), None)
    if own is None or child == invoice.customer:
        raise NotFound(f"{invoice.number} has no share for a child {quoted(child)}")
    return replace(
        invoice,
        kind="statement",
        customer=child,
        paid_by=invoice.bill_to.name,
        bill_to=BillTo(child, None, None, None, None),
        lines=as_seen_by(child, invoice.lines),
        shares=(),
        subtotal=own.subtotal,
        tax=own.tax,
        total=own.total,
    )
