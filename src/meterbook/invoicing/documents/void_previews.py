"""What a void would do. It is found by voiding and rolling back, so the two cannot disagree."""

from collections.abc import Sequence
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, select

from meterbook.core import codec, names
from meterbook.core.decimals import minus
from meterbook.core.errors import Refused
from meterbook.credits import grants
from meterbook.events.store.chain import Log
from meterbook.invoicing.close.previews import checksum_of
from meterbook.invoicing.documents import invoices
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.documents.voids import Voided, void_within
from meterbook.payments import receivables
from meterbook.payments.receivables import Receivable
from meterbook.storage.schema import documents


class GrantChange(Struct, frozen=True):
    id: int
    title: str
    unit: str
    before: Decimal  # what is left of it
    after: Decimal

    @property
    def change(self) -> Decimal:
        return minus(self.after, self.before)


class VoidPreview(Struct, frozen=True):
    documents: Sequence[Invoice]  # they have no numbers
    before: Receivable
    after: Receivable
    grants: Sequence[GrantChange]

    @property
    def checksum(self) -> str:
        money = [(its.paid, its.written_off, its.open) for its in (self.before, self.after)]
        return codec.checksum(checksum_of(self.documents), money, self.grants)


def preview(log: Log, number: str) -> VoidPreview:
    with log.database.write(dry_run=True) as tx:
        _, found = _void(log, tx, number, "a preview")
    return found


def void_as_previewed(log: Log, number: str, reason: str, previewed: str) -> Voided:
    """`previewed` is the checksum of the preview."""
    reason = names.reason(reason)
    with log.database.write() as tx:
        voided, done = _void(log, tx, number, reason)
        if done.checksum != previewed:
            raise Refused(
                f"what a void of {number} would do has changed since you looked, so nothing was"
                " voided; look at it again"
            )
    return voided


def _void(log: Log, tx: Connection, number: str, reason: str) -> tuple[Voided, VoidPreview]:
    before = receivables.find(tx, number, log.now())
    held = {grant.id: grant.balance for grant in grants.load(tx, customers=[before.customer])}
    count = invoices.count_of(tx, before.customer)
    voided = void_within(log, tx, number, reason)
    changes = [
        GrantChange(grant.id, grant.shown_title, grant.unit, held[grant.id], grant.balance)
        for grant in grants.load(tx, customers=[before.customer])
        if held.get(grant.id, grant.balance) != grant.balance
    ]
    issued = [replace(its, number=None) for its in _after(tx, before.customer, count)]
    return voided, VoidPreview(issued, before, receivables.find(tx, number, log.now()), changes)


def _after(tx: Connection, customer: str, count: int) -> list[Invoice]:
    """With any reversal of another invoice's write-off, which `Voided` does not list."""
    query = select(documents.c.body).where(documents.c.customer == customer)
    bodies = tx.scalars(query.order_by(documents.c.id).offset(count))
    return [codec.decode(body, Invoice) for body in bodies]
