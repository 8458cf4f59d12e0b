"""Commands about what the books keep, and for how long."""

from typing import Annotated

import typer

from meterbook.cli.frame import DryRun, Reason, Report, Session, app, command
from meterbook.core.display import counted, some
from meterbook.core.errors import Refused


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
    text = [f"{verb} from {found}." if found else f"No event of {customer} has anything to erase."]
    text += [f"{verb} the customer's {', '.join(done.details)}."] * bool(done.details)
    if done.stand_in:
        text.append(f"Where a meter reads {done.field}, the value is now {done.stand_in}.")
    if done.documents:
        text.append(f"These documents hold it, and stay as issued: {some(done.documents, 50)}.")
    text += [*done.remains, "Outside the books:", *(f"  {place}" for place in done.out_of_reach)]
    return Report(done, text)
