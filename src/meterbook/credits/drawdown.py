"""Which grants pay for which charges.

What is drawn depends only on what the charges now are, and never on the order in which their usage
came. So a document does not mend earlier draws: it takes them back, and draws them all again.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import groupby
from operator import itemgetter

from msgspec import Struct
from msgspec.structs import replace

from meterbook.core.decimals import EXACT, ZERO, minus, total
from meterbook.core.money import Currency
from meterbook.core.tax import Tax, category_of
from meterbook.credits import drawdown_0001
from meterbook.credits.payable import Payable
from meterbook.credits.wallet import Allocation, Charge, CreditGrant, Wallet
from meterbook.rating.tax_categories import with_standard


class Draw(Struct, frozen=True):
    grant: CreditGrant  # as the document leaves it
    charge: Charge
    amount: Decimal  # the money that comes off the charge; negative where it goes back
    drawn: Decimal  # what comes off the grant
    tax: Tax
    is_overage: bool = False  # then it adds to the charge, and draws nothing


def pay(wallet: Wallet, charges: Sequence[Charge], currency: Currency) -> Wallet:
    """The wallet after a document with these charges."""
    if not wallet.redraws:
        return drawdown_0001.pay(wallet, charges)
    drawn = {grant.id: grant.drawn for grant in wallet.grants}  # by charges outside the wallet
    for allocation in wallet.allocations:
        for key, amount in allocation.drawn.items():
            drawn[key] = minus(drawn[key], amount)
    earlier = {old.charge.key: old for old in wallet.allocations}
    latest = {key: old.charge for key, old in earlier.items()}
    latest |= {its.key: its.following(latest.get(its.key, its)) for its in charges}
    grants = {grant.id: grant for grant in (*wallet.grants, *wallet.revised)}
    grants = dict(sorted(grants.items(), key=lambda pair: pair[1].order))
    payables = [
        Payable(charge, grants.values(), currency, earlier.get(charge.key))
        for charge in sorted(latest.values(), key=lambda charge: charge.order)
    ]
    due_together = [[*some] for _, some in groupby(payables, lambda its: its.due)]
    for key, grant in grants.items():
        usable = minus(grant.amount, grant.refunded)
        available = minus(usable, drawn[key])
        for together in due_together:
            available = _draw(grant, available, together) if available > 0 else available
        spent = replace(grant, drawn=grant.tidy(minus(usable, available)))
        grants[key] = spent = _left_with(spent, available)
        if spent.step and (into := spent.step.rolls_into):  # which expires later, so is yet to pay
            cost = spent.worth(spent.rolled_over, currency, spent.drawn)
            grants[into] = replace(grants[into], amount=spent.rolled_over, cost=cost)
    _charge_overage(grants.values(), payables)
    allocations = (payable.allocation for payable in payables)
    return Wallet(tuple(grants.values()), tuple(allocations), redraws=True)


def _charge_overage(grants: Iterable[CreditGrant], payables: Sequence[Payable]) -> None:
    by_period = defaultdict(list)
    for payable in payables:
        by_period[payable.allocation.charge.period_key].append(payable)
    for grant in grants:
        if grant.step and grant.step.overage is not None:
            for of_period in by_period.values():
                for payable in of_period:
                    payable.charge_overage(grant, grant.step.overage, of_period)


def _draw(grant: CreditGrant, available: Decimal, payables: Sequence[Payable]) -> Decimal:
    """For charges that fall due together, the earliest usage first. Gives what is then left."""
    claims = [(*claim, n) for n, payable in enumerate(payables) for claim in payable.claims(grant)]
    amounts: dict[int, Decimal] = {}
    for _, claim, place in sorted(claims, key=itemgetter(0)):
        if amount := min(claim, available):
            amounts[place] = total([amount], amounts.get(place, ZERO))
            available = minus(available, amount)
    for place, amount in amounts.items():
        payables[place].draw(grant, amount)
    return available


def _left_with(grant: CreditGrant, left: Decimal) -> CreditGrant:
    """Late usage takes back what had expired or been revoked, as far as it needs that."""
    if step := grant.step:
        unused = left if step.is_settled else minus(left, left)
        if step.is_postpaid:
            return replace(grant, expired=unused)
        grant = replace(grant, rolled_over=grant.tidy(min(unused, step.most_rolled)))
        left = minus(left, grant.rolled_over)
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
            for key, category, paid, drawn, is_overage in _parts(allocation):
                tax = charge.categories[category].tax if category else charge.tax
                which = charge.key, before.redraws or tax, key, is_overage, category
                old = moved.get(which) or Draw(grants[key], charge, ZERO, ZERO, tax)
                amounts = combine(old.amount, paid), combine(old.drawn, drawn)
                if amounts[0] < 0 and not is_overage:  # it goes back with the tax that it saved
                    tax = old.tax
                moved[which] = Draw(grants[key], charge, *amounts, tax, is_overage)
    return sorted(
        (draw for draw in moved.values() if draw.amount or draw.drawn),
        key=lambda draw: (
            draw.charge.period_key,
            draw.is_overage,
            draw.grant.order,
            category_of(draw.tax) or "",
            draw.charge.key,
        ),
    )


def _parts(allocation: Allocation) -> Iterator[tuple[int, str | None, Decimal, Decimal, bool]]:
    """For each grant and tax category: the money, what was drawn, and whether it is overage."""
    for key, drawn in allocation.drawn.items():
        paid = allocation.paid_by(key)
        parts = with_standard(paid, allocation.paid_categories.get(key, {}))
        first = next((category for category, part in parts.items() if part), None)
        for category, part in parts.items():
            own = part if paid == drawn else drawn if category == first else ZERO
            yield key, category, part, own if parts.keys() != {None} else drawn, False
    for key, extra in allocation.overage.items():
        for category, part in with_standard(
            extra, allocation.overage_categories.get(key, {})
        ).items():
            yield key, category, minus(ZERO, part), ZERO, True
