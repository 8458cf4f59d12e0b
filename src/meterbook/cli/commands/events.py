"""Commands about events: ingest, and events."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import replace

from meterbook.cli.frame import (
    DryRun,
    Limit,
    OptionalReason,
    Report,
    Session,
    app,
    command,
    group,
    more,
    say,
)
from meterbook.cli.inputs import Files, file_options, progress_bar
from meterbook.cli.options import options_of
from meterbook.cli.output.text import table
from meterbook.cli.signals import until_told
from meterbook.core.codec import encode
from meterbook.core.display import counted, some
from meterbook.core.errors import Refused
from meterbook.operations.events import Dismissal, ImportVoid, Void

if TYPE_CHECKING:
    from meterbook.ingest.importing import Ingested
    from meterbook.ingest.options import FileOptions
    from meterbook.ingest.watching import Watch

events = group("events", "List stored, rejected and conflicting events, and void events.")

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
    match: Annotated[
        str | None,
        typer.Option(metavar="PATTERN", help="Of a folder, only the files named like '*.csv'."),
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep taking each new file of a folder, as one source.")
    ] = False,
    once: Annotated[
        bool, typer.Option("--once", help="With --watch: take what is new, and stop. For cron.")
    ] = False,
    settle: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION",
            help="With --watch: how long a file must stay unchanged. Default: 10s.",
        ),
    ] = None,
    every: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="With --watch: how often to look. Default: 30s."),
    ] = None,
) -> Report:
    """Add files to the log, each as one import. It is always safe to run again.

    A FILE may be a folder, and either may be at an s3:// address.

    Example: meterbook ingest usage.csv --source warehouse --timezone UTC
    """
    from meterbook.cli.output import pages

    timing = {name: its for name, its in {"settle": settle, "every": every}.items() if its}
    if watch:
        from meterbook.ingest.watching import Watch

        if backfill or correct or reason or dry_run:
            raise Refused("--watch goes with none of --backfill, --correct, --reason and --dry-run")
        if files[1:] or files == ["-"]:
            raise Refused("--watch takes one folder; give each folder a command of its own")
        how = Watch(source=source, match=match, once=once, **timing)
        return _watched(session, files[0], how, options)
    if once or timing:
        raise Refused("--once, --settle and --every go with --watch")
    result = session.open(create=True, keep=not dry_run).ingest(
        *files,
        source=source,
        backfill=backfill,
        correct=correct,
        reason=reason,
        dry_run=dry_run,
        options=options,
        progress=progress_bar(session),
        match=match,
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


def _watched(session: Session, folder: str, how: "Watch", options: "FileOptions") -> Report:
    from meterbook.cli.output import pages

    def on_import(result: "Ingested") -> None:
        say("\n".join(pages.ingested(result, f"Import {result.import_id}")))

    books = session.open(create=True)
    with until_told() as stop:
        result = books.watch(folder, how, options=options, stop=stop, on_import=on_import, warn=say)
    took = f"Took {counted(result.files, 'file')} as {result.source}: {pages.counts(result)}."
    text = [took if result.files else f"No file was taken as {result.source}."]
    text += [f"Left for the next pass: {some(result.waiting)}."] * bool(result.waiting)
    if result.refused:
        refused = counted(len(result.refused), "file")
        text.append(f"{refused} cannot be read. The source waits until each is mended or moved.")
    return Report(result, text, needs_a_person=result.needs_a_person)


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
    from meterbook.events.corrections import StoredEvent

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
    from meterbook.cli.output import pages
    from meterbook.events.imports import Import

    def remark(record: Import) -> str:
        marks = {"correction": record.correction, f"backfill {record.backfill}": record.backfill}
        marks |= {"unfinished": not record.finished_at, "voided": record.voided}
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
    from meterbook.events.set_aside import KeptReject

    limit = session.limit(limit)
    found = session.open().events.rejected(import_id=import_id, all=everything, limit=limit)
    rows = (
        (str(reject.import_id), reject.file, str(reject.row), reject.reason, reject.content[:200])
        for reject in found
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
    from meterbook.events.set_aside import KeptConflict

    limit = session.limit(limit)
    found = session.open().events.conflicts(import_id=import_id, all=everything, limit=limit)
    rows = ((c.file, str(c.row), c.customer, c.type, c.id, c.difference) for c in found)
    text = table(["file", ">row", "customer", "type", "id", "stands -> delivered"], rows)
    return Report(found, [*text, *more(len(found), limit)], kind=KeptConflict)


@command(events, "dismiss", options_of(Dismissal))
def dismiss(session: Session, request: Dismissal) -> Report:
    """Mark the open rejects and conflicts as dealt with. They are still kept.

    It is refused if more have come since they were listed.
    """
    done = request.run(session.open())
    return Report(
        done, [f"Dismissed {done['rejected']:,} rejected and {done['conflict']:,} conflicting."]
    )


@command(events, "void", options_of(ImportVoid))
def void(
    session: Session,
    request: ImportVoid,
    customer: Customer = None,
    kind: Type = None,
    event_id: Id = None,
    import_id: ImportId = None,
    yes: Annotated[
        bool, typer.Option("--yes", help="Do not ask before voiding an import.")
    ] = False,
) -> Report:
    """Stop one event, or a whole import, from counting. The log keeps them.

    Example: meterbook events void --customer acme --type llm.call --id req-81 --reason "our test"
    """
    from meterbook.cli.output import pages

    outcome = "Nothing was changed." if request.dry_run else "Voided."
    if import_id is None and customer and kind and event_id:
        Void(request.reason, customer, kind, event_id, request.dry_run).run(session.open())
        return Report({"voided": 1}, [outcome])
    if import_id is None or customer or kind or event_id:
        raise Refused("name an event with --customer, --type and --id, or an import with --import")
    books = session.open()
    if sys.stdin.isatty() and not (yes or request.dry_run):
        say("\n".join(pages.voiding(replace(request, dry_run=True).run(books, import_id))))
        if not typer.confirm("Void it?", err=True):
            raise Refused("nothing was voided")
        return Report(request.run(books, import_id), [outcome])
    voiding = request.run(books, import_id)
    return Report(voiding, [*pages.voiding(voiding), outcome])
