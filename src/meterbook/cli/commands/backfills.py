"""Commands about backfills."""

from meterbook.cli.frame import Name, Report, Session, command, group
from meterbook.cli.options import options_of
from meterbook.cli.output.text import table
from meterbook.operations.billing import BackfillApproval, BackfillRejection

backfills = group("backfills", "Approve or reject staged events.")


@command(backfills, "list")
def list_backfills(session: Session) -> Report:
    """List backfills."""
    from meterbook.events.staging import Backfill

    found = session.open().backfills.list()
    rows = (
        (backfill.name, backfill.state, backfill.opened_at, backfill.staged) for backfill in found
    )
    return Report(found, table(["name", "state", "opened", ">staged"], rows), kind=Backfill)


@command(backfills, "show")
def show_backfill(session: Session, name: Name) -> Report:
    """Show what approving a backfill would add to each period."""
    from meterbook.cli.output import pages
    from meterbook.invoicing.unbilled.entries import Unbilled

    preview = session.open().backfills.show(name)
    text = [f"The backfill {name} is {preview.state}."]
    if preview.state == "staged":
        text += [
            f"Approving it now: {pages.counts(preview.counts)}.",
            *pages.unbilled(preview.worth),
        ]
    return Report(preview, text, preview.worth, Unbilled)


@command(backfills, "approve", options_of(BackfillApproval, staged=None))
def approve_backfill(session: Session, request: BackfillApproval, name: Name) -> Report:
    """Add a backfill to the log. It is billable at any age, but the size bound still holds.

    It is refused if the backfill has changed since `backfills show` showed it.
    """
    from meterbook.cli.output import pages

    counts = request.run(session.open(), name)
    text = [f"Approved {name}: {pages.counts(counts)}."]
    return Report(counts, text, needs_a_person=bool(counts.conflict))


@command(backfills, "reject", options_of(BackfillRejection, staged=None))
def reject_backfill(session: Session, request: BackfillRejection, name: Name) -> Report:
    """End a backfill without billing it, unless it has changed since it was shown."""
    request.run(session.open(), name)
    return Report({"name": name, "state": "rejected"}, [f"Rejected {name}."])
