"""Puts each line of a period in its tax category. No amount changes in all."""

from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction

from msgspec.structs import replace

from meterbook.accounts.terms import Terms
from meterbook.catalog.tax_rates import STANDARD
from meterbook.core.decimals import minus, summed, total
from meterbook.core.money import Currency
from meterbook.rating.lines import Line
from meterbook.rating.shares import following


def categorized(terms: Terms, lines: Sequence[Line]) -> list[Line]:
    """A discount is divided among the categories of the lines that it comes off."""
    if not any(part.plan.tax_categories for part in terms.slices):
        return list(lines)
    found: list[Line] = []
    for line in lines:
        if line.kind == "discount":
            found += _divided(terms, line, [its for its in found if _comes_off(terms, line, its)])
        else:
            found.append(replace(line, tax_category=_category_of(terms, line)))
    return found


def _category_of(terms: Terms, line: Line) -> str | None:
    plan = terms.slices[-1 if line.slice is None else line.slice].plan
    own = None if line.price_place is None else plan.prices[line.price_place].tax_category
    return None if (category := own or plan.tax_category) == STANDARD else category


def _comes_off(terms: Terms, discount: Line, line: Line) -> bool:
    if line.slice is None:
        return False
    if discount.reference.kind == "cap":
        return line.kind == "usage" and line.slice == discount.slice
    first = terms.slices[discount.reference.number or 0]
    return terms.discount_of(terms.slices[line.slice]) == terms.discount_of(first)


def _divided(terms: Terms, discount: Line, lines: Sequence[Line]) -> Iterator[Line]:
    weights = summed(*({line.tax_category: line.amount} for line in lines))
    parts = by_category(terms.currency, discount.amount, weights)
    for category, amount in parts.items():
        own = [line for line in lines if line.tax_category == category]
        shares = following(terms.currency, amount, own) if discount.shares else ()
        words = discount.description
        if len(parts) > 1 and discount.reference.kind == "discount":
            words = f"{words.partition(' on ')[0]} on {weights[category]:,f}"
        yield replace(
            discount, description=words, amount=amount, shares=shares, tax_category=category
        )


def by_category(
    currency: Currency, amount: Decimal, weights: Mapping[str | None, Decimal | Fraction]
) -> dict[str | None, Decimal]:
    """In proportion. An amount that nothing weighs is in the standard category, which is None."""
    parts = (
        currency.allocate(amount, weights)
        if sum(Fraction(n) for n in weights.values())
        else {None: amount}
    )
    return {category: part for category, part in parts.items() if part}


def named_parts(parts: Mapping[str | None, Decimal]) -> dict[str, Decimal]:
    """Records leave out the standard category, which has the rest."""
    return {category: part for category, part in parts.items() if category}


def with_standard(amount: Decimal, named: Mapping[str, Decimal]) -> dict[str | None, Decimal]:
    return dict([(None, minus(amount, total(named.values()))), *named.items()])
