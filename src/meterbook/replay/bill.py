"""`bill`: the whole job in one call."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial

from msgspec import Struct

from meterbook.accounts import catalog_file
from meterbook.accounts.editing import edits
from meterbook.accounts.editing.edits import Manner
from meterbook.books import Books
from meterbook.core.errors import Refused
from meterbook.core.instants import Clock, system_clock, to_micros
from meterbook.events.corrections import current_view
from meterbook.events.imports import Route
from meterbook.events.store.sorting import sorter
from meterbook.ingest.files.input_files import FilePath
from meterbook.ingest.files.rate_card_rows import beside
from meterbook.ingest.files.reading import Reader
from meterbook.ingest.files.spool import ImportSpool
from meterbook.ingest.importing import Ingested, deliver, summed
from meterbook.ingest.options import FileOptions, Progress, Wanted, no_progress
from meterbook.invoicing.close.blocks import Blocked
from meterbook.invoicing.close.cutoff import CloseOptions
from meterbook.invoicing.close.run import close
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.late_usage.reviews import Review
from meterbook.invoicing.unbilled.entries import Unbilled
from meterbook.replay.arrivals import SCHEMA, Arrivals
from meterbook.replay.timeline import Replay, TestClock, periods_through
from meterbook.storage import setup
from meterbook.storage.database import Location


class Bill(Struct, frozen=True):
    issued: Sequence[Invoice]
    blocked: Sequence[Blocked]
    waiting_for: Sequence[str]  # always empty: the files are taken as complete
    held: Sequence[Review]
    unbilled: Sequence[Unbilled]
    events: Ingested
    replayed: bool


def bill(
    *files: FilePath,
    config: FilePath,
    options: FileOptions = FileOptions(),
    clock: Clock = system_clock,
    keep: Location | None = None,
    progress: Progress = no_progress,
) -> Bill:
    """Bill the files as if they were complete. With `keep`, the books stay there, as a sandbox."""
    catalog, now = catalog_file.load(config, beside(config)), TestClock(clock())
    with ExitStack() as stack:
        books = stack.enter_context(Books(stack.enter_context(setup.scratch()), clock=now))
        edits.apply(books.log, catalog, Manner(dry_run=True))  # its mistakes, before a long read
        spool = stack.enter_context(closing(ImportSpool()))
        wanted = partial(Wanted.by, catalog.catalog.meters.values())
        reader = Reader(spool, options, wanted, to_micros(now()), progress, replay=True)
        import_files = [reader.file(file) for file in files]
        if not any(file.events or file.rejects for file in import_files):
            raise Refused(f"there are no events in {', '.join(file.name for file in import_files)}")
        if keep is not None:
            books = stack.enter_context(_new_sandbox(keep, now))
        replayed = any(file.has_arrivals for file in import_files)
        if replayed or catalog.catalog.has_seats_in_advance:  # which are billed as they are added
            arrivals = Arrivals(stack.enter_context(sorter(SCHEMA)), import_files)
            results = Replay(books.log, now, catalog, arrivals).run(progress)
        else:
            edits.apply(books.log, catalog, Manner())
            results = [deliver(books.log, file, Route(), progress) for file in import_files]
        blocked: Sequence[Blocked] = []
        if last := current_view(books.log).last_at():
            now.move_to(
                max((terms.period.end for terms in periods_through(books.log, last)), default=last)
            )
            blocked = close(books.log, CloseOptions(last_event=last, complete=True)).blocked
        events = summed(books.log, results, import_files)
        return Bill(
            books.invoices.list(),
            blocked,
            [],
            books.reviews.list(),
            books.unbilled(),
            events,
            replayed,
        )


def _new_sandbox(location: Location, clock: Clock) -> Books:
    books = Books(location, clock=clock, sandbox=True)
    if books.history() or books.events.imports():
        books.disconnect()
        raise Refused(f"{books.log.database.name} already holds books; keep these somewhere new")
    return books
