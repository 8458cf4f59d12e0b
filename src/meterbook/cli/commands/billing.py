"""Commands that bill: bill, close, invoices, reviews and unbilled."""

import sys
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from meterbook.cli.frame import Number, OneCustomer, Report, Session, app, command, group, say
from meterbook.cli.inputs import Files, file_options, progress_bar
from meterbook.cli.options import options_of
from meterbook.core.errors import Refused
from meterbook.operations.billing import (
    CloseRequest,
    Reissue,
    ReviewApproval,
    ReviewWaiver,
    Void,
    WriteOff,
)

if TYPE_CHECKING:
    from meterbook.ingest.options import FileOptions

invoices = group("invoices", "Show, render, void and reissue invoices and credit notes.")
reviews = group("reviews", "Approve or waive the amounts that are held for a person.")


@command(app, "bill", file_options, uses_books=False)
def bill(
    session: Session,
    options: "FileOptions",
    files: Files,
    config: Annotated[str, typer.Option(metavar="FILE", help="The catalog.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write each document here, as PDF, HTML and JSON."),
    ] = None,
    keep: Annotated[
        str | None, typer.Option(metavar="PATH|URL", help="Keep the books here, as a sandbox.")
    ] = None,
) -> Report:
    """Bill files in one step, on throwaway books.

    The files are taken as complete. If they have an ingested_at field, they are replayed in that
    order, so grace, adjustments and holds appear as they would have. It exits with 1 if there are
    rows that nothing bills, unless a meter's `unless` leaves them out.

    Example: meterbook bill usage.jsonl --config billing.toml
    """
    from meterbook.cli.output import pages
    from meterbook.invoicing.documents.rendering.document_files import write_all
    from meterbook.replay.bill import bill

    try:
        if out:
            out.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise Refused(f"--out: {out}: {error.strerror}") from error
    progress = progress_bar(session)
    result = bill(
        *files, config=config, options=options, clock=session.clock, keep=keep, progress=progress
    )
    unwritten = write_all(result.issued, out) if out else []
    for problem in unwritten[:5]:
        say(problem)
    unsettled = result.events.needs_a_person or bool(result.blocked or unwritten)
    unsettled |= any(entry.unexpected for entry in result.unbilled)
    return Report(
        result,
        pages.bill(result),
        pages.invoice_rows(result.issued),
        needs_a_person=unsettled,
        notes=chain(pages.intake_notes(result.events), pages.bill_notes(result)),
    )


@command(app, "draft", file_options, uses_books=False)
def draft(
    session: Session,
    options: "FileOptions",
    file: Annotated[str | None, typer.Argument(metavar="FILE")] = None,
    llm: Annotated[
        bool, typer.Option("--llm", help="In place of FILE: bill LLM calls at list prices.")
    ] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="With --llm: the folder to write to.")
    ] = None,
    markup: Annotated[
        str | None, typer.Option(metavar="PERCENT", help="With --llm: add this to every price.")
    ] = None,
    refresh: Annotated[
        bool, typer.Option("--refresh", help="With --llm: renew the prices in DIR.")
    ] = False,
) -> Report:
    """Print a catalog that fits a usage file, with the command to bill it.

    Example: meterbook draft usage.csv > billing.toml
    """
    if llm and out and file is None:
        from meterbook.drafting.llm.draft import draft_llm

        drafted = draft_llm(out, markup, refresh, session.clock)
        return Report(drafted, drafted.lines(), needs_a_person=bool(drafted.lacking_a_band))
    if file is None or llm or out or markup or refresh:
        raise Refused("give either a FILE, or --llm --out DIR with any --markup or --refresh")

    from meterbook.drafting.draft import draft

    result = draft(file, options, session.clock, progress_bar(session))
    if not sys.stdout.isatty():
        for note in result.notes:
            say(note)
        say(f"Set the prices, save the catalog as billing.toml, then run:\n  {result.command}")
    return Report(result, result.catalog.split("\n")[:-1])


@command(app, "close", options_of(CloseRequest, flags={"customers": "--customer"}))
def close(session: Session, request: CloseRequest) -> Report:
    """Issue what the watermark allows, and look for late usage.

    With --dry-run it is the preview, and --through may then be in the future.

    Example: meterbook close --through 2026-04-01 --dry-run
    """
    from meterbook.cli.output import pages

    result = request.run(session.open())
    return Report(
        result,
        pages.closing(result, request.dry_run),
        pages.invoice_rows(result.issued),
        needs_a_person=bool(result.blocked),
        notes=pages.blocked(result),
    )


@command(app, "unbilled")
def unbilled(session: Session) -> Report:
    """Put a figure on all usage that is known but not billed, and say why."""
    from meterbook.cli.output import pages
    from meterbook.invoicing.unbilled.entries import Unbilled

    entries = session.open().unbilled()
    return Report(entries, pages.unbilled(entries), kind=Unbilled)


@command(invoices, "list")
def list_invoices(
    session: Session,
    customer: OneCustomer = None,
    statements: Annotated[
        bool, typer.Option("--statements", help="Also those of skipped invoices of zero.")
    ] = False,
) -> Report:
    """List documents in the order that they were issued."""
    from meterbook.cli.output import pages

    listed = session.open().invoices.list(customer, statements=statements)
    return Report(listed, pages.invoice_table(listed), pages.invoice_rows(listed))


@command(invoices, "show")
def show_invoice(session: Session, number: Number) -> Report:
    """Show one document with its lines."""
    from meterbook.cli.output import pages

    documents = session.open().invoices
    invoice, related = documents.show(number), documents.related(number)
    return Report(invoice, pages.invoice_in_full(invoice, related), pages.line_rows(invoice))


@command(invoices, "reissue", options_of(Reissue))
def reissue_invoice(session: Session, request: Reissue, number: Number) -> Report:
    """Cancel a document by credit note, and issue it again with today's names and addresses.

    Mend the details or the tax first, with `customers change` or the catalog. No amount changes
    without --retax.

    Example: meterbook invoices reissue INV-000042 --reason "wrong company name"
    """
    from meterbook.cli.output import pages

    result = request.run(session.open(), number)
    issued = [result.cancellation, result.replacement, *result.credit_notes]
    issued[:0] = filter(None, [result.write_off_reversal])
    notes = [
        f"{its} bills the same period with the old tax; reissue it too."
        for its in result.still_to_retax
    ]
    return Report(
        result, [*pages.invoice_table(issued), *notes], pages.invoice_rows(issued), notes=notes
    )


@command(invoices, "void", options_of(Void))
def void_invoice(session: Session, request: Void, number: Number) -> Report:
    """Cancel an invoice by credit note, for good. Nothing on it is billed again.

    Grants get back what they paid of it.

    Example: meterbook invoices void INV-000042 --reason "they were still on a trial"
    """
    from meterbook.cli.output import pages

    result = request.run(session.open(), number)
    issued = [*filter(None, [result.write_off_reversal, result.cancellation, result.remainder])]
    return Report(result, pages.in_full(issued), pages.invoice_rows(issued))


@command(invoices, "write-off", options_of(WriteOff))
def write_off(session: Session, request: WriteOff, number: Number) -> Report:
    """Give up what is open of an invoice, by a credit note that is booked to bad debt.

    Example: meterbook invoices write-off INV-000042 --reason "they are insolvent"
    """
    from meterbook.cli.output import pages

    note = request.run(session.open(), number)
    return Report(note, pages.invoice(note), pages.invoice_rows([note]))


@command(invoices, "render")
def render_invoice(
    session: Session,
    number: Number,
    out: Annotated[str, typer.Option(metavar="FILE", help="A new .pdf, .html or .xml file.")],
) -> Report:
    """Write a document as the customer is to see it.

    It is in the customer's locale. A PDF holds an EN 16931 e-invoice (Factur-X) if the document has
    all that one needs. An .xml file is that e-invoice alone; if there can be none, the command says
    what is missing.

    Example: meterbook invoices render INV-000042 --out INV-000042.pdf
    """
    session.open().render(number, out)
    return Report({"number": number, "file": out}, [f"Wrote {out}."])


@command(reviews, "list")
def list_reviews(
    session: Session,
    everything: Annotated[
        bool, typer.Option("--all", help="Also those that are no longer open.")
    ] = False,
) -> Report:
    """List the open reviews."""
    from meterbook.cli.output import pages
    from meterbook.invoicing.late_usage.reviews import Review

    listed = session.open().reviews.list(all=everything)
    return Report(listed, pages.reviews(listed), kind=Review)


@command(reviews, "groups")
def review_groups(session: Session) -> Report:
    """List the open reviews by their cause, such as one source's outage.

    To decide a whole group, name any of its reviews and add --group.

    Example: meterbook reviews approve 3 --group --reason "the queue was down"
    """
    from meterbook.cli.output import pages
    from meterbook.invoicing.late_usage.review_groups import ReviewGroup

    found = session.open().reviews.groups()
    return Report(found, pages.review_groups(found), kind=ReviewGroup)


@command(reviews, "show")
def show_review(session: Session, review: Annotated[int, typer.Argument(metavar="ID")]) -> Report:
    """Show the lines that a review would post."""
    from meterbook.cli.output import pages

    held = session.open().reviews.show(review)
    text = [
        *pages.reviews([held]),
        "",
        *pages.lines(held.lines, f"Due {held.currency}", held.amount),
    ]
    return Report(held, text, held.lines)


@command(reviews, "approve", options_of(ReviewApproval, "ids"))
def approve(session: Session, request: ReviewApproval) -> Report:
    """Let held amounts be posted. All are approved, or none.

    Example: meterbook reviews approve 3 4 --reason "confirmed with the customer"
    """
    from meterbook.cli.output import pages

    decided = request.run(session.open())
    return Report(decided, pages.reviews(decided))


@command(reviews, "waive", options_of(ReviewWaiver, "ids"))
def waive(session: Session, request: ReviewWaiver) -> Report:
    """Give up the late events of held adjustments, for good. All are waived, or none.

    What was approved before, backfills included, stays due.
    """
    from meterbook.cli.output import pages

    decided = request.run(session.open())
    return Report(decided, pages.reviews(decided))
