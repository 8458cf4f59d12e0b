"""How a step of a commitment is being used up, and where that is heading."""

from datetime import datetime, timedelta
from decimal import Decimal
from fractions import Fraction

from msgspec import Struct

from meterbook.accounts.commitments.model import Commitment
from meterbook.core.decimals import ZERO, minus, round_half_up
from meterbook.core.money import Currency
from meterbook.core.periods import Span
from meterbook.credits.statements import GrantStatement

_RECENT = timedelta(days=30)
_PLACES_OF_CREDITS = 2


class Point(Struct, frozen=True):
    at: datetime
    left: Decimal


class BurnDown(Struct, frozen=True):
    statement: GrantStatement
    span: Span
    is_postpaid: bool  # what is left at the end is trued up; otherwise it expires or rolls over
    billed: list[Point]  # from the start, by the documents
    present: Point  # with the usage that is not yet billed
    at_an_even_pace: Decimal  # what would be left now
    # An estimate, while it runs and is not expected to run out: what will be left at its end,
    # at the pace since a time.
    left_at_end: Decimal | None
    pace_since: datetime | None

    @property
    def ahead_by(self) -> Decimal:
        """How much more than an even pace has been used."""
        return minus(self.at_an_even_pace, self.present.left)


def burn_down(statement: GrantStatement, commitment: Commitment, now: datetime) -> BurnDown:
    span = Span(statement.start or commitment.start, statement.expires or commitment.end)
    at, left = min(max(now, span.start), span.end), statement.available
    billed = [Point(span.start, statement.opening)]
    billed += (Point(min(its.at, span.end), its.balance) for its in statement.movements)
    to_come = Span(at, span.end).micros
    even = _rounded(Fraction(statement.opening) * Fraction(to_come, span.micros), statement.unit)
    at_end = since = None
    if span.start < now < span.end and left and not statement.runs_out:
        # Whole periods, since a document does not say when in its period the usage was.
        since = max(point.at for point in billed if point.at <= max(now - _RECENT, span.start))
        at_that_time = [point.left for point in billed if point.at == since]
        then = statement.opening if since == span.start else at_that_time[-1]
        pace = Fraction(max(minus(then, left), ZERO)) / Span(since, now).micros
        at_end = _rounded(max(Fraction(left) - pace * to_come, Fraction()), statement.unit)
    return BurnDown(
        statement, span, commitment.is_postpaid, billed, Point(at, left), even, at_end, since
    )


def _rounded(amount: Fraction, unit: str) -> Decimal:
    if unit == "credits":
        return round_half_up(amount, _PLACES_OF_CREDITS)
    return Currency.of(unit).round(amount)
