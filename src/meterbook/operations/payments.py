"""Requests that record what has been paid."""

from typing import TYPE_CHECKING, Annotated

from msgspec.structs import asdict

from meterbook.operations.request import OptionalReason, Reason, Request, about

if TYPE_CHECKING:
    from meterbook.books import Books
    from meterbook.payments.recording import Recorded

Invoice = Annotated[str, about("The invoice.", "NUMBER")]
Reference = Annotated[str, about("The bank's or the processor's. A repeat changes nothing.")]
Date = Annotated[str | None, about("When the money moved. Default: now.", "TIME")]


class NewPayment(Request):
    invoice: Invoice
    reference: Reference
    amount: Annotated[str | None, about("Default: all that is open.", "AMOUNT")] = None
    date: Date = None

    def run(self, books: "Books") -> "Recorded":
        return books.payments.add(**asdict(self))


class NewRefund(Request):
    invoice: Annotated[str, about("The invoice, or the credit note.", "NUMBER")]
    reference: Reference
    amount: Annotated[str | None, about("Default: all that is owed to them.", "AMOUNT")] = None
    date: Date = None
    reason: OptionalReason = None

    def run(self, books: "Books") -> "Recorded":
        return books.payments.refund(**asdict(self))


class PaymentFailure(Request):
    invoice: Invoice
    reference: Reference
    date: Date = None
    reason: OptionalReason = None

    def run(self, books: "Books") -> "Recorded":
        return books.payments.fail(**asdict(self))


class CreditApplication(Request):
    credit: Annotated[str, about("A credit note, or an invoice that is overpaid.", "NUMBER")]
    invoice: Invoice
    amount: Annotated[str | None, about("Default: as much as can be.", "AMOUNT")] = None
    reference: Annotated[str | None, about("To apply the same again, give a new one.")] = None

    def run(self, books: "Books") -> "Recorded":
        return books.payments.apply(**asdict(self))


class PaymentReversal(Request):
    reason: Reason

    def run(self, books: "Books", payment: int) -> "Recorded":
        return books.payments.reverse(payment, self.reason)


class CatchUp(Request):
    through: Annotated[str, about("For the documents that were issued before this.", "TIME")]
    reason: Reason
    but_for: Annotated[list[str] | None, about("One that is still unpaid.", "NUMBER")] = None

    def run(self, books: "Books") -> "list[Recorded]":
        return list(books.payments.catch_up(self.through, self.reason, but_for=self.but_for or ()))
