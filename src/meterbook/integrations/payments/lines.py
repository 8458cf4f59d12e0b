"""A document's lines as a processor wants them: each with its period and its part of the tax."""

from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction

from msgspec import Struct

from meterbook.core.decimals import ZERO, minus, summed, total
from meterbook.core.display import shown
from meterbook.core.money import Currency
from meterbook.core.periods import Span
from meterbook.core.tax import ByRate, TaxRate, exact_tax, included_in, rates_of
from meterbook.invoicing.documents.invoices import Document
from meterbook.invoicing.documents.tax import TaxAmount
from meterbook.rating.lines import Line


class LineTax(Struct, frozen=True):
    rate: TaxRate
    taxable: Decimal
    amount: Decimal


class OutgoingLine(Struct, frozen=True):
    description: str
    amount: Decimal  # without the taxes that are added to it
    period: Span
    taxes: tuple[LineTax, ...] = ()

    @property
    def added_tax(self) -> Decimal:
        return total(tax.amount for tax in self.taxes if not tax.rate.is_included)


def lines_of(document: Document) -> list[OutgoingLine]:
    periods = {
        (section.subscription_id, charge.period.start): charge.period
        for section in document.inputs.sections
        for charge in reversed([*section.charges(), *(draw.charge for draw in section.draws)])
    }
    lines = [line for line in document.invoice.lines if line.kind != "tax"]
    taxes = _by_line(lines, document.invoice.taxes, document.inputs.heading.currency)
    return [
        OutgoingLine(
            line.description + (f" ({shown(line.quantity)})" if line.meter else ""),
            line.amount,
            periods[line.subscription or document.subscription_id, start]
            if (start := line.adjustment_for_period or line.advance_for_period)
            else document.inputs.section_of(line.subscription).heading.period,
            tuple(
                LineTax(rate, minus(line.amount, included_in(by_rate)), amount)
                for rate, amount in by_rate.items()
            ),
        )
        for line, by_rate in zip(lines, taxes, strict=True)
    ]


def _by_line(lines: Sequence[Line], taxes: Sequence[TaxAmount], currency: Currency) -> list[ByRate]:
    """The document rounded each rate once, and the lines' parts must add up to just that."""
    parts: list[ByRate] = [{} for _ in lines]
    for tax in taxes:
        rate, exact, given = tax.rate, Fraction(), ZERO
        bearing = [place for place, line in enumerate(lines) if rate in rates_of(line.tax)]
        for place in bearing:
            exact += exact_tax(lines[place].amount, lines[place].tax)[rate]
            parts[place][rate], given = minus(currency.round(exact), given), currency.round(exact)
        if bearing:
            largest = max(bearing, key=lambda place: lines[place].amount.copy_abs())
            parts[largest][rate] = total([parts[largest][rate], minus(tax.amount, given)])
    return parts


def folded(lines: Sequence[OutgoingLine], most: int) -> list[OutgoingLine]:
    """At most that many. The last give way to one for each period."""
    kept, rest = list(lines), defaultdict[Span, list[OutgoingLine]](list)
    while kept and len(kept) + len(rest) > most:
        rest[kept[-1].period].append(kept.pop())
    groups = [rest[period] for period in sorted(rest)]
    if len(groups) > most:
        groups[most - 1 :] = [[line for group in groups[most - 1 :] for line in group]]
    return [*kept, *map(_as_one, groups)]


def _as_one(lines: Sequence[OutgoingLine]) -> OutgoingLine:
    if len(lines) == 1:
        return lines[0]
    span = Span(min(line.period.start for line in lines), max(line.period.end for line in lines))
    taxes = [tax for line in lines for tax in line.taxes]
    taxable = summed(*({tax.rate: tax.taxable} for tax in taxes))
    amounts = summed(*({tax.rate: tax.amount} for tax in taxes))
    return OutgoingLine(
        f"{len(lines):,} more lines",
        total(line.amount for line in lines),
        span,
        tuple(LineTax(rate, taxable[rate], amount) for rate, amount in amounts.items()),
    )
