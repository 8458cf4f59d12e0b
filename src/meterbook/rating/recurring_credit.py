"""The credit that a period's plans bring."""

from collections import defaultdict
from datetime import datetime
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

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
            kind = CreditKind(
                credit.scope, credit.priority, dict(terms.credit_ends)[credit.rollover]
            )
            brought[kind] += Fraction(credit.amount) * Fraction(
                span.micros, terms.whole_period.micros
            )
    return {
        kind: trimmed(amount) if kind.scope.in_credits else terms.currency.round(amount)
        for kind, amount in brought.items()
    }
