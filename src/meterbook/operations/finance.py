"""Requests that are held to what a person was shown, and comparisons that are kept to be read."""

from meterbook.books import Books
from meterbook.ingest.options import DateOrder, DecimalMark, FileOptions
from meterbook.invoicing.close.run import Closing
from meterbook.invoicing.documents.voids import Voided
from meterbook.operations.request import Reason, Request
from meterbook.shadowing.uploads import Upload


class ReviewedClose(Request):
    customer: str
    reviewed: str  # the checksum of the documents that were shown

    def run(self, books: Books) -> Closing:
        return books.issue_reviewed(self.customer, self.reviewed)


class PreviewedVoid(Request):
    reason: Reason
    previewed: str  # the checksum of the preview

    def run(self, books: Books, number: str) -> Voided:
        return books.void_as_previewed(number, self.reason, self.previewed)


class ShadowUpload(Request):
    customers: str = ""  # one on each line
    customer_column: str | None = None
    period_start_column: str | None = None
    total_column: str | None = None
    currency: str | None = None
    date_order: DateOrder | None = None
    decimal: DecimalMark | None = None
    timezone: str | None = None
    encoding: str | None = None
    sheet: str | None = None

    def run(self, books: Books, id: str, upload: Upload) -> None:
        columns = {
            "customer": self.customer_column,
            "period_start": self.period_start_column,
            "total": self.total_column,
        }
        options = FileOptions(
            map={field: column for field, column in columns.items() if column},
            set={"currency": self.currency} if self.currency else {},
            date_order=self.date_order,
            decimal=self.decimal,
            timezone=self.timezone,
            encoding=self.encoding,
            sheet=self.sheet,
        )
        customers = [*filter(None, map(str.strip, self.customers.splitlines()))]
        books.keep_shadow(id, upload, options, customers)
