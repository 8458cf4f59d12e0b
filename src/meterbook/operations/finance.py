"""Requests that are held to what a person was shown, and comparisons that are kept to be read."""

from collections.abc import Sequence

from meterbook.books import Books
from meterbook.ingest.options import DateOrder, DecimalMark, FileOptions
from meterbook.invoicing.close import reviewed
from meterbook.invoicing.close.run import Closing
from meterbook.invoicing.documents import void_previews
from meterbook.invoicing.documents.void_previews import VoidPreview
from meterbook.invoicing.documents.voids import Voided
from meterbook.operations.request import Reason, Request
from meterbook.shadowing import kept, uploads
from meterbook.shadowing.kept import ShadowSummary
from meterbook.shadowing.report import Difference
from meterbook.shadowing.uploads import Upload


def due(books: Books, customer: str | None) -> Closing:
    return reviewed.due(books.log, customer)


class ReviewedClose(Request):
    customer: str
    reviewed: str  # the checksum of the documents that were shown

    def run(self, books: Books) -> Closing:
        return reviewed.issue(books.log, self.customer, self.reviewed)


def void_preview(books: Books, number: str) -> VoidPreview:
    return void_previews.preview(books.log, number)


class PreviewedVoid(Request):
    reason: Reason
    previewed: str  # the checksum of the preview

    def run(self, books: Books, number: str) -> Voided:
        return void_previews.void_as_previewed(books.log, number, self.reason, self.previewed)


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
        uploads.compare(books.log, id, upload, options, customers)


def kept_shadows(books: Books) -> Sequence[ShadowSummary]:
    return kept.summaries(books.log)


def kept_shadow(books: Books, id: str) -> tuple[ShadowSummary, Sequence[Difference]]:
    return kept.find(books.log, id)
