"""Which grants pay for which charges.

What is drawn depends only on what the charges now are, and never on the order in which their usage
came. So a document does not mend earlier draws: it takes them back, and draws them all again.
"""

from collections.abc import Sequence
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from meterbook.core.decimals import EXACT, ZERO, minus
from meterbook.core.money import Currency
from meterbook.credits import drawdown_0001
from meterbook.credits.payable import Payable
from meterbook.credits.wallet import Charge, CreditGrant, Wallet


class Draw(Struct, frozen=True):
    grant: CreditGrant  # as the document leaves it
    charge: Charge
    amount: Decimal  # the money that comes off the charge; negative where it goes back
    drawn: Decimal  # what comes off the grant


def pay(wallet: Wallet, charges: Sequence[Charge], currency: Currency) -> Wallet:
    """The wallet after a document with these charges."""
    if not wallet.redraws:
        return drawdown_0001.pay(wallet, charges)
    drawn = {grant.id: grant.drawn for grant in wallet.grants}  # by charges outside the wallet
    for allocation in wallet.allocations:
        for key, amount in allocation.drawn.items():
            drawn[key] = minus(drawn[key], amount)
    latest = {its.key: its for its in (*(old.charge for old in wallet.allocations), *charges)}
    terms = {grant.id: grant for grant in (*wallet.grants, *wallet.revised)}.values()
    payables = [
        Payable(charge, terms, currency)
        for charge in sorted(latest.values(), key=lambda charge: charge.order)
    ]
    grants = []
    for grant in sorted(terms, key=lambda grant: grant.order):
        usable = minus(grant.amount, grant.refunded)
        available = minus(usable, drawn[grant.id])
        for payable in payables:
            available = minus(available, payable.draw(grant, available))
        grants.append(
            _left_with(replace(grant, drawn=grant.tidy(minus(usable, available))), available)
        )
    allocations = (payable.allocation for payable in payables)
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
    moved: dict[tuple[object, ...], Draw] = {}
    grants = {grant.id: grant for grant in after.grants}
    for wallet, combine in ((before, EXACT.subtract), (after, EXACT.add)):
        for allocation in wallet.allocations:
            charge = allocation.charge
            for key, drawn in allocation.drawn.items():
                which = charge.key, before.redraws or charge.tax, key
                old = moved.get(which) or Draw(grants[key], charge, ZERO, ZERO)
                amounts = combine(old.amount, allocation.paid_by(key)), combine(old.drawn, drawn)
                moved[which] = Draw(grants[key], charge, *amounts)
    return sorted(
        (draw for draw in moved.values() if draw.amount or draw.drawn),
        key=lambda draw: (draw.charge.period_key, draw.grant.order, draw.charge.key),
    )
