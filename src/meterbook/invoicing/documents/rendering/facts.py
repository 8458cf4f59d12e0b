"""What the sheet and the e-invoice must agree on about a document."""

from datetime import date
from zoneinfo import ZoneInfo

from meterbook.core.instants import MICROSECOND
from meterbook.invoicing.documents.invoice import Invoice


def is_payable(invoice: Invoice) -> bool:
    """One that only undoes a credit note is not: the invoice that it counts with asks for that."""
    undoes = invoice.cancels or invoice.purpose == "write_off"
    return invoice.total > 0 and not (invoice.paid_by or undoes)


def has_a_period(invoice: Invoice) -> bool:
    """The others are for one day."""
    return invoice.purpose not in ("one_off", "prepaid", "commitment")


def local_days(invoice: Invoice) -> tuple[date, date]:
    """The first and the last of its period, on the customer's calendar."""
    zone, last = ZoneInfo(invoice.timezone), invoice.period_end - MICROSECOND
    return invoice.period_start.astimezone(zone).date(), last.astimezone(zone).date()
