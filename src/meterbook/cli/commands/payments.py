"""Commands about who has paid: payments and receivables."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from meterbook.cli.frame import DryRun, OneCustomer, Report, Session, app, command, group
from meterbook.cli.inputs import money_options
from meterbook.cli.options import options_of
from meterbook.cli.output.text import table
from meterbook.core.display import counted, shown
from meterbook.core.errors import quoted
from meterbook.operations.payments import (
    CatchUp,
    CreditApplication,
    NewPayment,
    NewRefund,
    PaymentFailure,
    PaymentReversal,
)

if TYPE_CHECKING:
    from meterbook.ingest.options import FileOptions
    from meterbook.payments.importing import ImportedPayments
    from meterbook.payments.matching import Part, RowResult
    from meterbook.payments.payment import Payment
    from meterbook.payments.receivables import Receivable
    from meterbook.payments.recording import Recorded

payments = group("payments", "Record payments, refunds and failures.")

_ROWS_SHOWN = 100  # of those that need nobody


@command(app, "receivables")
def receivables(
    session: Session,
    customer: OneCustomer = None,
    as_of: Annotated[
        str | None, typer.Option(metavar="TIME", help="Count only what happened before this.")
    ] = None,
) -> Report:
    """List each unpaid document, with what is open of it and its age.

    A negative amount is owed to the customer.
    """
    from meterbook.payments.receivables import Receivable

    found = session.open().receivables(customer, as_of=as_of)
    return Report(found, _receivables(found), kind=Receivable)


def _receivables(found: Sequence["Receivable"]) -> Iterator[str]:
    rows = (
        (
            *(its.number, its.customer, its.issue_date, its.due_date, its.total, its.open),
            *(its.currency, its.age_days, its.days_overdue or ""),
            "a payment failed" if its.failed_at and its.open > 0 else its.state.replace("_", " "),
        )
        for its in found
    )
    headers = ["number", "customer", "issued", "due", ">total", ">open", "", ">age", ">overdue", ""]
    yield from table(headers, rows, "Nothing is open.")
    if found:
        from meterbook.payments import ageing

        sums = (
            (its.currency, *(amount or None for amount in its.bands), its.open)
            for its in ageing.by_currency(found)
        )
        yield ""
        yield from table(["", *(f">{name}" for name in (*ageing.BANDS, "open in all"))], sums)


@command(payments, "add", options_of(NewPayment))
def add(session: Session, request: NewPayment) -> Report:
    """Record a payment. The same invoice and reference again change nothing.

    Example: meterbook payments add --invoice INV-000042 --amount 100 --reference TX-981
    """
    return _recorded(request.run(session.open()))


@command(payments, "import", money_options)
def import_payments(
    session: Session,
    options: "FileOptions",
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="CSV or a spreadsheet. - is standard input.")
    ],
    dry_run: DryRun = False,
) -> Report:
    """Record the payments on a bank statement. Importing a row again changes nothing.

    It also takes a plain list, with the columns invoice, amount and reference. It exits with 1 if
    a row needs a person.

    Example: meterbook payments import statement.csv --dry-run
    """
    from meterbook.payments.matching import RowResult

    result = session.open().payments.import_file(file, options, dry_run=dry_run)
    return Report(result, _imported(result), result.rows, RowResult, bool(result.needs_a_person))


def _imported(result: "ImportedPayments") -> Iterator[str]:
    def rows(outcome: str) -> list["RowResult"]:
        return [its for its in result.rows if its.outcome == outcome]

    def start(its: "RowResult") -> tuple[object, ...]:
        return str(its.row), its.date, its.amount, its.currency or "", its.reference

    headers = [">row", "date", ">amount", "", "reference"]
    if recorded := rows("recorded"):
        paid = ((*start(its), "; ".join(map(_paid, its.parts))) for its in recorded[:_ROWS_SHOWN])
        yield from table([*headers, "pays"], paid)
        if len(recorded) > _ROWS_SHOWN:
            yield f"The first {_ROWS_SHOWN}; --csv shows every row."
        yield ""
    if unclear := rows("needs_a_person"):
        listed = (
            (*start(its), f"{its.reason}" + f": {quoted(its.text)}" * bool(its.text))
            for its in unclear
        )
        yield from table([*headers, "why it needs a person"], listed)
        yield (
            "To record money that came in, use `meterbook payments add` with the row's reference."
        )
        yield ""
    sums = " and ".join(f"{shown(amount)} {code}" for code, amount in result.totals.items())
    verb = "Would record" if result.dry_run else "Recorded"
    yield (
        f"{verb} {counted(result.recorded, 'row')}{f', for {sums}' * bool(sums)}."
        f" Already recorded: {result.repeats:,}. Skipped: {result.skipped:,}."
        f" For a person: {result.needs_a_person:,}."
    )


def _paid(part: "Part") -> str:
    left = part.open and f"{shown(part.open.copy_abs())} {'open' if part.open > 0 else 'overpaid'}"
    return f"{shown(part.amount)} of {part.invoice}" + f" ({left})" * bool(left)


@command(payments, "refund", options_of(NewRefund))
def refund(session: Session, request: NewRefund) -> Report:
    """Record money that you have paid back.

    It changes no document. To lower what the customer owes as well, credit or void the invoice.
    """
    return _recorded(request.run(session.open()))


@command(payments, "fail", options_of(PaymentFailure))
def fail(session: Session, request: PaymentFailure) -> Report:
    """Record a payment that failed. One that was recorded with this reference is taken back."""
    return _recorded(request.run(session.open()))


@command(payments, "apply", options_of(CreditApplication))
def apply(session: Session, request: CreditApplication) -> Report:
    """Settle an invoice from a credit note, or from what was overpaid on another.

    Example: meterbook payments apply --credit CN-000003 --invoice INV-000042
    """
    return _recorded(request.run(session.open()))


@command(payments, "reverse", options_of(PaymentReversal))
def reverse(
    session: Session,
    request: PaymentReversal,
    payment: Annotated[int, typer.Argument(metavar="ID")],
) -> Report:
    """Take back a payment or a refund that was recorded by mistake."""
    return _recorded(request.run(session.open(), payment))


@command(payments, "catch-up", options_of(CatchUp))
def catch_up(session: Session, request: CatchUp) -> Report:
    """Record earlier documents as settled, in books that have kept no payments so far.

    Example: meterbook payments catch-up --through 2026-04-01 --reason "paid before we kept track"
    """
    found = request.run(session.open())
    return Report(found, _table(found, "Nothing was open."))


@command(payments, "list")
def list_payments(
    session: Session,
    customer: OneCustomer = None,
    invoice: Annotated[str | None, typer.Option(metavar="NUMBER", help="Only its own.")] = None,
) -> Report:
    """List payments, refunds and failures, in the order that they were recorded."""
    from meterbook.payments.payment import Payment

    found = session.open().payments.list(customer, invoice=invoice)
    return Report(found, _table(found, "No payments."), kind=Payment)


def _table(found: Sequence["Payment"], empty: str) -> Iterator[str]:
    rows = (
        (
            *(str(its.id), its.paid_at, its.kind, its.customer, its.invoice, its.amount),
            *(its.currency, its.reference, _remark(its)),
        )
        for its in found
    )
    headers = [">id", "date", "kind", "customer", "invoice", ">cash", "", "reference", ""]
    return table(headers, rows, empty)


def _remark(payment: "Payment") -> str:
    applied = payment.source and f"{shown(payment.applied)} from {payment.source}"
    reverses = payment.reverses and f"takes back {payment.reverses}"
    return "; ".join(str(part) for part in (applied, reverses, payment.reason) if part)


def _recorded(result: "Recorded") -> Report:
    amount, code = result.applied or result.amount, result.currency
    what = f"{result.kind.capitalize()} {result.id} on {result.invoice}"
    what += f", of {shown(amount.copy_abs())} {code}" * bool(amount)
    if result.is_repeat:
        what += (
            ", had been recorded"
            + " and then taken back" * result.is_reversed
            + ", so nothing changed"
        )
    if result.is_reversed and result.kind == "payment":
        what += ". For a second try under the same reference, give its --date"
    left = f"{shown(result.open.copy_abs())} {code}"
    state = f"{left} is open" if result.open > 0 else f"{left} is owed to {result.customer}"
    return Report(result, [f"{what}. {state if result.open else 'Nothing is open'}."])
