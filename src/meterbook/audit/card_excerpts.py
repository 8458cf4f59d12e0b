"""For an evidence bundle: just the rows and the multipliers that priced the customer's usage."""

from collections.abc import Mapping, Sequence
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from meterbook.accounts.terms import Terms
from meterbook.catalog.multipliers import Multiplier
from meterbook.catalog.rate_cards.card import RateCard
from meterbook.catalog.rate_cards.table import Row, in_order
from meterbook.invoicing.documents.inputs import InvoiceInputs
from meterbook.metering.measure import measure
from meterbook.metering.queries import EventReader
from meterbook.rating.seats import usage_ahead
from meterbook.rating.usage import Usage


def with_excerpts(view: EventReader, inputs: InvoiceInputs) -> InvoiceInputs:
    listing = [
        rated.query() if _has_a_list(rated.terms) else None for rated in inputs.rated_periods
    ]
    measured = iter(measure(view, [*filter(None, listing)]))
    rated_periods = tuple(
        replace(rated, terms=_with_excerpts(rated.terms, next(measured).usage)) if query else rated
        for rated, query in zip(inputs.rated_periods, listing, strict=True)
    )
    before, after = (
        ahead and _with_excerpts(ahead, usage_ahead(ahead, [ahead.period]))
        for ahead in (inputs.advance_before, inputs.advance_after)
    )
    return replace(inputs, rated_periods=rated_periods, advance_before=before, advance_after=after)


def _has_a_list(terms: Terms) -> bool:
    return any(part.plan.rate_cards or part.plan.multipliers for part in terms.slices)


def _with_excerpts(terms: Terms, usage: Usage) -> Terms:
    excerpts = {card.name: _excerpt(card, terms, usage) for card in terms.rate_cards}
    used = [
        (name, meter.named(values))
        for name, meter in terms.meters.items()
        # A price that has no usage may cost something too.
        for values in {(None,) * len(meter.dimensions), *(cell[1] for cell in usage[name].tallies)}
    ]
    slices = []
    for part in terms.slices:
        cards = tuple(excerpts[card.name] for card in part.plan.rate_cards)
        multipliers = tuple(_as_used(multiplier, used) for multiplier in part.plan.multipliers)
        plan = replace(part.plan, rate_cards=cards, multipliers=multipliers)
        slices.append(replace(part, plan=plan))
    return replace(terms, slices=tuple(slices))


def _as_used(
    multiplier: Multiplier, used: Sequence[tuple[str, Mapping[str, str | None]]]
) -> Multiplier:
    """One that took no usage keeps only the names of its dimensions, which breakdowns go by."""
    applying = [named for meter, named in used if multiplier.applies_to(meter, named)]
    if not applying:
        return Multiplier((), {}, dict.fromkeys(multiplier.where, ()), multiplier.by)
    chosen = {multiplier.choice_for(named) for named in applying}
    times = {key: factor for key, factor in multiplier.times.items() if key in chosen}
    return replace(multiplier, times=times, description=None)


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
    return replace(card, name="", excerpt=tuple(in_order(rows)))
