"""Commands about money that is not usage: one-offs and prepaid grants."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from meterbook.cli.frame import OneCustomer, Reason, Report, Session, app, command, group

if TYPE_CHECKING:
    from meterbook.invoicing.documents.one_offs import OneOff, OneOffOptions

one_offs = group("one-offs", "One-off charges and credits.")
prepaid = group("prepaid", "Prepaid money: grants that pay for fees and usage.")

Customer = Annotated[str, typer.Option("--customer", metavar="ID", help="Whose.")]
Amount = Annotated[str, typer.Option("--amount", metavar="AMOUNT", help="Before tax.")]
Currency = Annotated[
    str | None, typer.Option(metavar="CODE", help="Default: that of their subscription.")
]
Words = Annotated[
    str, typer.Option("--reason", metavar="TEXT", help="Why. The customer reads it on the invoice.")
]
Id = Annotated[int, typer.Argument(metavar="ID")]


def one_off_options(
    description: Annotated[
        str | None, typer.Option(metavar="TEXT", help="For the customer, in place of the reason.")
    ] = None,
    currency: Currency = None,
    now: Annotated[bool, typer.Option("--now", help="Issue it on a document of its own.")] = False,
) -> "OneOffOptions":
    return {"description": description, "currency": currency, "now": now}


@command(app, "charge", one_off_options)
def charge(
    session: Session, options: "OneOffOptions", customer: Customer, amount: Amount, reason: Words
) -> Report:
    """Add a one-off charge to the customer's next invoice.

    Example: meterbook charge --customer acme --amount 500 --reason "Onboarding workshop"
    """
    return _added(session.open().one_offs.charge(customer, amount, reason, **options))


@command(app, "credit", one_off_options)
def credit(
    session: Session,
    options: "OneOffOptions",
    reason: Words,
    customer: Annotated[
        str | None, typer.Option(metavar="ID", help="Whose. With --invoice it is not needed.")
    ] = None,
    amount: Annotated[
        str | None,
        typer.Option(
            "--amount",
            metavar="AMOUNT",
            help="Before tax. With --invoice, default: all that is left.",
        ),
    ] = None,
    invoice: Annotated[
        str | None, typer.Option(metavar="NUMBER", help="Issue a credit note against this invoice.")
    ] = None,
    line: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Only this line of the invoice.")
    ] = None,
) -> Report:
    """Credit an invoice, or add a one-off credit to the customer's next one.

    To refund something that was billed, name its invoice, so that it cannot be refunded twice.

    Example: meterbook credit --customer acme --amount 25 --reason "Outage of 3 March"
    """
    adding = session.open().one_offs
    return _added(adding.credit(customer, amount, reason, invoice=invoice, line=line, **options))


def _added(one_off: "OneOff") -> Report:
    where = (
        f"Issued on {one_off.document}" if one_off.document else "It will be on the next invoice"
    )
    where += f", against {one_off.invoice}" * bool(one_off.invoice)
    return Report(
        one_off,
        [f"One-off {one_off.id}: {one_off.amount:,f} {one_off.currency} before tax. {where}."],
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


@command(one_offs, "withdraw")
def withdraw(session: Session, one_off: Id, reason: Reason) -> Report:
    """Take back a one-off that has not been billed."""
    item = session.open().one_offs.withdraw(one_off, reason)
    return Report(item, _one_offs([item]))


def _one_offs(found: Sequence["OneOff"]) -> Iterator[str]:
    from meterbook.cli.output.text import table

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


@command(prepaid, "add")
def add_grant(
    session: Session,
    customer: Customer,
    amount: Amount,
    reason: Reason,
    expires: Annotated[
        str | None, typer.Option(metavar="TIME", help="It pays for what happens before this.")
    ] = None,
    start: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="And from this. Default: where the open periods begin."),
    ] = None,
    free: Annotated[bool, typer.Option("--free", help="Give it, with no invoice.")] = False,
    carried_over: Annotated[
        bool, typer.Option("--carried-over", help="It was paid to another biller: no invoice.")
    ] = False,
    currency: Currency = None,
    description: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Its words on the invoice.")
    ] = None,
    alert_below: Annotated[
        str | None, typer.Option(metavar="AMOUNT", help="Default: a tenth of it.")
    ] = None,
) -> Report:
    """Sell a grant, which is invoiced at once; or give one.

    Times with no offset are on the customer's clock.

    Example: meterbook prepaid add --customer acme --amount 12000 --reason "Commitment"
    """
    grant = session.open().prepaid.add(
        customer,
        amount,
        reason,
        start=start,
        expires=expires,
        free=free,
        carried_over=carried_over,
        currency=currency,
        description=description,
        alert_below=alert_below,
    )
    how = f"invoiced on {grant.invoice}" if grant.invoice else "with no invoice"
    return Report(grant, [f"Grant {grant.id}: {grant.amount:,f} {grant.currency}, {how}."])


@command(prepaid, "list")
def list_grants(session: Session, customer: OneCustomer = None) -> Report:
    """Show balances: what documents have left, and what is available after unbilled usage."""
    from meterbook.cli.output.text import table
    from meterbook.credits.balances import Balance

    found = session.open().balances(customer)
    rows = (
        (
            *(
                str(balance.id),
                balance.customer,
                balance.amount,
                balance.left,
                balance.unbilled,
                balance.available,
                balance.currency,
            ),
            *(
                balance.expires,
                balance.state,
                balance.invoice or ("free" if balance.free else "elsewhere"),
            ),
        )
        for balance in found
    )
    headers = [">id", "customer", ">granted", ">left", ">unbilled", ">available", "", "expires"]
    return Report(found, table([*headers, "state", "sold on"], rows, "No grants."), kind=Balance)


@command(prepaid, "revoke")
def revoke_grant(session: Session, grant: Id, reason: Reason) -> Report:
    """Take back what is left of a grant. If it was paid for, a credit note refunds that."""
    held = session.open().prepaid.revoke(grant, reason)
    return Report(held, [f"Grant {held.id} has had {held.revoked:,f} {held.currency} taken back."])
