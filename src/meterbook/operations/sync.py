"""Requests about documents at a payment processor."""

from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, field

from meterbook.operations.request import DryRun, Reason, Request, about

if TYPE_CHECKING:
    from meterbook.books import Books
    from meterbook.integrations.payments.sending import Synced
    from meterbook.invoicing.documents.sync_queue import InvoiceSync


class SyncRequest(Request):
    processor: Annotated[str, about("The payment processor, as in stripe.")]
    numbers: Annotated[
        list[str],
        about("Documents from before the link, to add.", "NUMBER"),
        Meta(max_length=1_000),
    ] = field(default_factory=list)
    since: Annotated[str | None, about("Add all those issued from this time.", "TIME")] = None
    dry_run: DryRun = False

    def run(self, books: "Books") -> "Synced":
        return books.sync.run(self.processor, *self.numbers, since=self.since, dry_run=self.dry_run)


class SyncSkip(Request):
    reason: Reason

    def run(self, books: "Books", number: str) -> "InvoiceSync":
        return books.sync.skip(number, self.reason)
