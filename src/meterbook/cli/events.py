"""Commands about events and how they arrive: ingest, events, sources and backfills."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from meterbook.cli.frame import (
    DryRun,
    Limit,
    OptionalReason,
    Reason,
    Report,
    Session,
    app,
    command,
    group,
    more,
    say,
)
from meterbook.cli.inputs import Files, file_options, progress_bar
from meterbook.errors import Refused

if TYPE_CHECKING:
    from meterbook.intake.options import FileOptions
    from meterbook.log.sources import Positions

events = group("events", "Stored, rejected and conflicting events.")
sources = group("sources", "Delivery paths, and the watermark that they set.")
backfills = group("backfills", "Staged events that wait for approval.")

Name = Annotated[str, typer.Argument(metavar="NAME")]
Customer = Annotated[str | None, typer.Option(metavar="ID", help="The event's customer.")]
Type = Annotated[str | None, typer.Option("--type", metavar="TYPE", help="The event's type.")]
Id = Annotated[str | None, typer.Option("--id", metavar="ID", help="The event's id.")]
ImportId = Annotated[
    int | None, typer.Option("--import", metavar="ID", min=0, max=1 << 62, help="An import's id.")
]
Everything = Annotated[bool, typer.Option("--all", help="Also those that have been dealt with.")]


@command(app, "ingest", file_options)
def ingest(
    session: Session,
    options: "FileOptions",
    files: Files,
    source: Annotated[
        str | None, typer.Option(metavar="NAME", help="The source that these files move.")
    ] = None,
    backfill: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Stage the events, to be billed only once approved."),
    ] = None,
    correct: Annotated[
        bool,
        typer.Option(
            "--correct", help="Let repeats that differ replace what stands. Needs --reason."
        ),
    ] = False,
    reason: OptionalReason = None,
    dry_run: DryRun = False,
) -> Report:
    """Add files to the log, each as one import. It is always safe to run again.

    Example: meterbook ingest usage.csv --source warehouse --timezone UTC
    """
    from meterbook.cli import pages

    result = session.open(create=True, keep=not dry_run).ingest(
        *files,
        source=source,
        backfill=backfill,
        correct=correct,
        reason=reason,
        dry_run=dry_run,
        options=options,
        progress=progress_bar(session),
    )
    first, last = result.files[0].import_id, result.import_id
    verb = (
        "Dry run"
        if dry_run
        else f"Import {last}"
        if first == last
        else f"Imports {first} to {last}"
    )
    verb += f", staged as {backfill}" if backfill else ""
    return Report(
        result,
        pages.ingested(result, verb),
        result.files,
        needs_a_person=result.needs_a_person,
        notes=pages.intake_notes(result),
    )


@command(events, "list")
def list_events(
    session: Session,
    customer: Customer = None,
    kind: Type = None,
    event_id: Id = None,
    import_id: ImportId = None,
    start: Annotated[
        str | None,
        typer.Option("--from", metavar="TIME", help="Those that happened at or after it."),
    ] = None,
    end: Annotated[
        str | None, typer.Option("--to", metavar="TIME", help="Those that happened before it.")
    ] = None,
    limit: Limit = None,
) -> Report:
    """List stored events in the order that they arrived."""
    from meterbook.cli.text import table
    from meterbook.codec import encode
    from meterbook.log.events import StoredEvent

    limit = session.limit(limit)
    found = session.open().events.list(
        customer=customer,
        type=kind,
        id=event_id,
        import_id=import_id,
        start=start,
        end=end,
        limit=limit,
    )
    rows = (
        (
            str(e.seq),
            e.customer,
            e.type,
            e.id,
            e.occurred_at,
            e.ingested_at,
            e.standing,
            encode(e.data),
        )
        for e in found
    )
    headers = [">seq", "customer", "type", "id", "occurred", "ingested", "counts", "data"]
    return Report(found, [*table(headers, rows), *more(len(found), limit)], kind=StoredEvent)


@command(events, "imports")
def list_imports(session: Session) -> Report:
    """List imports with their outcomes."""
    from meterbook.cli import pages
    from meterbook.cli.text import table
    from meterbook.log.imports import Import

    def remark(one: Import) -> str:
        marks = {"correction": one.correction, f"backfill {one.backfill}": one.backfill}
        marks |= {"unfinished": not one.finished_at, "voided": one.voided}
        return ", ".join(mark for mark, applies in marks.items() if applies)

    found = session.open().events.imports()
    rows = (
        (str(i.id), i.file, i.source, i.started_at, pages.counts(i.counts), remark(i))
        for i in found
    )
    return Report(
        found, table([">id", "file", "source", "started", "outcomes", ""], rows), kind=Import
    )


@command(events, "rejected")
def rejected(
    session: Session,
    import_id: ImportId = None,
    everything: Everything = False,
    limit: Limit = None,
) -> Report:
    """List rejected rows, each with its reason and its content."""
    from meterbook.cli.text import table
    from meterbook.log.set_aside import KeptReject

    limit = session.limit(limit)
    found = session.open().events.rejected(import_id=import_id, all=everything, limit=limit)
    rows = (
        (str(one.import_id), one.file, str(one.row), one.reason, one.content[:200]) for one in found
    )
    text = table([">import", "file", ">row", "reason", "content"], rows)
    return Report(found, [*text, *more(len(found), limit)], kind=KeptReject)


@command(events, "conflicts")
def conflicts(
    session: Session,
    import_id: ImportId = None,
    everything: Everything = False,
    limit: Limit = None,
) -> Report:
    """List repeats that differ from the version that stands."""
    from meterbook.cli.text import table
    from meterbook.log.set_aside import KeptConflict

    limit = session.limit(limit)
    found = session.open().events.conflicts(import_id=import_id, all=everything, limit=limit)
    rows = ((c.file, str(c.row), c.customer, c.type, c.id, c.difference) for c in found)
    text = table(["file", ">row", "customer", "type", "id", "stands -> delivered"], rows)
    return Report(found, [*text, *more(len(found), limit)], kind=KeptConflict)


@command(events, "dismiss")
def dismiss(session: Session, reason: Reason) -> Report:
    """Mark the open rejects and conflicts as dealt with. They are still kept."""
    done = session.open().events.dismiss(reason)
    return Report(
        done, [f"Dismissed {done['rejected']:,} rejected and {done['conflict']:,} conflicting."]
    )


@command(events, "void")
def void(
    session: Session,
    reason: Reason,
    customer: Customer = None,
    kind: Type = None,
    event_id: Id = None,
    import_id: ImportId = None,
    dry_run: DryRun = False,
    yes: Annotated[
        bool, typer.Option("--yes", help="Do not ask before voiding an import.")
    ] = False,
) -> Report:
    """Stop one event, or a whole import, from counting. The log keeps them.

    Example: meterbook events void --customer acme --type llm.call --id req-81 --reason "our test"
    """
    from meterbook.cli import pages

    outcome = "Nothing was changed." if dry_run else "Voided."
    if import_id is None and customer and kind and event_id:
        session.open().events.void(customer, kind, event_id, reason, dry_run=dry_run)
        return Report({"voided": 1}, [outcome])
    if import_id is None or customer or kind or event_id:
        raise Refused("name an event with --customer, --type and --id, or an import with --import")
    stored = session.open().events
    if sys.stdin.isatty() and not (yes or dry_run):
        say("\n".join(pages.voiding(stored.void_import(import_id, reason, dry_run=True))))
        if not typer.confirm("Void it?", err=True):
            raise Refused("nothing was voided")
        return Report(stored.void_import(import_id, reason), [outcome])
    voiding = stored.void_import(import_id, reason, dry_run=dry_run)
    return Report(voiding, [*pages.voiding(voiding), outcome])


def _positions(positions: "Positions") -> Report:
    from meterbook.cli import pages
    from meterbook.display import shown
    from meterbook.log.sources import SourcePosition

    watermark = shown(positions.watermark) if positions.watermark else "none"
    text = [*pages.sources(positions.sources), f"Watermark: {watermark}"]
    return Report(positions, text, positions.sources, SourcePosition)


@command(sources, "list")
def list_sources(session: Session) -> Report:
    """Show each source's position, and the watermark."""
    return _positions(session.open().sources.list())


@command(sources, "heartbeat")
def heartbeat(
    session: Session,
    name: Name,
    at: Annotated[str | None, typer.Option(metavar="TIME", help="Default: now.")] = None,
) -> Report:
    """Say that a source has delivered everything up to a time."""
    return _positions(session.open().sources.heartbeat(name, at))


@command(sources, "retire")
def retire(
    session: Session,
    name: Name,
    producer: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Only this producer. It writes off its missing events."),
    ] = None,
    reason: OptionalReason = None,
) -> Report:
    """Stop waiting for a source, until it moves again."""
    return _positions(session.open().sources.retire(name, reason, producer=producer))


@command(sources, "accept-loss")
def accept_loss(session: Session, name: Name, reason: Reason) -> Report:
    """Let a partition whose offsets Kafka has dropped go on from the first that it still has."""
    one = session.open().kafka.accept_loss(name, reason)
    return Report(one, [f"{name} goes on from offset {one.next:,}."])


@command(sources, "producers")
def list_producers(
    session: Session, name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None
) -> Report:
    """List the producers that sources wait for, and those with events missing."""
    from meterbook.cli.text import table
    from meterbook.log.producers import Producer

    found = session.open().sources.producers(name)
    rows = ((p.source, p.id, p.running, p.reached, p.heard_at, p.sent, p.missing) for p in found)
    headers = ["source", "producer", "running", "position", "last heard", ">sent", ">missing"]
    return Report(found, table(headers, rows), kind=Producer)


@command(backfills, "list")
def list_backfills(session: Session) -> Report:
    """List backfills."""
    from meterbook.cli.text import table
    from meterbook.log.staging import Backfill

    found = session.open().backfills.list()
    rows = ((one.name, one.state, one.opened_at, one.staged) for one in found)
    return Report(found, table(["name", "state", "opened", ">staged"], rows), kind=Backfill)


@command(backfills, "show")
def show_backfill(session: Session, name: Name) -> Report:
    """Show what approving a backfill would add to each period."""
    from meterbook.billing.shortfall import Unbilled
    from meterbook.cli import pages

    preview = session.open().backfills.show(name)
    text = [f"The backfill {name} is {preview.state}."]
    if preview.state == "staged":
        text += [
            f"Approving it now: {pages.counts(preview.counts)}.",
            *pages.unbilled(preview.worth),
        ]
    return Report(preview, text, preview.worth, Unbilled)


@command(backfills, "approve")
def approve_backfill(session: Session, name: Name, reason: Reason) -> Report:
    """Add a backfill to the log. It is billable at any age, but the size bound still holds."""
    from meterbook.cli import pages

    counts = session.open().backfills.approve(name, reason)
    text = [f"Approved {name}: {pages.counts(counts)}."]
    return Report(counts, text, needs_a_person=bool(counts.conflict))


@command(backfills, "reject")
def reject_backfill(session: Session, name: Name, reason: Reason) -> Report:
    """End a backfill without billing it."""
    session.open().backfills.reject(name, reason)
    return Report({"name": name, "state": "rejected"}, [f"Rejected {name}."])
