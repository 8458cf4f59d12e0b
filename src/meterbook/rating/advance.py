"""Fees in advance. `rate` knows nothing of them: the close takes off what was billed ahead."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from fractions import Fraction

from msgspec.structs import replace

from meterbook.accounts.terms import Terms
from meterbook.core.decimals import ZERO, total
from meterbook.core.money import percent_of
from meterbook.core.periods import Span
from meterbook.rating.adjustments import differences
from meterbook.rating.lines import Line
from meterbook.rating.months import Billed, earned_by, finer_slices
from meterbook.rating.period import rate
from meterbook.rating.usage import Usage


def fees_ahead(terms: Terms | None) -> Terms | None:
    """A period's terms with nothing but its fees in advance, and their discount; if it has any."""
    if not (terms and any(part.plan.fee_in_advance for part in terms.slices)):
        return None
    slices = tuple(
        replace(
            part, plan=replace(part.plan, fee=part.plan.fee_in_advance, minimum=None, prices=())
        )
        for part in terms.slices
    )
    return replace(terms, slices=slices, meters={})


def charged_as(terms: Terms, advance_before: Terms | None) -> Terms:
    """A period goes on as it began: with its fees in advance as charges of their own, or not."""
    return replace(terms, fees_apart=advance_before.fees_apart) if advance_before else terms


def amount_of(ahead: Terms | None) -> Decimal:
    return rate(ahead, {}).amount if ahead else ZERO


def billed_ahead(ahead: Terms | None, boundaries: Collection[datetime]) -> Billed:
    """Fees are earned by time."""
    if not ahead:
        return Billed()
    amount = amount_of(ahead)
    return Billed(amount, earned_by(ahead, {}, amount, boundaries), fees_in(ahead, {}, boundaries))


def fees_in(terms: Terms, usage: Usage, boundaries: Collection[datetime]) -> dict[str, Billed]:
    """Each plan's fee in advance, after its discount. `usage` is in the finer slices.

    Usage that the whole fee would have included stands in for the part of the fee not charged.
    """
    if not (terms.fees_apart and (ahead := fees_ahead(terms))):
        return {}
    currency, inside = terms.currency, terms.inside(boundaries)
    places, slices = zip(*finer_slices(terms, inside), strict=True)
    whole = {name: meter_usage.regrouped(places) for name, meter_usage in usage.items()}
    fees = _by_plan(ahead, {})
    # The discount was rounded as one line, and the plans' parts must add up to what was billed.
    rounded = {plan: currency.round(sum(its.values(), Fraction())) for plan, its in fees.items()}
    amounts = currency.allocate(amount_of(ahead), rounded) if any(rounded.values()) else rounded
    coarse, fine = _by_plan(terms, whole), _by_plan(replace(terms, slices=slices), usage)
    found = {}
    for plan, fee in amounts.items():
        prorated = sum(coarse[plan].values(), Fraction()) - sum(fees[plan].values())
        amount, in_all = total([fee, currency.round(prorated)]), sum(fine[plan].values())
        before = {
            boundary: sum(
                (amount for span, amount in fine[plan].items() if span.end <= boundary), Fraction()
            )
            for boundary in inside
        }
        earned = {
            boundary: currency.round(Fraction(amount) * earned / (in_all or 1))
            for boundary, earned in before.items()
        }
        found[plan] = Billed(amount, earned)
    return found


def _by_plan(terms: Terms, usage: Usage) -> dict[str, dict[Span, Fraction]]:
    """For each plan that bills in advance: each slice's fee and prorated usage, after discount."""
    rating, found = rate(terms, usage), dict[str, dict[Span, Fraction]]()
    for line in (line for line in rating.lines if line.kind == "fee"):
        part = terms.slices[place := line.slice or 0]
        if part.plan.fee_in_advance:
            amount = total([line.amount, rating.prorated.get(place, ZERO)])
            net = Fraction(amount) - percent_of(amount, terms.discount_of(part))
            found.setdefault(part.plan.name, {})[part.span] = net
    return found


def lines_of(ahead: Terms | None) -> list[Line]:
    return [replace(line, tax_rate=ahead.tax) for line in rate(ahead, {}).lines] if ahead else []


def in_force(ahead: Terms | None, now: datetime) -> list[tuple[object, ...]]:
    """Equal for two versions of a period's fees until a change between them has taken effect."""
    if not ahead:
        return []
    return [
        (
            part.span.start,
            min(part.span.end, now),
            part.plan.name,
            part.plan.fee,
            ahead.discount_of(part),
        )
        for part in ahead.slices
        if part.plan.fee and part.span.start <= now
    ]


def less_advance(lines: Sequence[Line], advance_before: Terms | None) -> Iterator[Line]:
    """The lines, with what was billed in advance taken off."""
    billed = {(line.identity, line.tax_rate): line for line in lines_of(advance_before)}
    for line in lines:
        if was := billed.pop((line.identity, line.tax_rate), None):
            yield from _netted(was, [line])
        else:
            yield line
    for was in billed.values():
        yield from _netted(was, [])


def _netted(was: Line, now: Sequence[Line]) -> Iterator[Line]:
    for change in differences([was], now):
        if not now or (change.kind == "fee" and change.amount < 0):
            words = f"{was.description}: credit for what was billed in advance"
        else:
            words = f"{change.description}, less what was billed in advance"
        if change.amount:
            yield replace(change, description=words)
