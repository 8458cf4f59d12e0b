"""Fees and seats in advance. `rate` knows nothing of them: the close takes them off."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from fractions import Fraction

from msgspec.structs import replace

from meterbook.accounts.terms import Slice, Terms
from meterbook.catalog.model import Price
from meterbook.core.decimals import ZERO, minus, summed, total
from meterbook.core.money import Currency
from meterbook.core.periods import Span
from meterbook.rating.adjustments import differences
from meterbook.rating.discounts import after_discount
from meterbook.rating.lines import Line, in_categories
from meterbook.rating.months import Billed, Months, by_month, earned_by, finer_slices, sum_until
from meterbook.rating.period import Rating, rate
from meterbook.rating.seats import LevelHistory, change_in_words, levels_in, usage_ahead
from meterbook.rating.tax_categories import by_category, named_parts
from meterbook.rating.usage import Usage


def fees_ahead(terms: Terms | None, history: LevelHistory | None = None) -> Terms | None:
    """A period's terms with nothing but what it bills in advance, and the discount; if it has any.

    Seats are among those fees, at the levels that `history` gives them.
    """
    if not (terms and any(part.plan.bills_ahead for part in terms.slices)):
        return None
    meters = {name: terms.meters[name] for part in terms.slices for name in part.plan.in_advance}
    levels = levels_in(terms.period, list(meters), history or {})
    slices = tuple(map(_ahead, terms.slices))
    return replace(
        terms, slices=slices, meters=meters, levels=levels, grant_scopes=(), credit_ends=()
    )


def _ahead(part: Slice) -> Slice:
    plan = replace(
        part.plan, fee=part.plan.fee_in_advance, minimum=None, rate_cards=(), credit=None
    )
    if not plan.in_advance:
        return replace(part, plan=replace(plan, prices=(), multipliers=()), overrides=())
    # Any other price is blanked, and keeps its place, so that lines have the same refs.
    prices = (price if price.meter in plan.in_advance else Price("") for price in plan.prices)
    return replace(part, plan=replace(plan, prices=tuple(prices)))


def charged_as(terms: Terms, advance_before: Terms | None) -> Terms:
    """A period goes on as it began: with its fees in advance as charges of their own, or not."""
    return replace(terms, fees_apart=advance_before.fees_apart) if advance_before else terms


def rating_of(ahead: Terms) -> Rating:
    return rate(ahead, usage_ahead(ahead, [span for _, span in ahead.steps]))


def amount_of(ahead: Terms | None) -> Decimal:
    return rating_of(ahead).amount if ahead else ZERO


def months_of(ahead: Terms) -> Months:
    return by_month(ahead, _finer_usage(ahead, ()), amount_of(ahead))


def billed_ahead(ahead: Terms | None, boundaries: Collection[datetime]) -> Billed:
    """Fees are earned by time."""
    if not ahead:
        return Billed()
    rating, usage = rating_of(ahead), _finer_usage(ahead, ahead.inside(boundaries))
    earned = earned_by(ahead, usage, rating.amount, boundaries)
    fees = fees_in(ahead, usage, boundaries)
    return Billed(rating.amount, earned, fees, categories=in_categories(rating.lines))


def _finer_usage(ahead: Terms, boundaries: Collection[datetime]) -> Usage:
    return usage_ahead(ahead, [part.span for _, part in finer_slices(ahead, boundaries)])


def fees_in(terms: Terms, usage: Usage, boundaries: Collection[datetime]) -> dict[str, Billed]:
    """Each plan's fee and seats in advance, after its discount. `usage` is in the finer slices.

    Usage that the whole fee would have included stands in for the part of the fee not charged.
    """
    if not (terms.fees_apart and (ahead := fees_ahead(terms))):
        return {}
    currency, inside = terms.currency, terms.inside(boundaries)
    places, slices = zip(*finer_slices(terms, inside), strict=True)
    whole = {name: meter_usage.regrouped(places) for name, meter_usage in usage.items()}
    fees = _by_plan(ahead, whole)
    # The discount was rounded as one line, and the plans' parts must add up to what was billed.
    rounded = {plan: currency.round(sum(its.values(), Fraction())) for plan, its in fees.items()}
    rating = rate(ahead, whole)
    amounts = _shared_out(currency, rating.amount, rounded)
    coarse, fine = _by_plan(terms, whole), _by_plan(replace(terms, slices=slices), usage)
    found = {}
    for plan, fee in amounts.items():
        prorated = sum(coarse[plan].values(), Fraction()) - sum(fees[plan].values())
        amount, in_all = total([fee, currency.round(prorated)]), sum(fine[plan].values())
        earned = {
            at: currency.round(Fraction(amount) * sum_until(at, fine[plan]) / (in_all or 1))
            for at in inside
        }
        categories = summed(
            _in_categories(currency, fee, plan, rating.lines, len(amounts) == 1),
            _of_usage(terms, whole, plan, minus(amount, fee)),
        )
        found[plan] = Billed(amount, earned, categories=categories)
    return found


def _in_categories(
    currency: Currency, fee: Decimal, plan: str, lines: Sequence[Line], is_alone: bool
) -> dict[str, Decimal]:
    if is_alone:
        return in_categories(lines)
    weights = summed(*({line.tax_category: line.amount} for line in lines if line.plan == plan))
    return named_parts(by_category(currency, fee, weights))


def _of_usage(terms: Terms, usage: Usage, plan: str, prorated: Decimal) -> dict[str, Decimal]:
    """The usage that stands in for part of a fee keeps its own tax categories."""
    if not (prorated and any(part.plan.tax_categories for part in terms.slices)):
        return {}
    lines = [line for line in rate(terms, usage).lines if line.kind == "usage"]
    return _in_categories(terms.currency, prorated, plan, lines, is_alone=False)


def _shared_out(
    currency: Currency, amount: Decimal, parts: dict[str, Decimal]
) -> dict[str, Decimal]:
    """Seats whose level has gone below zero make a part negative, and then none is adjusted."""
    is_divisible = any(parts.values()) and min(parts.values()) >= 0
    return currency.allocate(amount, parts) if is_divisible else parts


def _by_plan(terms: Terms, usage: Usage) -> dict[str, dict[Span, Fraction]]:
    """For each plan that bills in advance: each slice's fee, seats and prorated usage, net."""
    rating, found = rate(terms, usage), defaultdict[str, dict[Span, Fraction]](dict)
    for line in (line for line in rating.lines if line.kind in ("fee", "usage")):
        part = terms.slices[place := line.slice or 0]
        is_fee = line.kind == "fee" and part.plan.fee_in_advance
        if is_fee or line.meter in part.plan.in_advance:
            amount = total([line.amount, rating.prorated.get(place, ZERO) if is_fee else ZERO])
            net = after_discount(terms, part, amount)
            found[part.plan.name][part.span] = found[part.plan.name].get(part.span, 0) + net
    return found


def lines_of(ahead: Terms | None) -> list[Line]:
    return with_taxes(ahead, rating_of(ahead).lines) if ahead else []


def with_taxes(terms: Terms, lines: Iterable[Line]) -> list[Line]:
    return [line.with_tax(terms.tax_of(line.tax_category)) for line in lines]


def in_force(ahead: Terms | None, now: datetime) -> list[tuple[object, ...]]:
    """Equal for two versions of a period's fees until a change between them has taken effect."""
    if not ahead:
        return []
    begun = [
        (
            *(part.span.start, min(part.span.end, now), part.plan.name, part.plan.fee),
            *(ahead.discount_of(part), part.plan.prices, part.plan.multipliers, part.overrides),
        )
        for part in ahead.slices
        if (part.plan.fee or (part.plan.in_advance and ahead.levels)) and part.span.start <= now
    ]
    return [*begun, ahead.levels] if begun else []


def less_advance(
    lines: Sequence[Line], advance_before: Terms | None, advance_after: Terms | None = None
) -> Iterator[Line]:
    """The lines, with what was billed in advance taken off. They may be of `advance_after`."""
    billed = {(line.identity, line.tax): line for line in lines_of(advance_before)}
    for line in lines:
        if was := billed.pop((line.identity, line.tax), None):
            words = None
            if line.meter and advance_before and advance_after:
                words = change_in_words(advance_before, advance_after, line.meter)
            yield from _netted(was, [line], words)
        else:
            yield line
    for was in billed.values():
        yield from _netted(was, [])


def _netted(was: Line, now: Sequence[Line], seats: str | None = None) -> Iterator[Line]:
    for change in differences([was], now):
        if seats:
            words = f"{change.description}, {seats}"
        elif not now or (change.kind == "fee" and change.amount < 0):
            words = f"{was.description}: credit for what was billed in advance"
        else:
            words = f"{change.description}, less what was billed in advance"
        if change.amount or any(share.amount for share in change.shares):
            yield replace(change, description=words)
