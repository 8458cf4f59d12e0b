"""Commands about lateness: lateness, alerts, simulate grace and policy."""

import textwrap
from typing import TYPE_CHECKING, Annotated

import typer

from meterbook.cli.commands.finance import simulate
from meterbook.cli.frame import From, OneCustomer, Report, Session, To, app, command
from meterbook.cli.inputs import file_options
from meterbook.cli.output.text import table
from meterbook.core.errors import Refused

if TYPE_CHECKING:
    from meterbook.ingest.options import FileOptions


@command(app, "lateness", file_options)
def lateness(
    session: Session,
    options: "FileOptions",
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE...]", help="Files with ingested_at, instead of the books."),
    ] = None,
    customer: OneCustomer = None,
    start: From = None,
    end: To = None,
    source: Annotated[str | None, typer.Option(metavar="NAME", help="Only this source.")] = None,
) -> Report:
    """Show how late events arrive, what that has cost, and the grace that would suit."""
    from meterbook.cli.output import monitor_pages
    from meterbook.monitoring.lateness.report import lateness_of_files

    if files and (customer or start or end or source):
        raise Refused("--customer, --source, --from and --to are for the books, not for files")
    if files:
        result = lateness_of_files(files, options, session.clock)
    else:
        result = session.open().lateness(customer, start=start, end=end, source=source)
    return Report(result, monitor_pages.lateness(result), monitor_pages.spread_rows(result))


@command(app, "alerts")
def alerts(
    session: Session,
    everything: Annotated[
        bool, typer.Option("--all", help="Also those that have resolved.")
    ] = False,
) -> Report:
    """Look for shifts in lateness and volume and for stalled closes, and list the open alerts."""
    from meterbook.monitoring.alerts.firing import Alert

    found = session.open().alerts(all=everything)
    rows = ((str(alert.id), alert.fired_at, alert.resolved_at, alert.message) for alert in found)
    return Report(found, table([">id", "fired", "resolved", ""], rows, "No alerts."), kind=Alert)


@command(simulate, "grace")
def grace(
    session: Session,
    windows: Annotated[
        list[str] | None, typer.Argument(metavar="[WINDOW...]", help="Default: 1h 6h 24h.")
    ] = None,
) -> Report:
    """Replay the real arrivals under each grace window and each way of handling late usage.

    Example: meterbook simulate grace 1h 6h 24h
    """
    from meterbook.cli.output import monitor_pages

    found = session.open().simulate_grace(*windows or ())
    return Report(found, monitor_pages.strategies(found))


@command(app, "policy")
def policy(
    session: Session,
    plan: Annotated[str | None, typer.Option(metavar="NAME", help="Only this plan.")] = None,
    customer: OneCustomer = None,
) -> Report:
    """Print the rules on late usage in plain words, for a contract or a help page."""
    found, text = session.open().policy(plan=plan, customer=customer), []
    for statement in found:
        text += [f"For {', '.join(statement.plans)}:", ""] * (len(found) > 1)
        for number, rule in enumerate(statement.rules, 1):
            text += [*textwrap.wrap(f"{number}. {rule}", 88, subsequent_indent="   "), ""]
    return Report(found, text[:-1] or ["There is no plan."])
