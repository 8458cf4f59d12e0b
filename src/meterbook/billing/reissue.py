"""Cancels a document whose customer details were wrong, and issues it again."""

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook import names
from meterbook.billing import closed, grants, invoices
from meterbook.billing.basis import BillTo
from meterbook.billing.documents import Draft, Invoice
from meterbook.billing.invoices import Document
from meterbook.catalog import store
from meterbook.errors import Refused
from meterbook.log.chain import Log


class Reissued(Struct, frozen=True):
    cancellation: Invoice
    replacement: Invoice


def reissue(log: Log, number: str, reason: str) -> Reissued:
    """With today's details of the customer and the seller. No amount changes."""
    reason = names.reason(reason)
    with log.database.write() as tx:
        old, catalog = invoices.find_intact(tx, number), store.current_catalog(tx)
        customer = store.load_accounts(tx, [old.invoice.customer])[old.invoice.customer].customer
        if old.basis.cancels:
            raise Refused(f"{number} cancels {old.basis.cancels}, and cannot be reissued")
        if later := invoices.replacement_of(tx, number):
            raise Refused(f"{number} was already reissued, as {later}")
        if customer.hold:
            raise Refused(f"{customer.id} is on hold, and gets no documents")
        details = {"bill_to": BillTo.of(customer), "seller": catalog.seller}
        if replace(old.basis, **details) == old.basis:
            raise Refused(
                f"{number} has today's details of the customer and the seller; mend those first."
                " A reissue changes no amount and no tax"
            )
        log.decide(tx, "invoice.reissue", f"reissued {number}", reason, invoice=number)
        again = replace(old.basis, issued_at=log.now(), replaces=None)
        copies = replace(again, cancels=number), replace(again, replaces=number, **details)
        result = Reissued(*invoices.issue(tx, catalog, [*map(Draft.of, copies)]))
        _point_at(tx, old, str(result.replacement.number))
        store.bump_revision(tx, customer.id)
    return result


def _point_at(tx: Connection, old: Document, number: str) -> None:
    """What comes later names the document that stands."""
    if old.basis.purpose == "period":
        period = closed.find(tx, (old.subscription_id, old.invoice.period_start))
        closed.save(tx, [replace(period, invoice=number)])
    held = grants.load(tx, customers=[old.invoice.customer])
    grants.save(
        tx, (replace(one, invoice=number) for one in held if one.invoice == old.invoice.number)
    )
