"""Commands about terms: apply, catalog, customers and subscriptions."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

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
from meterbook.cli.inputs import pairs, table_options

if TYPE_CHECKING:
    from meterbook.accounts.editing.edits import Edited, Manner
    from meterbook.ingest.options import FileOptions

catalog = group("catalog", "The stored catalog.")
customers = group("customers", "Customers.")
subscriptions = group(
    "subscriptions", "Subscriptions. A time with no offset is in the customer's zone."
)

File = Annotated[str, typer.Argument(metavar="FILE")]
Customer = Annotated[str, typer.Argument(metavar="CUSTOMER")]
At = Annotated[
    str | None, typer.Option(metavar="TIME", help="A time, or period-end. Default: now.")
]
Discount = Annotated[str | None, typer.Option(metavar="PERCENT", help="As in 10%.")]
Which = Annotated[
    int | None,
    typer.Option("--subscription", metavar="ID", help="Which one, if there are several."),
]


def _text(about: str, metavar: str = "TEXT") -> Any:
    return typer.Option(metavar=metavar, help=about)


def manner(
    retroactive: Annotated[
        bool,
        typer.Option(
            "--retroactive", help="Allow it to change the charge for time that has passed."
        ),
    ] = False,
    reason: OptionalReason = None,
    dry_run: DryRun = False,
) -> "Manner":
    from meterbook.accounts.editing.edits import Manner

    return Manner(retroactive, dry_run, reason)


def details(
    name: Annotated[str | None, _text("The name on invoices.")] = None,
    address: Annotated[str | None, _text("The address on invoices.")] = None,
    tax_id: Annotated[str | None, _text("The customer's tax id.")] = None,
    po_number: Annotated[str | None, _text("Their purchase order.")] = None,
    note: Annotated[str | None, _text("A note on invoices.")] = None,
    timezone: Annotated[str | None, _text("The zone of their periods.", "ZONE")] = None,
    tax: Annotated[str | None, _text("As in 8.5%.", "PERCENT")] = None,
    hold: Annotated[
        bool | None, typer.Option("--hold/--no-hold", help="Issue nothing to them until released.")
    ] = None,
    spend_threshold: Annotated[
        list[str] | None,
        _text('Announce when a period\'s spend reaches it. Repeatable; "" for none.', "AMOUNT"),
    ] = None,
    external_id: Annotated[
        list[str] | None, _text("Their id in another system. Repeatable.", "SYSTEM=ID")
    ] = None,
    metadata: Annotated[
        list[str] | None, _text("Anything else to keep. Repeatable.", "KEY=VALUE")
    ] = None,
) -> dict[str, Any]:
    given = {
        "name": name,
        "address": address,
        "tax_id": tax_id,
        "po_number": po_number,
        "note": note,
    }
    tables = {
        "external_ids": pairs(external_id, "--external-id"),
        "metadata": pairs(metadata, "--metadata"),
    }
    return {
        **given,
        "timezone": timezone,
        "tax": tax,
        "hold": hold,
        "spend_thresholds": list(filter(None, spend_threshold)) if spend_threshold else None,
        **{k: v for k, v in tables.items() if v},
    }


def _edited(result: "Edited", how: "Manner") -> Report:
    from meterbook.accounts.export import Change
    from meterbook.cli.output import pages

    return Report(result, pages.edited(result, how.dry_run), result.changes, Change)


@command(app, "apply", manner)
def apply(
    session: Session,
    how: "Manner",
    file: File,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Allow it to take back what commands have changed.")
    ] = False,
) -> Report:
    """Store a catalog as the next version, and show what it changes.

    Example: meterbook apply billing.toml --dry-run
    """
    from msgspec.structs import replace

    books = session.open(create=True, keep=not how.dry_run)
    return _edited(books.apply(file, replace(how, overwrite=overwrite)), how)


@command(catalog, "export")
def export(
    session: Session,
    version: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=1 << 31, help="An earlier version, without customers."
        ),
    ] = None,
) -> Report:
    """Print the catalog, with the customers and subscriptions in the books, as TOML."""
    from meterbook.catalog.parse import parse_toml

    toml = session.open().export_catalog(version)
    if not session.for_a_program:
        sys.stdout.write(toml)  # TOML escapes what a terminal would obey, in its own way
    return Report(parse_toml(toml), [])


@command(customers, "list")
def list_customers(session: Session) -> Report:
    """List customers."""
    from meterbook.accounts.reading import customer_table
    from meterbook.cli.output.text import table

    found = session.open().customers.list()
    rows = (
        (
            customer.id,
            customer.name,
            customer.timezone,
            customer.tax and f"{customer.tax}%",
            customer.hold,
        )
        for customer in found
    )
    text = table(["id", "name", "zone", ">tax", "hold"], rows)
    return Report(
        found, text, ({"customer": customer.id, **customer_table(customer)} for customer in found)
    )


@command(customers, "show")
def show_customer(session: Session, customer: Customer) -> Report:
    """Show a customer's details."""
    from meterbook.accounts.reading import customer_table
    from meterbook.cli.output.text import table

    found = session.open().customers.show(customer)
    return Report(found, table(["id", found.id], customer_table(found).items(), found.id))


@command(customers, "add", manner, details)
def add_customer(
    session: Session, how: "Manner", given: dict[str, Any], customer: Customer
) -> Report:
    """Add a customer.

    Example: meterbook customers add acme --name "Acme Inc." --timezone America/Los_Angeles
    """
    return _edited(
        session.open(create=True, keep=not how.dry_run).customers.add(customer, how, **given), how
    )


@command(customers, "change", manner, details)
def change_customer(
    session: Session, how: "Manner", given: dict[str, Any], customer: Customer
) -> Report:
    """Change a customer's details. Empty text clears one."""
    return _edited(session.open().customers.change(customer, how, **given), how)


@command(customers, "import", manner, table_options)
@command(subscriptions, "import", manner, table_options)
def import_customers(session: Session, how: "Manner", options: "FileOptions", file: File) -> Report:
    """Add or update customers and their subscriptions from a CSV file: all rows, or none.

    The columns are customer, and any of the catalog's keys for a customer or a subscription.
    """
    return _edited(session.open().customers.import_file(file, how, options), how)


@command(subscriptions, "list")
def list_subscriptions(
    session: Session,
    customer: OneCustomer = None,
) -> Report:
    """List subscriptions."""
    from meterbook.accounts.editing.subscriptions import Listed
    from meterbook.cli.output.text import table

    found = session.open().subscriptions.list(customer)
    rows = (
        (
            str(s.id or "-"),
            s.customer,
            s.plan,
            s.start,
            s.end,
            s.closed_through,
            s.default,
            "; ".join(map(str, s.scheduled)),
        )
        for s in found
    )
    headers = [
        ">id",
        "customer",
        "plan",
        "start",
        "end",
        "invoiced through",
        "default",
        "scheduled",
    ]
    return Report(found, table(headers, rows), kind=Listed)


@command(subscriptions, "add", manner)
def add_subscription(
    session: Session,
    how: "Manner",
    customer: Customer,
    plan: Annotated[str, _text("The plan.", "NAME")],
    start: Annotated[
        str | None,
        typer.Option(
            "--start",
            "--at",
            metavar="TIME",
            help="A time, or period-end for that of their present subscription. Default: now.",
        ),
    ] = None,
    end: Annotated[str | None, _text("A time, or period-end.", "TIME")] = None,
    align: Annotated[str | None, _text("Where periods begin.", "calendar|start")] = None,
    discount: Discount = None,
    bill_from: Annotated[
        str | None, _text("Periods before it were billed elsewhere.", "TIME")
    ] = None,
) -> Report:
    """Subscribe a customer, adding them if they are new.

    Example: meterbook subscriptions add acme --plan pro --start 2026-01-15
    """
    result = session.open().subscriptions.add(
        customer,
        plan,
        how,
        start=start,
        end=end,
        align=align,
        discount=discount,
        bill_from=bill_from,
    )
    return _edited(result, how)


@command(subscriptions, "change", manner)
def change_subscription(
    session: Session,
    how: "Manner",
    customer: Customer,
    plan: Annotated[str | None, _text("The plan to move to.", "NAME")] = None,
    at: At = None,
    discount: Discount = None,
    later: Annotated[
        str | None, _text("What becomes of changes that are set for after this one.", "keep|drop")
    ] = None,
    which: Which = None,
) -> Report:
    """Move a subscription to another plan or discount, and show all that is then scheduled.

    With --retroactive and no --at, a discount holds from the subscription's start.

    Example: meterbook subscriptions change acme --plan pro --at period-end
    """
    held = session.open().subscriptions
    return _edited(
        held.change(customer, plan, how, at=at, discount=discount, later=later, subscription=which),
        how,
    )


@command(subscriptions, "end", manner)
def end_subscription(
    session: Session, how: "Manner", customer: Customer, at: At = None, which: Which = None
) -> Report:
    """End a subscription. Its last period closes like any other.

    Ending it at its start takes it away, and the next close credits what was billed ahead. Once
    it has earned something, that needs --retroactive.
    """
    return _edited(session.open().subscriptions.end(customer, how, at=at, subscription=which), how)


@command(subscriptions, "resume", manner)
def resume_subscription(
    session: Session, how: "Manner", customer: Customer, which: Which = None
) -> Report:
    """Take back an end that is still to come."""
    return _edited(session.open().subscriptions.resume(customer, how, subscription=which), how)
