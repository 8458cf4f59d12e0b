"""Commands that prove the books: verify, explain, evidence and reconcile."""

from typing import TYPE_CHECKING, Annotated

import typer

from meterbook.cli.frame import Limit, Number, Report, Session, app, command
from meterbook.cli.inputs import file_options
from meterbook.core import decimals
from meterbook.core.errors import Refused, quoted

if TYPE_CHECKING:
    from meterbook.ingest.options import FileOptions


@command(app, "verify")
def verify(
    session: Session,
    number: Annotated[
        str | None, typer.Argument(metavar="[NUMBER]", help="One document. Default: all.")
    ] = None,
    bundle: Annotated[
        str | None, typer.Option(metavar="FILE", help="Verify an evidence bundle, with no books.")
    ] = None,
) -> Report:
    """Check the log against its checksums, and recompute documents from it."""
    from meterbook.audit.evidence import verify_bundle
    from meterbook.cli.output import audit_pages
    from meterbook.events.store.integrity import Mismatch

    if bundle and number:
        raise Refused("give a document's number or --bundle, not both")
    result = verify_bundle(bundle) if bundle else session.open().verify(number)
    text = audit_pages.verification(result)
    return Report(result, text, result.mismatches, Mismatch, bool(result.mismatches))


@command(app, "explain", file_options)
def explain(
    session: Session,
    options: "FileOptions",
    number: Number,
    line: Annotated[
        int | None, typer.Option(metavar="N", help="One line, counted from 1, with its events.")
    ] = None,
    by_field: Annotated[
        str | None,
        typer.Option(metavar="FIELD", help="Divide each line's amount by a field of its events."),
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="FILE", help="Compare with the customer's own log.")
    ] = None,
    limit: Limit = None,
) -> Report:
    """Go from a document's lines to their tiers, their days and their raw events.

    Example: meterbook explain INV-000042 --line 3
    """
    from meterbook.audit.against import Disagreement
    from meterbook.cli.output import audit_pages
    from meterbook.ingest.options import FileOptions

    if against and (line or by_field):
        raise Refused(
            "--against compares the whole period, so it takes no --line and no --by-field"
        )
    if against:
        compared = session.open().compare(number, against, options)
        differs = bool(compared.disagreements or compared.rejected)
        text = audit_pages.comparison(compared, session.limit(limit))
        return Report(compared, text, compared.disagreements, Disagreement, differs)
    if options != FileOptions():
        raise Refused("options for reading a file go with --against")
    result = session.open().explain(number, line, limit=session.limit(limit), by_field=by_field)
    if by_field:
        return Report(result, audit_pages.shares(result), audit_pages.share_rows(result))
    rows = result.lines[0].events if line else audit_pages.day_rows(result)
    return Report(result, audit_pages.explanation(result, in_full=bool(line)), rows)


@command(app, "evidence")
def evidence(
    session: Session,
    number: Number,
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="A new file. Default: NUMBER.zip.")
    ] = None,
    customer: Annotated[
        str | None, typer.Option(metavar="ID", help="Only this child's share, and their events.")
    ] = None,
) -> Report:
    """Write a bundle from which the customer can recompute a document.

    It holds the document, its terms, the metered values of its events, and checksums.
    """
    name = "-".join(filter(None, [number, customer])).replace("/", "-")
    bundle = session.open().evidence(number, out or f"{name}.zip", customer=customer)
    return Report(bundle, [f"Wrote {bundle.file}, with {bundle.events:,} events."])


@command(app, "reconcile")
def reconcile(
    session: Session,
    threshold: Annotated[
        str | None,
        typer.Option(
            metavar="AMOUNT", help="More money than this opens a review. Default: the review floor."
        ),
    ] = None,
    runs: Annotated[bool, typer.Option("--runs", help="List the stored runs instead.")] = False,
) -> Report:
    """Compare rollups, documents, the ledger and counts with what they should be."""
    from meterbook.audit.differences import Difference
    from meterbook.cli.output import audit_pages

    if runs and threshold:
        raise Refused("--threshold is for a new run, and --runs only lists those that are stored")
    if runs:
        stored = session.open().reconciliations()
        return Report(stored, (line for run in stored for line in audit_pages.reconciliation(run)))
    if (amount := decimals.parse(threshold or "")) is None and threshold:
        raise Refused(f"--threshold: {quoted(threshold)} is not an amount")
    run = session.open().reconcile(amount)
    return Report(run, audit_pages.reconciliation(run), run.diffs, Difference, bool(run.diffs))
