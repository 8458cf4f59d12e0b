"""Requests about stored events and their sources."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta
from msgspec.structs import asdict

from meterbook.operations.request import DryRun, OptionalReason, Reason, Request, about

if TYPE_CHECKING:
    from meterbook.books import Books
    from meterbook.events.corrections import Voiding
    from meterbook.events.watermark import Positions
    from meterbook.ingest.importing import Ingested
    from meterbook.invoicing.idempotency import IdempotencyKey


class Correction(Request):
    reason: Reason
    events: Annotated[
        list[dict[str, Any]],
        about("Whole events. Each replaces the one with its customer, type and id."),
        Meta(min_length=1, max_length=10_000),
    ]
    dry_run: DryRun = False

    def run(self, books: "Books", key: "IdempotencyKey | None" = None) -> "Ingested":
        from meterbook.ingest.importing import Ingested

        work = partial(books.record, **asdict(self), correct=True)
        return books.once(None if self.dry_run else key, Ingested, work)


class Void(Request):
    reason: Reason
    customer: Annotated[str, about("The event's customer.")]
    type: Annotated[str, about("The event's type.")]
    id: Annotated[str, about("The event's id.")]
    dry_run: DryRun = False

    def run(self, books: "Books") -> None:
        books.events.void(**asdict(self))


class ImportVoid(Request):
    reason: Reason
    dry_run: DryRun = False

    def run(self, books: "Books", import_id: int) -> "Voiding":
        return books.events.void_import(import_id, self.reason, dry_run=self.dry_run)


class Dismissal(Request):
    reason: Reason
    unseen: Annotated[bool, about("Also those that have come since they were listed.")] = False

    def run(self, books: "Books") -> dict[str, int]:
        return books.events.dismiss(self.reason, unseen=self.unseen)


class Retirement(Request):
    reason: OptionalReason = None
    producer: Annotated[
        str | None, about("Only this producer. It writes off its missing events.", "ID")
    ] = None

    def run(self, books: "Books", source: str) -> "Positions":
        return books.sources.retire(source, self.reason, producer=self.producer)
