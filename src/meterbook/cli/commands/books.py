"""Commands about the books as a whole."""

from pathlib import Path
from typing import Annotated

import typer

from meterbook.cli.frame import OneCustomer, Reason, Report, Session, app, command, say
from meterbook.cli.output.text import table
from meterbook.core.display import counted, some
from meterbook.core.errors import Refused


@command(app, "init")
def init(
    session: Session,
    sandbox: Annotated[
        bool,
        typer.Option("--sandbox", help="Take the present from $METERBOOK_NOW, as a test clock."),
    ] = False,
) -> Report:
    """Make new books. Books that exist are left as they are."""
    name = session.open(create=True, sandbox=sandbox).name
    return Report(
        {"books": name, "sandbox": sandbox},
        [f"The {'sandbox ' * sandbox}books at {name} are ready."],
    )


@command(app, "status")
def status(session: Session) -> Report:
    """Say what the close is waiting for, and what needs a person."""
    from meterbook.cli.output import status_pages

    state = session.open().status()
    return Report(state, status_pages.status(state))


@command(app, "history")
def history(session: Session) -> Report:
    """List every decision, with who made it, when and why."""
    from meterbook.events.store.chain import Decision

    decisions = session.open().history()
    rows = (
        (str(decision.seq), decision.at, decision.actor, decision.summary, decision.reason)
        for decision in decisions
    )
    return Report(decisions, table([">seq", "when", "who", "what", "why"], rows), kind=Decision)


@command(app, "refresh")
def refresh(session: Session) -> Report:
    """Bring the rollups up to date, so that usage is quick. It is exact either way."""
    result = session.open().refresh()
    return Report(result, [f"Refreshed {result.buckets:,} rollups, up to seq {result.cut}."])


@command(app, "compact")
def compact(session: Session) -> Report:
    """Rewrite the log's files so that reading is quick. No event or checksum changes."""
    result = session.open().compact()
    segments = f"from {result.segments_before:,} segments into {result.segments_after:,}"
    return Report(result, [f"Rewrote {result.events:,} events {segments}."])


NewFile = Annotated[str, typer.Argument(metavar="FILE", help="It must not exist yet.")]


@command(app, "export")
def export(
    session: Session,
    file: NewFile,
    everything: Annotated[
        bool, typer.Option("--all", help="Also voided and replaced versions.")
    ] = False,
    customer: OneCustomer = None,
) -> Report:
    """Write the log's events as one plain Parquet file.

    Example: meterbook export events.parquet
    """
    events = session.open().export(file, all=everything, customer=customer)
    return Report({"file": file, "events": events}, [f"Wrote {events:,} events to {file}."])


@command(app, "warehouse")
def warehouse(
    session: Session,
    destination: Annotated[
        str, typer.Argument(metavar="FOLDER", help="On a disk, or as s3://bucket/prefix.")
    ],
) -> Report:
    """Keep Parquet tables of events, usage, lines, the ledger and balances up to date.

    It writes only what has changed. It is safe to run from cron, and to kill.

    Example: meterbook warehouse s3://analytics/meterbook
    """
    done = session.open().export_warehouse(destination)
    rows = ((its.name, its.rows, its.files, its.written) for its in done.tables)
    written = sum(its.written for its in done.tables)
    outcome = f"Wrote {counted(written, 'file')} to" if written else "Nothing is new for"
    text = [
        *table(["table", ">rows", ">files", ">written"], rows),
        f"{outcome} {done.destination}.",
        *done.gaps,
    ]
    return Report(done, text, done.tables, needs_a_person=bool(done.gaps), notes=done.gaps)


@command(app, "backup")
def backup(session: Session, file: NewFile) -> Report:
    """Copy SQLite books while they are in use."""
    session.open().backup(file)
    return Report({"file": file}, [f"Copied the books to {file}."])


@command(app, "move")
def move(
    session: Session,
    to: Annotated[
        str | None,
        typer.Option(metavar="PATH|URL", help="A new file, or an empty PostgreSQL database."),
    ] = None,
    cancel: Annotated[
        bool, typer.Option("--cancel", help="Give up a move that has stopped, and stay here.")
    ] = False,
) -> Report:
    """Take the books to another database, and check the copy.

    The old books take no changes from then on. If the move stops, run it again to go on.

    Example: meterbook move --to postgresql://meterbook@db.example.com/billing
    """
    if bool(to) == cancel:
        raise Refused("give one of --to and --cancel")
    if not to:
        copy = session.open(to_move=True).cancel_move()
        return Report(
            {"unfinished_copy": copy},
            [f"The books take changes again. Delete the unfinished copy at {copy}."],
        )
    moved = session.open(to_move=True).move(to, say)
    what = f"{counted(moved.events, 'event')} and {counted(moved.documents, 'document')}"
    text = [f"Moved {what} to {moved.to}. Point --books or METERBOOK_BOOKS there."]
    if moved.mismatches:
        text.append("The copy is exact, but the old books were damaged, and so it is too:")
        text += (f"  {its.where}: {its.problem}" for its in moved.mismatches)
    return Report(moved, text, needs_a_person=bool(moved.mismatches))


@command(app, "restore")
def restore(
    session: Session,
    reason: Reason,
    file: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="A SQLite backup.")] = None,
    issued: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NUMBER",
            help="The last of a series to be issued, or `none` if the other series have had none"
            " since. Repeatable. Needed if the books that were there cannot be read.",
        ),
    ] = None,
) -> Report:
    """Go back to a backup. The books that were there are kept beside it.

    Numbers that were issued since are not used again, and what was revoked stays so. If events
    may have arrived since, no period closes until a person has dealt with them. After
    pg_restore, run it with no file.

    Example: meterbook restore copy.db --reason "the disk failed"
    """
    from meterbook.books import login_name
    from meterbook.events.sources import LOST_IN_RESTORE
    from meterbook.restoring import restore

    actor = session.actor or login_name()
    restored = restore(session.location, file, issued or (), reason, session.clock, actor)
    text = ["Restored. The server issues nothing until you have run `meterbook close`."]
    if restored.missing_arrivals:
        text.append(
            f"These books lack {restored.missing_arrivals}. No period closes until you have sent"
            f" them again, and run `meterbook sources retire {LOST_IN_RESTORE} --reason TEXT`."
        )
    text += [f"The books that were there are now {restored.set_aside}."] * bool(restored.set_aside)
    if restored.lost_documents:
        text.append(f"Issued since, and not in these books: {some(restored.lost_documents, 20)}.")
    text.append(f"The next numbers are {' and '.join(restored.next_numbers)}.")
    if issued:
        text[-1] += " If one of them has been used, run this again with that series' last too."
    if restored.cancelled_again:
        text.append(
            f"Events that their senders had cancelled, void again: {restored.cancelled_again:,}."
        )
    if restored.revoked_again:
        text.append(f"Revoked again: {some(restored.revoked_again, 20)}.")
    return Report(restored, text, needs_a_person=bool(restored.lost_documents))
