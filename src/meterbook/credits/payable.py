"""One charge, as grants pay it one after another."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise, permutations

from msgspec import Struct

from meterbook.catalog.credit_terms import CreditScope
from meterbook.core.decimals import ZERO, minus, negated, summed, total, trimmed
from meterbook.core.money import Currency, percent_of
from meterbook.credits.wallet import Allocation, Charge, CreditGrant, earned_by
from meterbook.rating.months import Earned, ScopedUsage
from meterbook.rating.tax_categories import by_category, named_parts, with_standard


class _Piece(Struct, gc=False):
    """Part of a charge, all of which the same grants may pay."""

    start: datetime
    grants: set[int]
    unpaid: Decimal
    # By tax category, what is unpaid of it and of the pieces of the same usage at other times.
    categories: dict[str | None, Decimal]
    credits: Decimal = ZERO  # the same, where it is priced in them
    is_usage: bool = False
    topped_up: Decimal = ZERO  # what top-ups have paid of it, which is spend like any other
    covered: Decimal = ZERO  # what grants have taken of it

    @property
    def order(self) -> tuple[datetime, int]:
        """Of what happened together, a grant first pays the part that the fewest others could."""
        return self.start, len(self.grants)

    def take_voided(self, left: dict[str, Decimal]) -> None:
        """A postpaid commitment still counts it, or a void would raise its true-up."""
        for name, amount in left.items():
            unpaid = self.categories.get(name or None, ZERO)
            money = self.take_money(min(amount, unpaid))
            left[name], self.categories[name or None] = minus(amount, money), minus(unpaid, money)
            self.topped_up = total([self.topped_up, money])

    def take_spend(self, most: Decimal) -> Decimal:
        """For a postpaid commitment, which counts what the customer pays."""
        prepaid = self.take_topped_up(most)
        return total([prepaid, self.take_money(minus(most, prepaid))])

    def take_topped_up(self, most: Decimal) -> Decimal:
        amount = max(ZERO, min(most, self.topped_up))
        self.topped_up = minus(self.topped_up, amount)
        return amount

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
    def __init__(
        self,
        charge: Charge,
        grants: Iterable[CreditGrant],
        currency: Currency,
        earlier: Allocation | None,
    ) -> None:
        self._charge, self._currency, self._top_up = charge, currency, charge.top_up
        self._grants = {grant.id: grant for grant in grants if grant.may_pay(charge)}
        self._earlier = earlier = earlier or Allocation(charge)
        self.allocation = earlier.before_draws(charge)
        voided, not_spent = self.allocation.voided, self.allocation.voided_not_spent
        left, self._credited = dict(voided), self.allocation.credited
        self._most = minus(charge.after, total(voided.values(), self._credited))
        self._unpaid = {  # by tax category
            name: minus(its.after, voided.get(name or "", ZERO))
            for name, its in (charge.by_category if charge.categories else {}).items()
        }
        self.due = charge.order[:2]
        self._by_scope = defaultdict[CreditScope | None, list[CreditGrant]](list)
        for grant in self._grants.values():
            self._by_scope[grant.scope].append(grant)
        self._pieces = defaultdict[int, list[_Piece]](list)  # by grant
        for piece in sorted(self._cut(), key=lambda piece: piece.order):
            piece.take_voided(left)
            not_spent = minus(not_spent, piece.take_topped_up(not_spent))
            for key in piece.grants:
                self._pieces[key].append(piece)
        self._paid: dict[Decimal, Decimal] = {}  # by the floor of the grants that paid it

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
                with_standard(usage.amount, usage.categories),
            )
            for usage in charge.scoped
        ]
        others = summed(
            {category: its.after for category, its in charge.by_category.items()},
            *(negated(categories) for *_, categories in scoped),
        )
        for place, start in enumerate(edges[:-1]):
            valid = {key for key in windows if windows[key].holds(start)}
            for paying, money, credits, categories in scoped:
                yield _Piece(start, valid & paying, money[place], categories, credits[place], True)
            rest = minus(whole[place], total(money[place] for _, money, *_ in scoped))
            yield _Piece(start, {key for key in valid if not grants[key].scope}, rest, others)

    def _in_categories(self, piece: _Piece, money: Decimal) -> dict[str | None, Decimal]:
        """Money that has come off a piece comes off its tax categories in proportion."""
        if not (money and self._charge.categories):
            return {}
        parts = by_category(self._currency, money, piece.categories)
        piece.categories.update(summed(piece.categories, negated(parts)))
        return parts

    def _take_unpaid(self, paid: dict[str | None, Decimal]) -> dict[str | None, Decimal]:
        """What is more than a category has unpaid goes to the others, as far as they have room.

        A piece can hold more of one than the charge does, when some usage counts with the fee.
        """
        unpaid, paid = self._unpaid, defaultdict(Decimal, paid)
        for full, other in permutations(unpaid, 2):
            beyond = minus(paid[full], max(unpaid[full], ZERO))
            if (moved := min(beyond, minus(unpaid[other], paid[other]))) > 0:
                paid[full], paid[other] = minus(paid[full], moved), total([paid[other], moved])
        self._unpaid = {name: minus(amount, paid[name]) for name, amount in unpaid.items()}
        return paid

    def _named(self, amount: Decimal, parts: list[dict[str | None, Decimal]]) -> dict[str, Decimal]:
        return named_parts(by_category(self._currency, amount, summed(*parts)))

    def _paying_for(self, usage: ScopedUsage) -> set[int]:
        """A commitment is the whole company's, whether or not other credit is pooled."""
        return {
            grant.id
            for scope in (None, *usage.scopes)
            for grant in self._by_scope.get(scope, ())
            if not usage.is_unpooled or grant.step or (scope and scope.children)
        }

    def claims(self, grant: CreditGrant) -> Iterator[tuple[tuple[datetime, int], Decimal]]:
        """What a grant could draw for each piece, with that piece's place in the order."""
        pieces = self._pieces[grant.id]
        sizes = [piece.credits if grant.in_credits else piece.unpaid for piece in pieces]
        if grant.is_postpaid:
            sizes = [total([piece.unpaid, piece.topped_up]) for piece in pieces]
        room = total(sizes)
        if pieces and not (grant.in_credits or grant.is_postpaid):
            room = min(room, self._room(grant))
        elif pieces and self._credited and not grant.is_postpaid:
            room = min(room, self._room_in_credits(grant))
        for piece, size in zip(pieces, sizes, strict=True):
            if (claim := min(size, room)) > 0:
                yield piece.order, claim
                room = minus(room, claim)

    def draw(self, grant: CreditGrant, amount: Decimal) -> None:
        """No more than it claims. It pays the earliest part first."""
        pieces = self._pieces[grant.id]
        room = (
            min(total(piece.unpaid for piece in pieces), self._room(grant))
            if grant.in_credits
            else ZERO
        )
        left, paid, parts = amount, ZERO, []
        for piece in pieces:
            unpaid = piece.unpaid
            if grant.is_postpaid:
                drawn, money = piece.take_spend(left), ZERO
            elif grant.in_credits:
                drawn, money = piece.take_credits(left, self._currency)
            else:
                drawn = money = piece.take_money(left)
            left, paid = minus(left, drawn), total([paid, money])
            piece.covered = total([piece.covered, minus(unpaid, piece.unpaid)])
            parts.append(self._in_categories(piece, money))
            if grant.is_spend:
                piece.topped_up = total([piece.topped_up, money])
        self.allocation.drawn[grant.id] = grant.tidy(amount)
        if grant.in_credits or grant.is_postpaid:
            self.allocation.paid[grant.id] = self._currency.round(max(ZERO, min(paid, room)))
        if any(parts):
            paid = self.allocation.paid_by(grant.id)
            divided = by_category(self._currency, paid, summed(*parts))
            self.allocation.paid_categories[grant.id] = named_parts(self._take_unpaid(divided))
        floor = grant.floor(self._charge)
        self._paid[floor] = total([self.allocation.paid_by(grant.id)], self._paid.get(floor, ZERO))

    def charge_overage(
        self, grant: CreditGrant, percent: Decimal, of_period: Iterable["Payable"]
    ) -> None:
        """Once all grants have paid: on the usage that this one would have, had it been larger.

        A fee takes no room from its own period's usage, or it would cost more in advance.
        """
        pieces, unpaid, parts = self._pieces[grant.id], ZERO, []
        net = total(piece.unpaid for piece in pieces)  # negative usage may leave nothing beyond it
        for piece in (piece for piece in pieces if piece.is_usage):
            money = piece.take_money(minus(net, unpaid))
            unpaid = total([unpaid, money])
            parts.append(self._in_categories(piece, money))
        for fee in (piece for its in of_period for piece in its._pieces[grant.id]):
            if not fee.is_usage and (spared := min(fee.covered, unpaid)) > 0:
                fee.covered, unpaid = minus(fee.covered, spared), minus(unpaid, spared)
        extra = self._currency.round(percent_of(unpaid, percent) - Fraction(unpaid))
        # It counts toward a minimum, so as much of it as the top-up is has been charged already.
        covered = min(extra, self._top_up)
        self._top_up = minus(self._top_up, covered)
        if extra := minus(extra, covered):
            self.allocation.overage[grant.id] = extra
            if any(parts):
                self.allocation.overage_categories[grant.id] = self._named(extra, parts)

    def _room(self, grant: CreditGrant) -> Decimal:
        """What is unpaid of the part that was billed while the grant was there."""
        charge, own, paid = self._charge, grant.floor(self._charge), self._paid.items()

        def unpaid(low: Decimal, high: Decimal) -> Decimal:
            by_grants = total(amount for floor, amount in paid if low <= floor < high)
            return minus(high, total([low, by_grants, self._voided_in(low, high)]))

        room = min(
            unpaid(low, high)
            for low in {ZERO, own, *(floor for floor, _ in paid if floor < own)}
            for high in (charge.after, grant.ceiling(charge))
        )
        if self.allocation.voided or self._credited:
            return min(room, minus(self._most, total(self._paid.values())))
        return room

    def _room_in_credits(self, grant: CreditGrant) -> Decimal:
        room, credits = self._room(grant), Fraction()
        # Money is rounded, so the same money may stand for a few more credits than this finds.
        as_before = self._earlier.paid_by(grant.id) <= room
        for piece in (piece for piece in self._pieces[grant.id] if piece.credits):
            money = max(ZERO, min(room, piece.unpaid))
            share = Fraction(money) / Fraction(piece.unpaid) if piece.unpaid else 1
            credits, room = credits + Fraction(piece.credits) * share, minus(room, money)
        return max(trimmed(credits), self._earlier.drawn.get(grant.id, ZERO) if as_before else ZERO)

    def _voided_in(self, low: Decimal, high: Decimal) -> Decimal:
        """How much void invoices billed, of what took the charge from one amount to the other."""
        between = self.allocation.voided_between
        inside = (max(ZERO, minus(min(high, end), max(low, start))) for start, end in between)
        return min(total(inside), total(self.allocation.voided.values()))
