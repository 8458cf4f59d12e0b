"""Commands about what the books keep, and for how long."""

from typing import Annotated

import typer

from meterbook.cli.frame import DryRun, Reason, Report, Session, app, command
from meterbook.core.display import counted, day, some
from meterbook.core.errors import Refused

_MOST_HOLDS = 20


@command(app, "erase")
def erase(
    session: Session,
    customer: Annotated[str, typer.Option(metavar="ID", help="Whose events.")],
    reason: Reason,
    where: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIELD=VALUE",
            help="Only the events with this value. Default: all, and the customer's own details.",
        ),
    ] = None,
    dry_run: DryRun = False,
) -> Report:
    """Erase personal data for good. No amount changes.

    The events keep only the fields that meters read, with a stand-in for the value. Issued
    documents stay as they are. If it stops part way, run it again.

    Example: meterbook erase --customer acme --where user=ada@example.com --reason "request 17"
    """
    if where and len(where) > 1:
        raise Refused("give --where once, and run the command again for another value")
    done = session.open().erase(
        customer, reason, where=where[0] if where else None, dry_run=dry_run
    )
    counts = {
        "event": done.events,
        "rejected row": done.rejects,
        "conflict": done.conflicts,
        "staged event": done.staged,
        "archive file": done.archive_files,
        "decision": done.decisions,
        "other record": done.other_records,
    }
    verb = "Would erase" if dry_run else "Erased"
    found = ", ".join(counted(count, what) for what, count in counts.items() if count)
    text = [
        f"{verb} from {found}."
        if found
        else f"No event of {customer} has anything that can be erased."
    ]
    text += [f"{verb} the customer's {', '.join(done.details)}."] * bool(done.details)
    if done.stand_in:
        text.append(f"Where a meter reads {done.field}, the value is now {done.stand_in}.")
    if done.documents:
        text.append(f"These documents hold it, and stay as issued: {some(done.documents, 50)}.")
    text += [*done.remains, "Outside the books:", *(f"  {place}" for place in done.out_of_reach)]
    return Report(done, text)


@command(app, "prune")
def prune(session: Session, dry_run: DryRun = False) -> Report:
    """Move or delete the events that are older than the catalog's retention period.

    It leaves those that billing still needs, and says whose they are. A server runs it every day.

    Example: meterbook prune --dry-run
    """
    done = session.open().prune(dry_run=dry_run)
    verbs = ("Moved", "Would move") if done.moved_to else ("Deleted", "Would delete")
    what = f"{counted(done.events, 'event')} of {counted(done.customers, 'customer')}"
    where = f" to {done.moved_to}" * bool(done.moved_to)
    text = [f"{verbs[dry_run]} {what} from before {day(done.before)}{where}."]
    text += (
        f"{hold.customer} keeps those from {day(hold.since)} on: {hold.why}."
        for hold in done.held[:_MOST_HOLDS]
    )
    if (more := len(done.held) - _MOST_HOLDS) > 0:
        text.append(f"So do {more:,} more, which --json lists.")
    return Report(done, text)
