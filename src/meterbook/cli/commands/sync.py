"""Commands about getting paid: sync."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, get_args

import typer

from meterbook.cli.frame import Number, OneCustomer, Report, Session, command, group
from meterbook.cli.options import options_of
from meterbook.cli.output.text import indented, table
from meterbook.core.display import counted
from meterbook.core.processor_names import ProcessorName
from meterbook.operations.sync import SyncRequest, SyncSkip

if TYPE_CHECKING:
    from meterbook.integrations.payments.lines import OutgoingLine
    from meterbook.integrations.payments.sending import Synced
    from meterbook.invoicing.documents.sync_queue import InvoiceSync

sync = group("sync", "Send documents to a payment processor, and see what is paid.")


def _register(name: str) -> None:
    def send(session: Session, request: SyncRequest) -> Report:
        result = request.run(session.open())
        rows: Sequence[object] = result.planned or result.sent + result.failed + result.settled
        trouble = bool(result.failed or result.waiting or result.problem)
        return Report(result, _synced(result, request.dry_run), rows, needs_a_person=trouble)

    send.__doc__ = f"""Send the documents that wait, each exactly once, and bring back payments.

    The key is in $METERBOOK_{name.upper()}_KEY.

    Example: meterbook sync {name} --dry-run
    """
    command(sync, name, options_of(SyncRequest, "numbers", processor=name))(send)


for _name in get_args(ProcessorName):
    _register(_name)


def _synced(result: "Synced", dry_run: bool) -> Iterator[str]:
    for planned in result.planned:
        amount = f"{planned.total:,f} {planned.currency}"
        yield f"{planned.number}: {amount}, to {planned.to} for {planned.customer}"
        rows = (
            (line.description, line.period.start, line.period.end, line.amount, _tax(line))
            for line in planned.lines
        )
        yield from indented(table(["", "from", "until", ">amount", "tax"], rows, "No lines."))
    if changed := [*result.sent, *result.settled, *result.failed]:
        yield from _table(changed)
    sent = counted(len(result.planned or result.sent), "document")
    yield f"{'Would send' if dry_run else 'Sent'} {sent}."
    if result.failed or result.waiting:
        yield f"Failed: {len(result.failed):,}. Still waiting: {result.waiting:,}."
    if result.problem:
        yield f"Payments are not up to date: {result.problem}"
    if result.never_queued:
        yield (
            f"Issued before the link, and so not sent: {result.never_queued:,}."
            " To send any, name them or give --since."
        )


def _tax(line: "OutgoingLine") -> str:
    return ", ".join(f"{tax.amount:,f}" + " included" * tax.rate.is_included for tax in line.taxes)


def _table(found: Sequence["InvoiceSync"]) -> Iterator[str]:
    rows = (
        (
            invoice_sync.number,
            invoice_sync.customer,
            invoice_sync.state,
            invoice_sync.remote_id,
            invoice_sync.error or "",
        )
        for invoice_sync in found
    )
    return table(["number", "customer", "state", "there", ""], rows)


@command(sync, "list")
def list_invoice_syncs(
    session: Session,
    customer: OneCustomer = None,
    everything: Annotated[bool, typer.Option("--all", help="Also those that are settled.")] = False,
) -> Report:
    """List the documents that are yet to be sent or paid."""
    from meterbook.invoicing.documents.sync_queue import InvoiceSync

    found = session.open().sync.list(customer, all=everything)
    return Report(found, _table(found), kind=InvoiceSync)


@command(sync, "skip", options_of(SyncSkip))
def skip(session: Session, request: SyncSkip, number: Number) -> Report:
    """Leave a document to be settled some other way, so that the customer's later ones can go."""
    invoice_sync = request.run(session.open(), number)
    return Report(invoice_sync, _table([invoice_sync]))
