"""Commands about money that is not usage: one-offs and prepaid grants."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from meterbook.cli.frame import (
    DryRun,
    OneCustomer,
    OptionalReason,
    Report,
    Session,
    app,
    command,
    group,
)
from meterbook.cli.inputs import money_options
from meterbook.cli.options import options_of
from meterbook.cli.output.text import table
from meterbook.core.display import counted
from meterbook.core.errors import Refused
from meterbook.operations.contracts import (
    GrantRevocation,
    NewCredit,
    NewGrant,
    NewOneOff,
    Withdrawal,
)

if TYPE_CHECKING:
    from meterbook.credits.importing import Origin
    from meterbook.ingest.options import FileOptions
    from meterbook.invoicing.documents.one_offs import OneOff

one_offs = group("one-offs", "List and withdraw one-off charges and credits.")
prepaid = group("prepaid", "Manage the prepaid grants that pay for fees and usage.")

Id = Annotated[int, typer.Argument(metavar="ID")]


@command(app, "charge", options_of(NewOneOff))
def charge(session: Session, request: NewOneOff) -> Report:
    """Add a one-off charge to the customer's next invoice.

    Example: meterbook charge --customer acme --amount 500 --reason "Onboarding workshop"
    """
    return _added(request.run(session.open()))


@command(app, "credit", options_of(NewCredit))
def credit(session: Session, request: NewCredit) -> Report:
    """Credit an invoice, or add a one-off credit to the customer's next one.

    To refund something that was billed, name its invoice, so that it cannot be refunded twice.

    Example: meterbook credit --customer acme --amount 25 --reason "Outage of 3 March"
    """
    return _added(request.run(session.open()))


def _added(one_off: "OneOff") -> Report:
    where = (
        f"Issued on {one_off.document}" if one_off.document else "It will be on the next invoice"
    )
    where += f", which goes to {one_off.customer}" * bool(one_off.child)
    where += f", against {one_off.invoice}" * bool(one_off.invoice)
    return Report(
        one_off,
        [f"One-off {one_off.id}: {one_off.amount:,f} {one_off.currency}. {where}."],
    )


@command(one_offs, "list")
def list_one_offs(
    session: Session,
    customer: OneCustomer = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Also those that were billed or withdrawn.")
    ] = False,
) -> Report:
    """List the one-offs that wait for an invoice."""
    from meterbook.invoicing.documents.one_offs import OneOff

    found = session.open().one_offs.list(customer, all=everything)
    return Report(found, _one_offs(found), kind=OneOff)


@command(one_offs, "withdraw", options_of(Withdrawal))
def withdraw(session: Session, request: Withdrawal, one_off: Id) -> Report:
    """Take back a one-off that has not been billed."""
    item = request.run(session.open(), one_off)
    return Report(item, _one_offs([item]))


def _one_offs(found: Sequence["OneOff"]) -> Iterator[str]:
    rows = (
        (
            str(one_off.id),
            one_off.customer,
            one_off.amount,
            one_off.currency,
            one_off.document or one_off.state,
            one_off.description,
        )
        for one_off in found
    )
    return table([">id", "customer", ">amount", "", "state", "description"], rows)


@command(prepaid, "add", options_of(NewGrant, flags={"meters": "--meter", "children": "--child"}))
def add_grant(session: Session, request: NewGrant) -> Report:
    """Sell a grant, which is invoiced at once; or give one.

    Times with no offset are on the customer's clock.

    Example: meterbook prepaid add --customer acme --amount 1000 --reason "Top-up"
    """
    grant = request.run(session.open())
    how = f"invoiced on {grant.invoice}" if grant.invoice else "with no invoice"
    return Report(grant, [f"Grant {grant.id}: {grant.amount:,f} {grant.unit}, {how}."])


@command(prepaid, "import", money_options)
def import_grants(
    session: Session,
    options: "FileOptions",
    file: Annotated[str, typer.Argument(metavar="FILE", help="CSV, a spreadsheet or JSON.")],
    carried_over: Annotated[
        bool, typer.Option("--carried-over", help="They were paid for elsewhere.")
    ] = False,
    free: Annotated[bool, typer.Option("--free", help="They are given.")] = False,
    sell: Annotated[bool, typer.Option("--sell", help="Invoice each at once.")] = False,
    reason: OptionalReason = None,
    dry_run: DryRun = False,
) -> Report:
    """Add grants and opening balances from a file: all rows, or none.

    The columns are customer, amount, and any of currency, credits, start, expires, meter,
    priority, usage_only, free, carried_over and reference. Importing a row again changes nothing.

    Example: meterbook prepaid import balances.csv --carried-over
    """
    flags: dict[Origin, bool] = {"carried_over": carried_over, "free": free, "sold": sell}
    if sum(flags.values()) > 1:
        raise Refused("choose one of --carried-over, --free and --sell")
    origin = next((name for name, is_given in flags.items() if is_given), None)
    done = session.open().import_grants(
        file, reason or "imported from a file", origin=origin, options=options, dry_run=dry_run
    )
    sums = " and ".join(f"{amount:,f} {unit}" for unit, amount in done.totals.items())
    text = f"{'Would add' if dry_run else 'Added'} {counted(len(done.added), 'grant')}"
    text += f", of {sums}." if sums else "."
    text += f" Already imported: {counted(done.repeats, 'row')}." * bool(done.repeats)
    text += f" With nothing left: {counted(done.empty, 'row')}." * bool(done.empty)
    return Report(done, [text], done.added)


@command(prepaid, "list")
def list_grants(session: Session, customer: OneCustomer = None) -> Report:
    """Show balances: what documents have left, and what is available after unbilled usage."""
    from meterbook.credits.balances import Balance

    found = session.open().balances(customer)
    rows = (
        (
            *(str(balance.id or ""), balance.customer, balance.amount, balance.left),
            *(balance.unbilled, balance.available, balance.unit, balance.expires, balance.state),
            balance.title or balance.invoice or ("free" if balance.free else "elsewhere"),
        )
        for balance in found
    )
    headers = [">id", "customer", ">granted", ">left", ">unbilled", ">available", "", "expires"]
    return Report(found, table([*headers, "state", "from"], rows, "No grants."), kind=Balance)


@command(prepaid, "statement")
def grant_statement(session: Session, grant: Id) -> Report:
    """Show each draw on a grant, what is left, and when that will run out."""
    from meterbook.cli.output.statement_pages import grant_statements, movements

    found = session.open().prepaid.statement(grant)
    return Report(found, grant_statements([found]), movements([found]))


@command(prepaid, "revoke", options_of(GrantRevocation))
def revoke_grant(session: Session, request: GrantRevocation, grant: Id) -> Report:
    """Take back what is left of a grant. If it was paid for, a credit note refunds that."""
    held = request.run(session.open(), grant)
    return Report(held, [f"Grant {held.id} has had {held.revoked:,f} {held.unit} taken back."])
