"""Commands about commitments."""

from typing import Annotated

import typer

from meterbook.cli.commands.terms import Customer, edited
from meterbook.cli.frame import OneCustomer, Report, Session, command, group
from meterbook.cli.options import options_of
from meterbook.cli.output.text import table
from meterbook.operations.commitments import CommitmentChange, CommitmentRemoval, NewCommitment

commitments = group(
    "commitments",
    "Add, change and follow commitments. A time with no offset is in the customer's zone.",
)

_FLAGS = {"meters": "--meter", "children": "--child", "instalments": "--instalment"}


@command(commitments, "add", options_of(NewCommitment, "customer", flags=_FLAGS))
def add_commitment(session: Session, edit: NewCommitment) -> Report:
    """Add a commitment. The next close invoices whatever is due for it.

    Example: meterbook commitments add acme --amount 12000 --start 2026-01-01 --end 2027-01-01
    """
    return edited(edit.run(session.open()), edit)


@command(commitments, "change", options_of(CommitmentChange, "customer", flags=_FLAGS))
def change_commitment(session: Session, edit: CommitmentChange) -> Report:
    """Change a commitment. Empty text clears a key."""
    return edited(edit.run(session.open()), edit)


@command(commitments, "remove", options_of(CommitmentRemoval, "customer"))
def remove_commitment(session: Session, edit: CommitmentRemoval) -> Report:
    """Take a commitment away, as if it had never been.

    The next close credits its instalments, and invoices the usage that it had paid for.
    """
    return edited(edit.run(session.open()), edit)


@command(commitments, "list")
def list_commitments(session: Session, customer: OneCustomer = None) -> Report:
    """List commitments, with what has been invoiced for each."""
    from meterbook.accounts.editing.commitments import ListedCommitment

    found = session.open().commitments.list(customer)
    rows = (
        (
            *(its.customer, its.name, its.start, its.end, its.total),
            "credits" if its.in_credits else its.currency,
            "by instalments" if its.instalments else its.invoice.replace("_", " "),
            None if its.is_postpaid else its.invoiced,
        )
        for its in found
    )
    headers = ["customer", "name", "start", "end", ">amount", "", "invoice", ">invoiced"]
    return Report(found, table(headers, rows, "No commitments."), kind=ListedCommitment)


@command(commitments, "statement")
def commitment_statement(
    session: Session,
    customer: Customer,
    name: Annotated[str | None, typer.Option(metavar="NAME", help="Only this one.")] = None,
) -> Report:
    """Show each draw on a customer's commitments, what is left, and when that will run out."""
    from meterbook.cli.output.statement_pages import grant_statements, movements

    found = session.open().commitments.statement(customer, name)
    return Report(found, grant_statements(found), movements(found))
