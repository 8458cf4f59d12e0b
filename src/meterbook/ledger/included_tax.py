"""Where prices include tax, charges are booked whole, and their tax is then taken out of them."""

from collections.abc import Iterator
from decimal import Decimal

from meterbook.accounts.account import NO_SUBSCRIPTION
from meterbook.core.decimals import ZERO, minus, summed, total
from meterbook.core.periods import Span
from meterbook.core.tax import included_in
from meterbook.invoicing.documents.charges import billed_by, credited_by, key_of, tax_by_part
from meterbook.invoicing.documents.inputs import ChargeKey, InvoiceInputs
from meterbook.ledger.grant_moves import Move
from meterbook.rating.months import Months, added, spread


def included_tax_moves(inputs: InvoiceInputs, in_all: Decimal) -> Iterator[Move]:
    """They come to minus `in_all`, which is the tax that the document's lines include."""
    heading, today = inputs.heading, {inputs.month_of_issue: Decimal(1)}
    by_part = tax_by_part(inputs, summed(billed_by(inputs), credited_by(inputs)))
    by_charge = summed(*({key: included_in(tax)} for (key, _), tax in by_part.items()))
    if rest := minus(in_all, total(by_charge.values())):
        by_charge[ChargeKey("one_off", 0)] = rest
    for key, tax in by_charge.items():
        period, months = _earning(inputs, key) or (heading.period, today)
        months = months or {"": Decimal(1)}
        subscription_id = key.id if key.period_start else NO_SUBSCRIPTION
        weights = {month: amount.copy_abs() for month, amount in months.items()}
        for month, amount in spread(minus(ZERO, tax), weights, heading.currency).items():
            if amount:
                yield Move("included_tax", subscription_id, period, amount, month)


def _earning(inputs: InvoiceInputs, key: ChargeKey) -> tuple[Span, Months] | None:
    """A charge's period, and the months that earn it; none while it is deferred."""
    section = inputs.section_of(key.id)
    for rated in section.rated_periods:
        if rated.terms.period.start == key.period_start:
            return rated.terms.period, added(rated.billed_months, rated.months) or rated.months
    for item in inputs.items:
        if item.against == key and (item.deferred or item.months):
            return item.deferred or inputs.heading.period, item.months
    drawn = (draw.charge for its in inputs.sections for draw in its.draws)
    charges = (*section.parts, *drawn)
    return next(((its.period, its.months) for its in charges if key_of(its) == key), None)
