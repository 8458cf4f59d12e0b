"""A document's tax, rounded once for each rate."""

from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal

from meterbook.core.decimals import ZERO, minus, plain, total
from meterbook.core.money import percent_of
from meterbook.invoicing.documents.inputs import InvoiceInputs
from meterbook.rating.lines import Line, LineRef, total_of
from meterbook.rating.shares import following


def tax_lines(lines: Sequence[Line], inputs: InvoiceInputs) -> list[Line]:
    currency, taxed = inputs.heading.currency, defaultdict(list)

    def tax_on(base: Decimal, rate: Decimal) -> Decimal:
        returned = [returned for returned in inputs.returned_tax if returned.rate == rate]
        amount, tax = (
            total(returned_tax.amount for returned_tax in returned),
            total(returned_tax.tax for returned_tax in returned),
        )
        if inputs.cancels:
            amount, tax = minus(ZERO, amount), minus(ZERO, tax)
        return currency.total([currency.round(percent_of(minus(base, amount), rate)), tax])

    for line in lines:
        if line.tax_rate:
            taxed[line.tax_rate].append(line)
    bases = {rate: currency.round(total_of(its)) for rate, its in taxed.items()}
    return [
        Line(
            kind="tax",
            description=f"Tax at {plain(rate)}% on {base:,f}",
            amount=(tax := tax_on(base, rate)),
            shares=following(currency, tax, taxed[rate]),
            tax_rate=rate,
            ref=LineRef("tax", number=place).text,
        )
        for place, (rate, base) in enumerate(bases.items())
    ]
