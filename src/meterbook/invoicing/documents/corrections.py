"""What voids, write-offs and reissues share."""

from collections.abc import Sequence

from sqlalchemy import Connection

from meterbook.accounts import account_store
from meterbook.accounts.account import Account
from meterbook.catalog import catalog_store
from meterbook.core.errors import Refused
from meterbook.events.store import chain
from meterbook.events.store.chain import Log
from meterbook.invoicing.documents import invoices
from meterbook.invoicing.documents.credit_notes import lines_named
from meterbook.invoicing.documents.inputs import BillTo, InvoiceInputs, Part, Purpose
from meterbook.invoicing.documents.invoice import Draft, Invoice
from meterbook.invoicing.documents.invoices import Document
from meterbook.payments import receivables


class Correction:
    """Of one document, inside a write transaction."""

    def __init__(self, log: Log, tx: Connection, number: str) -> None:
        self.log, self.tx, self.number, self.now = log, tx, number, log.now()
        self.document = invoices.find_intact(tx, number)
        self.catalog, name = catalog_store.current_catalog(tx), self.document.invoice.customer
        self.account: Account = account_store.load_accounts(tx, [name])[name]
        self.currency = self.document.inputs.heading.currency
        self.receivable = receivables.find(tx, number, self.now)
        self.history = invoices.originals_in(tx, name, self.currency.code)

    def counted_with_it(self, *kinds: str) -> list[Document]:
        """It and its credit notes; or only those of some of the kinds in `receivables`."""
        numbers = set(receivables.numbers_with(self.tx, self.number, *kinds))
        return [its for its in self.history if its.invoice.number in numbers]

    def refuse_if_on_hold(self) -> None:
        if self.account.customer.hold:
            raise Refused(f"{self.account.customer.id} is on hold, and gets no documents")

    def new_inputs(self, purpose: Purpose) -> InvoiceInputs:
        head = chain.head_of(self.tx)
        return InvoiceInputs(
            purpose=purpose,
            heading=self.document.inputs.heading,
            seller=self.catalog.seller,
            bill_to=BillTo.of(self.account.customer),
            issued_at=self.now,
            cut=head.seq,
            log_checksum=head.checksum,
        )

    def words_for(self, what: str, part: Part, among: int) -> str:
        return what if among == 1 else f"{what} ({lines_named(self.document, part)})"

    def issue(self, every: Sequence[InvoiceInputs]) -> list[Invoice]:
        # A close that has not seen these must start again.
        account_store.bump_revision(self.tx, self.account.customer.id)
        return invoices.issue(self.tx, self.catalog, [*map(Draft, every)])
