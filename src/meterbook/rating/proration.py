"""Part of a period on a plan: its share of the fee, and a cap on what that part can cost."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from fractions import Fraction

from msgspec.structs import replace

from meterbook.accounts.terms import Slice, Terms
from meterbook.core.decimals import ZERO, minus, total, trimmed
from meterbook.rating.allowances import is_prorated
from meterbook.rating.lines import Line, LineRef, total_of
from meterbook.rating.usage_lines import PricedSlice
from meterbook.rating.wording import fee_words


def fee_lines(terms: Terms, place: int) -> Iterator[Line]:
    part = terms.slices[place]
    plan, share = part.plan, terms.share_of(part)
    if plan.fee:
        yield Line(
            kind="fee",
            description=fee_words(terms, part),
            quantity=trimmed(share),
            unit_price=plan.fee,
            amount=terms.currency.round(Fraction(plan.fee) * share),
            plan=plan.name,
            ref=LineRef("fee", place).text,
        )


def cap_proration(
    terms: Terms, priced: Sequence[Sequence[PricedSlice]], by_slice: Sequence[list[Line]]
) -> dict[int, Decimal]:
    """Add the lines that keep part of a period on a plan from costing more than the whole would.

    Gives what each slice then pays because its allowances are prorated.
    """
    capped = (_cap(terms, places, priced, by_slice) for places in _with_same_prices(terms))
    return {place: amount for group in capped for place, amount in group.items()}


def _with_same_prices(terms: Terms) -> list[list[int]]:
    """The slices whose allowances are prorated, in groups that have one fee and the same prices."""
    groups: list[tuple[object, list[int]]] = []
    for place, part in enumerate(terms.slices):
        if is_prorated(part.plan) and part.span != terms.whole_period:
            same = part.plan.fee, [replace(price, description=None) for price in part.plan.prices]
            if (places := next((its for key, its in groups if key == same), None)) is None:
                groups.append((same, places := []))
            places.append(place)
    return [places for _, places in groups]


def _cap(
    terms: Terms,
    places: Sequence[int],
    priced: Sequence[Sequence[PricedSlice]],
    by_slice: Sequence[list[Line]],
) -> dict[int, Decimal]:
    lost = {
        n: total(priced_slice.lost_to_proration() for priced_slice in priced[n]) for n in places
    }
    if (in_all := total(lost.values())) <= 0:
        return {}
    last, lines = terms.slices[places[-1]], [line for n in places for line in by_slice[n]]
    most = _whole_period_cost(terms, last, lines, in_all)
    if (over := minus(total_of(lines), most)) > 0:
        weights = {place: amount for place, amount in lost.items() if amount > 0}
        for place, part in terms.currency.allocate(over, weights).items():
            words = f"Capped at the {most:,f} that a whole period on this plan would cost"
            words += ", before the discount" * bool(terms.discount_of(last))
            cap = Line(
                kind="discount",
                description=words,
                amount=minus(ZERO, part),
                ref=LineRef("cap", place).text,
            )
            by_slice[place].extend([cap] if part else [])
            lost[place] = minus(lost[place], part)
    return lost


def _whole_period_cost(terms: Terms, last: Slice, lines: Sequence[Line], lost: Decimal) -> Decimal:
    """What the usage would cost with the whole fee and allowances, before any discount."""
    usage = minus(total_of(line for line in lines if line.kind == "usage"), lost)
    cost = Fraction(total([usage, last.plan.fee or ZERO]))
    if last.plan.minimum and (not_discounted := 1 - Fraction(terms.discount_of(last)) / 100):
        cost = max(cost, Fraction(last.plan.minimum) / not_discounted)  # it holds after a discount
    return terms.currency.round(cost)
