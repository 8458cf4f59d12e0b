"""Commands about terms: apply, catalog, customers and subscriptions."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from meterbook.cli.frame import OneCustomer, Report, Session, app, command, group
from meterbook.cli.inputs import table_options
from meterbook.cli.options import options_of
from meterbook.cli.output.text import table
from meterbook.operations.accounts import (
    CustomerChange,
    Edit,
    Ending,
    NewCatalog,
    NewCustomer,
    NewOverride,
    NewSubscription,
    Resumption,
    SubscriptionChange,
)

if TYPE_CHECKING:
    from meterbook.accounts.editing.edits import Edited
    from meterbook.ingest.options import FileOptions

catalog = group("catalog", "Export the stored catalog.")
customers = group("customers", "Add, change, import and list customers.")
subscriptions = group(
    "subscriptions",
    "Start, change, end and list subscriptions. A time with no offset is in the customer's zone.",
)

File = Annotated[str, typer.Argument(metavar="FILE")]
Customer = Annotated[str, typer.Argument(metavar="CUSTOMER")]


_DETAIL_FLAGS = {
    "spend_thresholds": "--spend-threshold",
    "external_ids": "--external-id",
    "quotas": "--quota",
    "features": "--feature",
}


def edited(result: "Edited", edit: Edit) -> Report:
    from meterbook.accounts.export import Change
    from meterbook.cli.output import pages

    return Report(result, pages.edited(result, edit.dry_run), result.changes, Change)


@command(app, "apply", options_of(NewCatalog, toml=""))  # the text comes from the file
def apply(session: Session, edit: NewCatalog, file: File) -> Report:
    """Store a catalog as the next version, and show what it changes.

    Example: meterbook apply billing.toml --dry-run
    """
    books = session.open(create=True, keep=not edit.dry_run)
    return edited(books.apply(file, edit.manner()), edit)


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

    books = session.open()
    found = books.customers.list()
    rows = (
        (
            customer.id,
            customer.name,
            customer.timezone,
            customer_table(customer).get("tax"),
            customer.hold,
            customer.parent_at(books.present()),
        )
        for customer in found
    )
    text = table(["id", "name", "zone", ">tax", "hold", "parent"], rows)
    return Report(
        found, text, ({"customer": customer.id, **customer_table(customer)} for customer in found)
    )


@command(customers, "show")
def show_customer(session: Session, customer: Customer) -> Report:
    """Show a customer's details."""
    from meterbook.accounts.reading import customer_table

    found = session.open().customers.show(customer)
    children = ", ".join(dict.fromkeys(membership.child for membership in found.children))
    rows = [*customer_table(found).items(), *[("children", children)] * bool(children)]
    return Report(found, table(["id", found.id], rows, found.id))


@command(customers, "add", options_of(NewCustomer, "id", flags=_DETAIL_FLAGS))
def add_customer(session: Session, edit: NewCustomer) -> Report:
    """Add a customer.

    Example: meterbook customers add acme --name "Acme Inc." --timezone America/Los_Angeles
    """
    return edited(edit.run(session.open(create=True, keep=not edit.dry_run)), edit)


@command(customers, "change", options_of(CustomerChange, flags=_DETAIL_FLAGS))
def change_customer(session: Session, edit: CustomerChange, customer: Customer) -> Report:
    """Change a customer's details. Empty text clears one."""
    return edited(edit.run(session.open(), customer), edit)


@command(customers, "import", options_of(Edit), table_options)
@command(subscriptions, "import", options_of(Edit), table_options)
def import_customers(session: Session, edit: Edit, options: "FileOptions", file: File) -> Report:
    """Add or update customers and their subscriptions from a CSV file: all rows, or none.

    The columns are customer, and any of the catalog's keys for a customer or a subscription.
    """
    return edited(session.open().customers.import_file(file, edit.manner(), options), edit)


@command(subscriptions, "list")
def list_subscriptions(
    session: Session,
    customer: OneCustomer = None,
) -> Report:
    """List subscriptions."""
    from meterbook.accounts.editing.subscriptions import Listed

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
            "; ".join(map(str, s.overrides)),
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
        "overrides",
    ]
    return Report(found, table(headers, rows), kind=Listed)


@command(
    subscriptions, "add", options_of(NewSubscription, "customer", flags={"start": "--start --at"})
)
def add_subscription(session: Session, edit: NewSubscription) -> Report:
    """Subscribe a customer, adding them if they are new.

    Example: meterbook subscriptions add acme --plan pro --start 2026-01-15
    """
    return edited(edit.run(session.open()), edit)


@command(subscriptions, "change", options_of(SubscriptionChange, "customer"))
def change_subscription(session: Session, edit: SubscriptionChange) -> Report:
    """Move a subscription to another plan or discount, and show all that is then scheduled.

    With --retroactive and no --at, a discount holds from the subscription's start.

    Example: meterbook subscriptions change acme --plan pro --at period-end
    """
    return edited(edit.run(session.open()), edit)


@command(subscriptions, "end", options_of(Ending, "customer"))
def end_subscription(session: Session, edit: Ending) -> Report:
    """End a subscription. Its last period closes like any other.

    Ending it at its start takes it away, and the next close credits what was billed ahead. Once
    it has earned something, that needs --retroactive.
    """
    return edited(edit.run(session.open()), edit)


@command(
    subscriptions, "override", options_of(NewOverride, "customer", flags={"meters": "--meter"})
)
def override_price(session: Session, edit: NewOverride) -> Report:
    """Give some of a customer's usage a price or a discount of its own.

    Example: meterbook subscriptions override acme --meter input --price 1.80 --per 1000000
    """
    return edited(edit.run(session.open()), edit)


@command(subscriptions, "resume", options_of(Resumption, "customer"))
def resume_subscription(session: Session, edit: Resumption) -> Report:
    """Take back an end that is still to come."""
    return edited(edit.run(session.open()), edit)
