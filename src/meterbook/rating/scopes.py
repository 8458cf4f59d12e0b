"""Divides a period's usage charges by the scopes of the credit that may pay them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime
from fractions import Fraction
from functools import partial

from msgspec.structs import replace

from meterbook.accounts.terms import Terms
from meterbook.catalog.credit_terms import ANY_CHILD, CreditScope
from meterbook.core.decimals import ZERO, minus, trimmed
from meterbook.core.periods import Span
from meterbook.rating.advance import fees_in
from meterbook.rating.discounts import after_discount
from meterbook.rating.lines import Line, in_categories, top_up_in, total_of
from meterbook.rating.months import Billed, ScopedUsage, earned_by, finer_slices, sum_until
from meterbook.rating.period import Rating, rate
from meterbook.rating.routed_usage import RoutedUsage
from meterbook.rating.tax_categories import by_category, named_parts
from meterbook.rating.usage import Dimensions, Usage
from meterbook.rating.usage_lines import priced_slices

Scopes = tuple[CreditScope, ...]
# By the scopes that take some usage, and then by the span of its slice.
_Amounts = dict[Scopes, dict[Span, Fraction]]
_ByCategory = dict[Scopes, dict[str | None, Fraction]]


def billed(
    terms: Terms, usage: Usage, finer: Usage, rating: Rating, boundaries: Collection[datetime]
) -> Billed:
    """A rating, divided in each way in which grants may pay for only part of it."""
    return Billed(
        rating.amount,
        earned_by(terms, finer, rating.amount, boundaries),
        fees_in(terms, finer, boundaries),
        _scoped(terms, usage, finer, rating, terms.inside(boundaries)) if terms.scopes else (),
        top_up_in(rating.lines),
        in_categories(rating.lines),
    )


def _scoped(
    terms: Terms, usage: Usage, finer: Usage, rating: Rating, inside: Sequence[datetime]
) -> tuple[ScopedUsage, ...]:
    money, credits, categories = by_time = _amounts(terms, usage, rating.lines)
    if inside:
        cut = replace(terms, slices=tuple(part for _, part in finer_slices(terms, inside)))
        by_time = _amounts(cut, finer, rate(cut, finer).lines)
    found, currency, exact, given = [], terms.currency, Fraction(), ZERO
    order = {scope: place for place, scope in enumerate(terms.scopes)}
    every = sorted(filter(None, money), key=lambda scopes: [order[scope] for scope in scopes])
    for scopes in every:
        exact += sum(money[scopes].values())
        # The discount was rounded as one line, and must not leave a cent that is no one's.
        is_the_rest = scopes is every[-1] and () not in money
        so_far = rating.amount if is_the_rest else currency.round(exact)
        amount, given = minus(so_far, given), so_far
        in_credits = sum(credits[scopes].values(), Fraction())
        earned, used = (_parts_by(terms, side[scopes], inside) for side in by_time[:2])
        found.append(
            ScopedUsage(
                scopes,
                amount,
                {at: currency.round(Fraction(amount) * part) for at, part in earned.items()},
                trimmed(in_credits),
                {at: trimmed(in_credits * part) for at, part in used.items() if in_credits},
                "credit" in terms.unpooled and any(scope.children for scope in scopes),
                named_parts(by_category(currency, amount, categories[scopes])),
            )
        )
    return tuple(part for part in found if part.amount or part.credits)


def _parts_by(
    terms: Terms, amounts: Mapping[Span, Fraction], times: Sequence[datetime]
) -> dict[datetime, Fraction]:
    """How much of the whole had been earned by each time."""
    if not (whole := sum(amounts.values())):
        return {
            at: Fraction(Span(terms.period.start, at).micros, terms.period.micros) for at in times
        }
    return {at: sum_until(at, amounts) / whole for at in times}


def _amounts(
    terms: Terms, usage: Usage, lines: Sequence[Line]
) -> tuple[_Amounts, _Amounts, _ByCategory]:
    """In money, in credits, and by tax category. What no scope takes is under the empty tuple."""
    money: _Amounts = defaultdict(lambda: defaultdict(Fraction))
    credits: _Amounts = defaultdict(lambda: defaultdict(Fraction))
    categories: _ByCategory = defaultdict(lambda: defaultdict(Fraction))
    every = terms.scopes
    general = tuple(scope for scope in every if not scope.children)
    divides_lines = any(scope.where or scope.children for scope in every)
    weights = dict(_weights(terms, usage)) if divides_lines else {}
    for line in lines:
        if line.slice is None:
            if line.kind == "minimum":
                money[()][terms.period] += Fraction(line.amount)
            continue
        part = terms.slices[line.slice]
        net = after_discount(terms, part, line.amount)
        divided = [(line, Fraction(1))]
        if line.reference.kind == "cap":  # it lowers the usage of its slice
            capped = [its for its in lines if its.slice == line.slice and its.kind == "usage"]
            if whole := total_of(capped):
                divided = [(its, Fraction(its.amount) / Fraction(whole)) for its in capped]
        for charged, share in divided:
            own = weights.get(charged.ref) or {_taking(terms, general, charged, {}): Fraction(1)}
            in_all = sum(own.values())
            for scopes, weight in own.items():
                fraction = share * weight / in_all
                money[scopes][part.span] += net * fraction
                categories[scopes][charged.tax_category] += net * fraction
                if line.credits and any(scope.in_credits for scope in scopes):
                    credits[scopes][part.span] += Fraction(line.credits) * fraction
    return money, credits, categories


def _taking(
    terms: Terms, scopes: Scopes, line: Line, dimensions: Mapping[str, str | None]
) -> Scopes:
    if not line.meter or line.meter in terms.slices[line.slice or 0].plan.in_advance:
        return ()
    in_credits = line.credits is not None
    return tuple(scope for scope in scopes if scope.takes(line.meter, dimensions, in_credits))


def _weights(terms: Terms, usage: Usage) -> Iterator[tuple[str, dict[Scopes, Fraction]]]:
    """By ref. Where scopes tell a line's usage apart, each part has its share of the quantity."""
    general = [scope for scope in terms.scopes if not scope.children]
    by_child = {child: [*general] for child in terms.customers[1:]}
    for scope in terms.scopes:
        for child in by_child if scope == ANY_CHILD else by_child.keys() & scope.children:
            by_child[child].append(scope)

    def scopes_of(line: Line, values: Dimensions) -> Scopes:
        meter = terms.meters[line.meter or ""]
        scopes = by_child[child] if (child := meter.child_in(values)) else general
        return _taking(terms, tuple(scopes), line, meter.named(values))

    routed = RoutedUsage(terms, usage)
    for place in range(len(terms.slices)):
        for priced in priced_slices(routed, place):
            if line := priced.line():
                yield line.ref, priced.weights(partial(scopes_of, line))
