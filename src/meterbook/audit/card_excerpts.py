"""Rate cards for an evidence bundle: just the rows that priced the customer's usage."""

from zoneinfo import ZoneInfo

from msgspec.structs import replace

from meterbook.accounts.terms import Terms
from meterbook.catalog.rate_cards.card import RateCard
from meterbook.catalog.rate_cards.table import Row, in_order
from meterbook.invoicing.documents.inputs import InvoiceInputs
from meterbook.metering.measure import measure
from meterbook.metering.queries import EventReader
from meterbook.rating.usage import Usage


def with_excerpts(view: EventReader, inputs: InvoiceInputs) -> InvoiceInputs:
    if not any(rated.terms.rate_cards for rated in inputs.rated_periods):
        return inputs
    measured = measure(view, [rated.query() for rated in inputs.rated_periods])
    rated_periods = (
        replace(rated, terms=_with_excerpts(rated.terms, measurement.usage))
        for rated, measurement in zip(inputs.rated_periods, measured, strict=True)
    )
    return replace(inputs, rated_periods=tuple(rated_periods))


def _with_excerpts(terms: Terms, usage: Usage) -> Terms:
    excerpts = {card.name: _excerpt(card, terms, usage) for card in terms.rate_cards}
    plans = (
        replace(part.plan, rate_cards=tuple(excerpts[card.name] for card in part.plan.rate_cards))
        for part in terms.slices
    )
    slices = (replace(part, plan=plan) for part, plan in zip(terms.slices, plans, strict=True))
    return replace(terms, slices=tuple(slices))


def _excerpt(card: RateCard, terms: Terms, usage: Usage) -> RateCard:
    zone, rows = ZoneInfo(terms.timezone), []
    for name in card.per:
        used = {card.values_in(terms.meters[name].named(cell[1])) for cell in usage[name].tallies}
        rates = set()
        for values in used:
            for its_rates in card.table.matching(name, values):
                rates |= {rate for rate in its_rates if rate.span(zone).overlaps(terms.period)}
                if its_rates[0].span(zone).start <= terms.period.start:
                    break  # it hides all that are less specific
        rows += [Row(rate.pattern, rate.start, {name: rate.price}) for rate in rates]
    return replace(card, excerpt=tuple(in_order(rows)))
