"""Fees in advance. `rate` knows nothing of them: the close takes off what was billed ahead."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from fractions import Fraction

from msgspec.structs import replace

from meterbook.catalog.terms import Terms
from meterbook.decimals import ZERO, total
from meterbook.money import percent_of
from meterbook.pricing.adjustments import differences
from meterbook.pricing.lines import Line
from meterbook.pricing.months import earned_by
from meterbook.pricing.prepaid import Billed
from meterbook.pricing.rating import rate


def fees_ahead(terms: Terms | None) -> Terms | None:
    """A period's terms with nothing but its fees in advance, and their discount; if it has any."""
    if not (terms and any(one.plan.fee_in_advance for one in terms.slices)):
        return None
    slices = tuple(
        replace(one, plan=replace(one.plan, fee=one.plan.fee_in_advance, minimum=None, prices=()))
        for one in terms.slices
    )
    return replace(terms, slices=slices, meters={})


def amount_of(ahead: Terms | None) -> Decimal:
    return rate(ahead, {}).amount if ahead else ZERO


def by_plan(ahead: Terms | None) -> dict[str, Decimal]:
    """Each plan's part of the fees, after its discount."""
    if not ahead:
        return {}
    rating, parts = rate(ahead, {}), dict[str, Decimal]()
    for line in (one for one in rating.lines if one.plan):
        off = percent_of(line.amount, ahead.discount_of(ahead.slices[line.slice or 0]))
        net = ahead.currency.round(Fraction(line.amount) - off)
        parts[str(line.plan)] = total([net], parts.get(str(line.plan), ZERO))
    # The discount was rounded as one line.
    return ahead.currency.allocate(rating.amount, parts) if any(parts.values()) else {}


def billed_ahead(ahead: Terms | None, cuts: Collection[datetime]) -> Billed:
    """Fees are earned by time."""
    amount = amount_of(ahead)
    return Billed(amount, earned_by(ahead, {}, amount, cuts) if ahead else {})


def lines_of(ahead: Terms | None) -> list[Line]:
    return [replace(one, tax_rate=ahead.tax) for one in rate(ahead, {}).lines] if ahead else []


def in_force(ahead: Terms | None, now: datetime) -> list[tuple[object, ...]]:
    """Equal for two versions of a period's fees until a change between them has taken effect."""
    if not ahead:
        return []
    return [
        (
            one.span.start,
            min(one.span.end, now),
            one.plan.name,
            one.plan.fee,
            ahead.discount_of(one),
        )
        for one in ahead.slices
        if one.plan.fee and one.span.start <= now
    ]


def less_advance(lines: Sequence[Line], advanced: Terms | None) -> Iterator[Line]:
    """The lines, with what was billed in advance taken off."""
    billed = {(one.identity, one.tax_rate): one for one in lines_of(advanced)}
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
