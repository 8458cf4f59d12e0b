"""Which grants pay for which charges.

What is drawn depends only on what the charges now are, and never on the order in which their usage
came. So a document does not mend earlier draws: it takes them back, and draws them all again.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import replace

from meterbook.core.decimals import ZERO, minus, total
from meterbook.core.money import Currency
from meterbook.credits import drawdown_0001
from meterbook.credits.wallet import Allocation, Charge, CreditGrant, Wallet, earned_by


class Draw(Struct, frozen=True):
    grant: CreditGrant  # as the document leaves it
    charge: Charge
    amount: Decimal  # negative where it goes back


class _Piece(Struct, gc=False):
    """Part of a charge, all of which the same grants may pay."""

    grants: set[int]
    unpaid: Decimal


class _Payable:
    """A charge, as grants pay it one after another."""

    def __init__(self, charge: Charge, grants: Iterable[CreditGrant], currency: Currency) -> None:
        self.charge, self.drawn = charge, dict[int, Decimal]()
        self._grants = {grant.id: grant for grant in grants if grant.may_pay(charge)}
        period = charge.period
        windows = {key: grant.window(period) for key, grant in self._grants.items()}
        edges = {edge for window in windows.values() for edge in (window.start, window.end)}
        earned = [
            (edge, currency.round(earned_by(edge, period, charge.after, charge.earned)))
            for edge in sorted(edges | {period.start, period.end})
        ]
        self._pieces = [
            _Piece({key for key in windows if windows[key].holds(start)}, minus(high, low))
            for (start, low), (_, high) in pairwise(earned)
        ]

    def draw(self, grant: CreditGrant, available: Decimal) -> Decimal:
        """Have a grant pay all that it can, the earliest part first."""
        if available <= 0 or grant.id not in self._grants:
            return ZERO
        pieces = [piece for piece in self._pieces if grant.id in piece.grants]
        amount = min(available, total(piece.unpaid for piece in pieces), self._room(grant))
        if amount <= 0:
            return ZERO
        left = self.drawn[grant.id] = amount
        for piece in pieces:
            part = max(ZERO, min(left, piece.unpaid))
            piece.unpaid, left = minus(piece.unpaid, part), minus(left, part)
        return amount

    def _room(self, grant: CreditGrant) -> Decimal:
        """What is unpaid of the part that was billed while the grant was there."""
        charge = self.charge
        own, ceiling = grant.floor(charge), grant.ceiling(charge)
        paid = [(self._grants[key].floor(charge), amount) for key, amount in self.drawn.items()]
        return min(
            minus(high, total((amount for floor, amount in paid if low <= floor < limit), low))
            for low in {ZERO, own, *(floor for floor, _ in paid if floor < own)}
            for high, limit in [(charge.after, charge.after), (ceiling, ceiling)]
        )


def pay(wallet: Wallet, charges: Sequence[Charge], currency: Currency) -> Wallet:
    """The wallet after a document with these charges."""
    if not wallet.redraws:
        return drawdown_0001.pay(wallet, charges)
    drawn = {grant.id: grant.drawn for grant in wallet.grants}  # by charges outside the wallet
    for allocation in wallet.allocations:
        for key, amount in allocation.drawn.items():
            drawn[key] = minus(drawn[key], amount)
    latest = {its.key: its for its in (*(old.charge for old in wallet.allocations), *charges)}
    payables = [
        _Payable(charge, wallet.grants, currency)
        for charge in sorted(latest.values(), key=lambda charge: charge.order)
    ]
    grants = []
    for grant in sorted(wallet.grants, key=lambda grant: grant.order):
        usable = minus(grant.amount, grant.refunded)
        available = minus(usable, drawn[grant.id])
        for payable in payables:
            available = minus(available, payable.draw(grant, available))
        grants.append(_left_with(replace(grant, drawn=minus(usable, available)), available))
    allocations = (Allocation(payable.charge, payable.drawn) for payable in payables)
    return Wallet(tuple(grants), tuple(allocations), redraws=True)


def _left_with(grant: CreditGrant, left: Decimal) -> CreditGrant:
    """Late usage takes back what had expired or been revoked, as far as it needs that."""
    if grant.revoked_after is not None:
        return replace(
            grant, expired=(expired := min(grant.expired, left)), revoked=minus(left, expired)
        )
    return replace(grant, expired=min(grant.expired, left))


def draws(before: Wallet, after: Wallet) -> list[Draw]:
    """What moved. In format 0001, a fee that was billed again at a new tax rate moved its draws."""
    moved: dict[tuple[object, ...], list[Decimal]] = defaultdict(list)
    about = {}
    grants = {grant.id: grant for grant in after.grants}
    for wallet in (before, after):
        for allocation in wallet.allocations:
            for grant, amount in allocation.drawn.items():
                key = allocation.charge.key, before.redraws or allocation.charge.tax, grant
                moved[key].append(amount if wallet is after else minus(ZERO, amount))
                about[key] = grants[grant], allocation.charge
    found = (Draw(*about[key], total(moved[key])) for key in about)
    return sorted(
        (draw for draw in found if draw.amount),
        key=lambda draw: (draw.charge.period_key, draw.grant.order, draw.charge.key),
    )
