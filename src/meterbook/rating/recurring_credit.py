"""The credit that a period's plans bring."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from msgspec.structs import replace

from meterbook.accounts.terms import Terms
from meterbook.catalog.credit_terms import CreditScope
from meterbook.core.decimals import trimmed
from meterbook.core.periods import Span


class CreditKind(NamedTuple):
    """What plans of one period bring is one grant, as far as all of this is the same."""

    scope: CreditScope
    priority: int
    expires: datetime


def credits_of(terms: Terms) -> dict[CreditKind, Decimal]:
    """Each plan brings its part, as it bills its part of the fee."""
    brought: dict[CreditKind, Fraction] = defaultdict(Fraction)
    for part in terms.slices:
        if credit := part.plan.credit:
            goes_on = terms.goes_on and part is terms.slices[-1]
            span = Span(part.span.start, terms.whole_period.end) if goes_on else part.span
            expires = dict(terms.credit_ends)[credit.rollover]
            for scope, had in _holders(terms, credit.scope, span):
                share = Fraction(had.micros, terms.whole_period.micros)
                brought[CreditKind(scope, credit.priority, expires)] += (
                    Fraction(credit.amount) * share
                )
    return {
        kind: trimmed(amount) if kind.scope.in_credits else terms.currency.round(amount)
        for kind, amount in brought.items()
    }


def _holders(terms: Terms, scope: CreditScope, span: Span) -> Iterator[tuple[CreditScope, Span]]:
    """Where credit is not pooled, each child has their own, for their time with the parent."""
    yield scope, span
    for membership in terms.children if "credit" in terms.unpooled else ():
        stays = terms.goes_on and membership.span.end == terms.period.end
        own = Span(membership.span.start, span.end) if stays else membership.span
        if own.overlaps(span):
            yield replace(scope, children=(membership.child,)), own.within(span)
