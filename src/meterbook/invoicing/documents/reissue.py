"""Cancels a document whose customer details were wrong, and issues it again."""

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from meterbook.accounts import account_store
from meterbook.catalog import catalog_store
from meterbook.core import names
from meterbook.core.errors import Refused
from meterbook.credits import grants
from meterbook.events.store.chain import Log
from meterbook.invoicing import closed_periods
from meterbook.invoicing.documents import invoices
from meterbook.invoicing.documents.inputs import BillTo
from meterbook.invoicing.documents.invoice import Draft, Invoice
from meterbook.invoicing.documents.invoices import Document


class Reissued(Struct, frozen=True):
    cancellation: Invoice
    replacement: Invoice


def reissue(log: Log, number: str, reason: str) -> Reissued:
    """With today's details of the customer and the seller. No amount changes."""
    reason = names.reason(reason)
    with log.database.write() as tx:
        old, catalog = invoices.find_intact(tx, number), catalog_store.current_catalog(tx)
        customer = account_store.load_accounts(tx, [old.invoice.customer])[
            old.invoice.customer
        ].customer
        if old.inputs.cancels:
            raise Refused(f"{number} cancels {old.inputs.cancels}, and cannot be reissued")
        if old.invoice.kind == "statement":
            raise Refused(f"{number} is a statement, which the customer was never sent")
        if later := invoices.replacement_of(tx, number):
            raise Refused(f"{number} was already reissued, as {later}")
        if customer.hold:
            raise Refused(f"{customer.id} is on hold, and gets no documents")
        details = {"bill_to": BillTo.of(customer), "seller": catalog.seller}
        if replace(old.inputs, **details) == old.inputs:
            raise Refused(
                f"{number} has today's details of the customer and the seller; mend those first."
                " A reissue changes no amount and no tax"
            )
        log.decide(tx, "invoice.reissue", f"reissued {number}", reason, invoice=number)
        again = replace(old.inputs, issued_at=log.now(), replaces=None)
        copies = replace(again, cancels=number), replace(again, replaces=number, **details)
        result = Reissued(*invoices.issue(tx, catalog, [*map(Draft, copies)]))
        _point_at(tx, old, str(result.replacement.number))
        account_store.bump_revision(tx, customer.id)
    return result


def _point_at(tx: Connection, old: Document, number: str) -> None:
    """What comes later names the document that stands."""
    for section in old.inputs.sections if old.inputs.purpose == "period" else ():
        period = closed_periods.find(tx, (section.subscription_id, section.heading.period.start))
        closed_periods.save(tx, [replace(period, invoice=number)])
    held = grants.load(tx, customers=[old.invoice.customer])
    grants.save(
        tx,
        (replace(grant, invoice=number) for grant in held if grant.invoice == old.invoice.number),
    )
