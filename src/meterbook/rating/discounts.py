"""A subscription's discount, as lines."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from fractions import Fraction

from meterbook.accounts.terms import Slice, Terms
from meterbook.core.decimals import plain
from meterbook.core.money import percent_of
from meterbook.rating.lines import Line, LineRef, total_of
from meterbook.rating.shares import following


def after_discount(terms: Terms, part: Slice, amount: Decimal) -> Fraction:
    """Exact, since a period's discount is rounded once for each rate, and not line by line."""
    return Fraction(amount) - percent_of(amount, terms.discount_of(part))


def discount_lines(terms: Terms, by_slice: Sequence[Sequence[Line]]) -> Iterator[Line]:
    """One for each rate."""
    places = defaultdict(list)
    for place, part in enumerate(terms.slices):
        places[terms.discount_of(part)].append(place)
    for percent, its in places.items():
        discounted = total_of(lines := [line for place in its for line in by_slice[place]])
        if off := terms.currency.round(-percent_of(discounted, percent)):
            words = f"Discount of {plain(percent)}%"
            if len(places) > 1:
                words += f" on {discounted:,f}"
            ref = LineRef.of_discount(its[0]).text
            shares = following(terms.currency, off, lines) if terms.children else ()
            yield Line(kind="discount", description=words, amount=off, shares=shares, ref=ref)
