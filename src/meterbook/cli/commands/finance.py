"""Commands about what usage is worth: usage, revenue, tax, the ledger, reprice and simulate."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from meterbook.cli.frame import From, Number, OneCustomer, Report, Session, To, app, command, group
from meterbook.cli.options import options_of
from meterbook.cli.output.text import indented, table
from meterbook.core.decimals import total
from meterbook.core.display import named, shown
from meterbook.core.reports import as_plain
from meterbook.operations.billing import RepriceRequest
from meterbook.operations.ledger import LockRequest

if TYPE_CHECKING:
    from meterbook.invoicing.spend import PeriodUse
    from meterbook.ledger.operations import CodedPosting

ledger = group("ledger", "List the ledger's entries, and lock months.")
simulate = group(
    "simulate", "Show what other prices or another grace would have done. Nothing changes."
)


@command(app, "usage")
def usage(
    session: Session,
    customer: OneCustomer = None,
    start: From = None,
    end: To = None,
    interval: Annotated[
        str | None, typer.Option(metavar="hour|day|week|month", help="Show a series.")
    ] = None,
    dimension: Annotated[
        str | None, typer.Option(metavar="NAME", help="Break quantities down only by it.")
    ] = None,
) -> Report:
    """Show quantities and spend in open periods; or, with --from, quantities over any span.

    Spend is what the invoice would come to with no more usage, before credit and tax.
    """
    found = session.open().usage(
        customer, start=start, end=end, interval=interval, dimension=dimension
    )
    rows = (
        {
            "customer": period.customer,
            "period_start": period.period_start,
            "period_end": period.period_end,
        }
        | as_plain(use)
        for period in found
        for use in period.meters
    )
    return Report(found, _usage(found), rows)


def _usage(found: Sequence["PeriodUse"]) -> Iterator[str]:
    for period in found:
        span = period.period or f"{shown(period.period_start)} to {shown(period.period_end)}"
        spend = f": {shown(period.spend)} {period.currency} so far" if period.currency else ""
        yield f"{period.customer}, {span}{spend}"
        rows: list[Sequence[object]] = []
        for use in period.meters:
            notes = [f"{use.unreadable:,} unreadable"] * bool(use.unreadable)
            notes += ["some has no price"] * (use.meter in period.unpriced)
            rows.append((use.meter, use.quantity, use.events, "; ".join(notes)))
            rows += (
                (f"  {named(part.dimensions)}", part.quantity, "", "") for part in use.breakdown
            )
        yield from indented(table(["meter", ">quantity", ">events", ""], rows, "No meters."))
    if not found:
        yield "No period is open."


@command(app, "revenue")
def revenue(
    session: Session,
    as_of: Annotated[
        str | None, typer.Option(metavar="TIME", help="The report as it was at this time.")
    ] = None,
) -> Report:
    """Report revenue by the month of the usage, beside what is accrued and what was invoiced."""
    from meterbook.ledger.revenue import MonthRevenue

    def remark(revenue: MonthRevenue) -> str:
        catch_ups = (
            f"with a catch-up of {shown(n)} for {month}" for month, n in revenue.catch_ups.items()
        )
        return "; ".join([*["locked"] * revenue.locked, *catch_ups])

    found = session.open().revenue(as_of)
    rows = (
        (r.month, r.currency, r.recognized, r.accrued, r.invoiced, r.deferred, remark(r))
        for r in found
    )
    text = table(
        ["month", "", ">recognized", ">accrued", ">invoiced", ">deferred", ""],
        rows,
        "No revenue yet.",
    )
    return Report(found, text, kind=MonthRevenue)


@command(app, "tax")
def tax(session: Session, start: From = None, end: To = None) -> Report:
    """Report tax by rate, and by the month in which documents were issued.

    Example: meterbook tax --from 2026-04-01 --to 2026-07-01 --csv
    """
    from meterbook.ledger.tax_report import TaxRow

    found = session.open().ledger.tax_report(start, end)
    rows = (
        (
            *(
                row.month,
                row.name or "",
                "no tax" if row.percent is None else f"{shown(row.percent)}%",
            ),
            *(row.taxable, row.tax, row.currency, row.documents),
        )
        for row in found
    )
    headers = ["month", "rate", ">percent", ">taxable", ">tax", "", ">documents"]
    return Report(found, table(headers, rows, "No documents."), kind=TaxRow)


@command(ledger, "journal")
def journal(session: Session, start: From = None, end: To = None) -> Report:
    """List entries by when they were booked.

    Example: meterbook ledger journal --from 2026-04-01 --to 2026-05-01 --csv
    """
    found = session.open().ledger.journal(start, end)
    rows = (
        (
            e.booked_at,
            e.document,
            e.customer,
            e.account if e.account_code == e.account else f"{e.account_code} {e.account}",
            e.debit or "",
            e.credit or "",
            e.currency,
            e.label,
        )
        for e in found
    )
    text = table(["booked", "document", "customer", "account", ">debit", ">credit", "", ""], rows)
    return Report(found, text, map(_with_sides, found))


def _with_sides(posting: "CodedPosting") -> dict[str, object]:
    row = as_plain(posting) | {
        "debit": posting.debit,
        "credit": posting.credit,
        "label": posting.label,
    }
    last = {name: row.pop(name) for name in ("tax_rate", "account_code")}
    return {**row, **last}


@command(ledger, "lock", options_of(LockRequest, "month"))
def lock(session: Session, request: LockRequest) -> Report:
    """Fix the revenue of a month and all before it. Later corrections become catch-ups."""
    return Report(request.run(session.open()), [f"Revenue is locked through {request.month}."])


@command(app, "reprice", options_of(RepriceRequest))
def reprice(session: Session, request: RepriceRequest, number: Number) -> Report:
    """Show what an invoice's period would cost under today's terms.

    Example: meterbook reprice INV-000042 --confirm --reason "the discount began in March"
    """
    from meterbook.cli.output import pages

    repriced = request.run(session.open(), number)
    text = [
        f"{repriced.customer}, {repriced.period}:"
        f" billed {shown(repriced.billed)}, now {shown(repriced.rated)}.",
        *indented(pages.lines(repriced.lines, f"Due {repriced.currency}", repriced.due)),
        "Approved: it will be posted as an adjustment."
        if request.confirm
        else "Nothing was changed.",
    ]
    return Report(repriced, text, repriced.lines)


@command(simulate, "prices")
def prices(
    session: Session,
    config: Annotated[str, typer.Option(metavar="FILE", help="The other catalog.")],
    start: From = None,
    end: To = None,
) -> Report:
    """Show what past periods would have cost under another catalog, by customer."""
    from meterbook.invoicing.price_simulation import PriceEffect

    found = session.open().simulate_prices(config, start=start, end=end)
    rows: list[Sequence[object]] = [
        (
            e.customer,
            e.periods,
            e.current,
            e.simulated,
            e.difference,
            e.currency,
            ", ".join(e.left_out),
        )
        for e in found
    ]
    for currency in sorted({effect.currency for effect in found}):
        figures = ((e.current, e.simulated, e.difference) for e in found if e.currency == currency)
        rows.append(("Total", "", *map(total, zip(*figures, strict=True)), currency, ""))
    headers = [
        "customer",
        ">periods",
        ">current",
        ">simulated",
        ">difference",
        "",
        "partly left out",
    ]
    return Report(found, table(headers, rows, "No period has ended."), kind=PriceEffect)
