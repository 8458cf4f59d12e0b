"""One charge, as grants pay it one after another."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise

from msgspec import Struct

from meterbook.core.decimals import ZERO, minus, total, trimmed
from meterbook.core.money import Currency, percent_of
from meterbook.credits.wallet import Allocation, Charge, CreditGrant, earned_by
from meterbook.rating.months import Earned, ScopedUsage


class _Piece(Struct, gc=False):
    """Part of a charge, all of which the same grants may pay."""

    start: datetime
    grants: set[int]
    unpaid: Decimal
    credits: Decimal = ZERO  # the same, where it is priced in them
    is_usage: bool = False

    def take_money(self, most: Decimal) -> Decimal:
        if (amount := min(most, self.unpaid)) <= 0:
            return ZERO
        left = minus(self.unpaid, amount)
        if self.credits:
            self.credits = trimmed(Fraction(self.credits) * Fraction(left) / Fraction(self.unpaid))
        self.unpaid = left
        return amount

    def take_credits(self, most: Decimal, currency: Currency) -> tuple[Decimal, Decimal]:
        """Gives the credits, and the money that they stand for."""
        if (credits := min(most, self.credits)) <= 0:
            return ZERO, ZERO
        money = currency.round(Fraction(self.unpaid) * Fraction(credits) / Fraction(self.credits))
        self.credits, self.unpaid = minus(self.credits, credits), minus(self.unpaid, money)
        return credits, money


class Payable:
    def __init__(self, charge: Charge, grants: Iterable[CreditGrant], currency: Currency) -> None:
        self._charge, self._currency = charge, currency
        self._grants = {grant.id: grant for grant in grants if grant.may_pay(charge)}
        self.allocation = Allocation(charge, {}, {}, {})
        # Of what happened together, a grant first pays the part that the fewest others could.
        self._pieces = sorted(self._cut(), key=lambda piece: (piece.start, len(piece.grants)))

    def _cut(self) -> Iterator[_Piece]:
        charge, period, grants = self._charge, self._charge.period, self._grants
        windows = {key: grant.window(period) for key, grant in grants.items()}
        inner = {edge for window in windows.values() for edge in (window.start, window.end)}
        edges = sorted(inner | {period.start, period.end})

        def by_piece(amount: Decimal, earned: Earned, is_money: bool = True) -> list[Decimal]:
            rounded = self._currency.round if is_money else trimmed
            so_far = (rounded(earned_by(edge, period, amount, earned)) for edge in edges[1:-1])
            return [minus(high, low) for low, high in pairwise([ZERO, *so_far, amount])]

        whole = by_piece(charge.after, charge.earned)
        scoped = [
            (
                self._paying_for(usage),
                by_piece(usage.amount, usage.earned),
                by_piece(usage.credits, usage.credits_earned, is_money=False),
            )
            for usage in charge.scoped
        ]
        for place, start in enumerate(edges[:-1]):
            valid = {key for key in windows if windows[key].holds(start)}
            for paying, money, credits in scoped:
                yield _Piece(start, valid & paying, money[place], credits[place], is_usage=True)
            rest = minus(whole[place], total(money[place] for _, money, _ in scoped))
            yield _Piece(start, {key for key in valid if not grants[key].scope}, rest)

    def _paying_for(self, usage: ScopedUsage) -> set[int]:
        scopes = {*usage.scopes} if usage.is_unpooled else {None, *usage.scopes}
        return {key for key, grant in self._grants.items() if grant.scope in scopes}

    def draw(self, grant: CreditGrant, available: Decimal) -> Decimal:
        """Have a grant pay all that it can, the earliest part first. Gives what that draws."""
        if available <= 0 or grant.id not in self._grants:
            return ZERO
        pieces = [piece for piece in self._pieces if grant.id in piece.grants]
        room = min(total(piece.unpaid for piece in pieces), self._room(grant))
        drawn = paid = ZERO
        if grant.in_credits:
            most = min(available, total(piece.credits for piece in pieces))
            for piece in pieces:
                credits, money = piece.take_credits(minus(most, drawn), self._currency)
                drawn, paid = trimmed(total([drawn, credits])), total([paid, money])
            if drawn:
                self.allocation.paid[grant.id] = self._currency.round(max(ZERO, min(paid, room)))
        else:
            for piece in pieces:
                drawn = total([drawn, piece.take_money(minus(min(available, room), drawn))])
        if drawn:
            self.allocation.drawn[grant.id] = drawn
            if grant.is_postpaid:
                self.allocation.paid[grant.id] = ZERO
        return drawn

    def charge_overage(self, grant: CreditGrant, percent: Decimal) -> None:
        """Once all grants have paid: on the usage that this one would have, had it been larger."""
        beyond = [piece for piece in self._pieces if piece.is_usage and grant.id in piece.grants]
        unpaid = total(piece.take_money(piece.unpaid) for piece in beyond)
        if extra := self._currency.round(percent_of(unpaid, percent) - Fraction(unpaid)):
            self.allocation.overage[grant.id] = extra

    def _room(self, grant: CreditGrant) -> Decimal:
        """What is unpaid of the part that was billed while the grant was there."""
        charge, allocation = self._charge, self.allocation
        own = grant.floor(charge)
        paid = [
            (self._grants[key].floor(charge), allocation.paid_by(key)) for key in allocation.drawn
        ]
        return min(
            minus(high, total((amount for floor, amount in paid if low <= floor < high), low))
            for low in {ZERO, own, *(floor for floor, _ in paid if floor < own)}
            for high in (charge.after, grant.ceiling(charge))
        )
