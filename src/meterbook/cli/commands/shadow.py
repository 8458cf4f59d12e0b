"""The command that compares another biller's invoices with ours."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from meterbook.cli.frame import Report, Session, app, command
from meterbook.cli.inputs import money_options
from meterbook.cli.output.text import indented, table
from meterbook.core.display import counted, day, shown, some

if TYPE_CHECKING:
    from meterbook.ingest.options import FileOptions
    from meterbook.shadowing.report import Difference, Shadowed

_IN_FULL = 20
_REASONS = ("late", "repeated", "unpriced")
_WORDS = {
    **{reason: f"{reason} usage" for reason in _REASONS},
    "only_ours": "periods that they have not invoiced",
    "only_theirs": "invoices that only they have",
    "manual": "one-offs",
    "prepaid": "prepaid credit",
}


@command(app, "shadow", money_options)
def shadow(
    session: Session,
    options: "FileOptions",
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="CSV, a spreadsheet, JSON or Parquet.")
    ],
    customer: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Only this customer. Repeatable.")
    ] = None,
    events: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=0, help="Events to list for each cause. Default: 5; 100 with --json."
        ),
    ] = None,
) -> Report:
    """Compare another biller's invoices with ours, and say why they differ.

    The file has the columns customer, period_start and total, or is Stripe's export of invoices.
    It changes nothing, and exits with 1 if any differ.

    Example: meterbook shadow invoices.csv
    """
    most = (100 if session.for_a_program else 5) if events is None else events
    found = session.open().shadow(file, options, customers=customer or None, events=most)
    rows = map(_flat, found.differences)
    return Report(found, _page(found), rows, needs_a_person=bool(found.differences))


def _flat(its: "Difference") -> dict[str, object]:
    names = "customer", "period_start", "currency", "ours", "theirs", "difference"
    amounts: dict[str, object] = {cause.reason: cause.amount for cause in its.causes}
    return {
        **{name: getattr(its, name) for name in names},
        **{reason: amounts.get(reason) for reason in _REASONS},
        "unexplained": its.unexplained,
        "why": " ".join(filter(None, [*(cause.detail for cause in its.causes), its.note])),
        "documents": " ".join(its.documents),
        "their_invoices": ", ".join(its.their_invoices),
        "events": " ".join(event.id for cause in its.causes for event in cause.events),
    }


def _page(found: "Shadowed") -> Iterator[str]:
    differences = found.differences
    skipped = f" It left out {found.skipped:,} void or draft." * bool(found.skipped)
    verdict = f"{found.agree:,} agree, {len(differences):,} differ" if differences else "all agree"
    yield f"Compared {counted(found.compared, 'bill')}: {verdict}.{skipped}"
    if not differences:
        return
    yield ""
    headers = ["customer", "period", ">ours", ">theirs", ">difference", "", "why"]
    rows = (
        (
            its.customer,
            _period(its),
            its.ours,
            its.theirs,
            its.difference,
            its.currency or "",
            _why(its),
        )
        for its in differences
    )
    yield from table(headers, rows)
    for its in differences[:_IN_FULL]:
        yield ""
        ours = some(its.documents) or {"preview": "a preview", "estimate": "an estimate"}.get(
            its.state or ""
        )
        sides = [f"ours is {ours}"] * bool(ours)
        sides += [f"theirs is {some(its.their_invoices)}"] * bool(its.their_invoices)
        yield f"{its.customer}, {_period(its)}: {'; '.join(sides)}"
        yield from indented(_story(its))
    if len(differences) > _IN_FULL:
        yield ""
        yield f"Those are the {_IN_FULL} largest; --customer, --csv and --json explain the others."
    for totals in found.totals:
        code = f" {totals.currency}" * bool(totals.currency)
        yield ""
        yield (
            f"We come to {shown(totals.ours)}{code} and they to {shown(totals.theirs)}. They bill"
            f" {shown(totals.underbilled)} too little and {shown(totals.overbilled)} too much."
        )
        causes = sorted(totals.by_cause.items(), key=lambda pair: pair[1], reverse=True)
        if causes:
            listed = ((amount, _WORDS.get(reason, reason)) for reason, amount in causes)
            yield from indented([*table([">", ""], listed)][1:])


def _period(its: "Difference") -> str:
    return its.period or day(its.period_start)


def _why(its: "Difference") -> str:
    if None in (its.ours, its.theirs):
        return "only ours" if its.theirs is None else "only theirs"
    reasons = [*(cause.reason for cause in its.causes), *["unexplained"] * bool(its.unexplained)]
    return ", ".join(reasons) or "lines"


def _story(its: "Difference") -> Iterator[str]:
    for cause in its.causes:
        yield f"{cause.amount:+,f} {cause.reason}: {cause.detail}"
        last = ">repeats" if cause.reason == "repeated" else "arrived"
        rows = (
            (event.id, event.type, event.occurred_at, event.repeats or event.ingested_at)
            for event in cause.events
        )
        yield from indented(
            table(["event", "type", "happened", last], rows) if cause.events else ()
        )
    has_both = None not in (its.ours, its.theirs)
    if has_both and its.unexplained:
        yield f"{its.unexplained:+,f} is unexplained. Compare the prices, and the quantities."
    yield from filter(None, [its.note])
    has_theirs = any((line.theirs or line.their_quantity) is not None for line in its.lines)
    if has_theirs:
        headers = ["line", ">our quantity", ">theirs", ">our amount", ">theirs"]
        cells = ((n.line, n.our_quantity, n.their_quantity, n.ours, n.theirs) for n in its.lines)
        yield from table(headers, cells)
    elif has_both and its.unexplained and its.lines:
        ours = ((line.line, line.our_quantity, line.ours) for line in its.lines)
        yield from table(["our line", ">quantity", ">amount"], ours)
