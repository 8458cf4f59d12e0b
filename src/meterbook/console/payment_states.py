"""How far a document has been paid, in the words of the console and the portal."""

from collections.abc import Sequence
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from meterbook.books import Books
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.documents.invoices import Related
from meterbook.payments.payment import Payment
from meterbook.payments.receivables import Receivable


class PaymentState(Struct, frozen=True):
    """It holds no reference and no reason, so a customer may see all of it."""

    words: str
    open: Decimal | None = None  # negative if it is owed to the customer
    days_overdue: int = 0
    has_failed: bool = False

    @property
    def is_cancelled(self) -> bool:
        return self.words in ("void", "replaced")


def state_of(document: Invoice, owed: Receivable, is_replaced: bool) -> PaymentState | None:
    """None for a document that only corrects another, and so has no state of its own."""
    if is_replaced:
        return PaymentState("replaced")
    if document.number != owed.number:
        return None
    if owed.is_void:
        return PaymentState("void", owed.open)
    if document.kind == "statement":
        return None
    if owed.open > 0:
        words = "part paid" if owed.state == "part_paid" else "unpaid"
        return PaymentState(words, owed.open, owed.days_overdue, bool(owed.failed_at))
    if owed.state in ("paid", "credited") and owed.total <= 0:
        return PaymentState("settled" if owed.total else "nothing to pay", owed.open)
    return PaymentState(owed.state.replace("_", " "), owed.open)


def states_of(books: Books, documents: Sequence[Invoice]) -> dict[str | None, PaymentState | None]:
    numbers = [str(document.number) for document in documents]
    owed, replaced = books.payments.standing_of(numbers), books.payments.replaced_among(numbers)
    return {
        number: state_of(document, owed[number], number in replaced)
        for number, document in zip(numbers, documents, strict=True)
    }


def cancellations_of(
    books: Books, shares: Sequence[Invoice]
) -> dict[str | None, PaymentState | None]:
    """A child may know that their parent's document is void or replaced, and not what is paid."""
    states = states_of(books, [replace(share, kind="invoice") for share in shares])
    return {
        number: PaymentState(state.words) if state and state.is_cancelled else None
        for number, state in states.items()
    }


def where_to_pay(related: Related, payments: Sequence[Payment]) -> str | None:
    """The processor's page, unless it would collect what is no longer owed."""
    there, owed = related.invoice_sync, related.receivable
    if not there or there.state != "open" or there.number != owed.number:
        return None
    # It does not know of what was paid another way, and would ask for that again.
    own = [its for its in payments if not its.processor]
    taken_back = {its.reverses for its in payments}
    if any((its.amount > 0 or its.applied > 0) and its.id not in taken_back for its in own):
        return None
    is_owed = owed.open > 0 and not owed.is_void
    return there.url if is_owed and (there.url or "").startswith("https://") else None
