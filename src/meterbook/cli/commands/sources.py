"""Commands about sources."""

from typing import TYPE_CHECKING, Annotated

import typer

from meterbook.cli.frame import Name, Reason, Report, Session, command, group
from meterbook.cli.options import options_of
from meterbook.cli.output.text import table
from meterbook.core.display import shown
from meterbook.operations.events import Retirement

if TYPE_CHECKING:
    from meterbook.events.watermark import Positions

sources = group("sources", "Manage the delivery paths that set the watermark.")


def _positions(positions: "Positions") -> Report:
    from meterbook.cli.output import status_pages
    from meterbook.events.watermark import SourcePosition

    watermark = shown(positions.watermark) if positions.watermark else "none"
    text = [*status_pages.sources(positions.sources), f"Watermark: {watermark}"]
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


@command(sources, "retire", options_of(Retirement))
def retire(session: Session, request: Retirement, name: Name) -> Report:
    """Stop waiting for a source, until it moves again."""
    return _positions(request.run(session.open(), name))


@command(sources, "accept-loss")
def accept_loss(session: Session, name: Name, reason: Reason) -> Report:
    """Let a partition that has lost messages go on from the first that the brokers still have."""
    partition = session.open().kafka.accept_loss(name, reason)
    return Report(partition, [f"{name} goes on from offset {partition.next:,}."])


@command(sources, "producers")
def list_producers(
    session: Session, name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None
) -> Report:
    """List the producers that sources wait for, and those with events missing."""
    from meterbook.events.producers import Producer

    found = session.open().sources.producers(name)
    rows = ((p.source, p.id, p.running, p.reached, p.heard_at, p.sent, p.missing) for p in found)
    headers = ["source", "producer", "running", "position", "last heard", ">sent", ">missing"]
    return Report(found, table(headers, rows), kind=Producer)
