"""How grants paid in format 0001, by which its documents are still verified.

Each document mended the earlier draws, and a grant paid for whole periods only.
"""

from collections.abc import Sequence
from decimal import Decimal

from msgspec.structs import replace

from meterbook.core.decimals import ZERO, minus, total
from meterbook.credits.wallet import Allocation, Charge, CreditGrant, Wallet


def pay(wallet: Wallet, charges: Sequence[Charge]) -> Wallet:
    grants = {grant.id: grant for grant in sorted(wallet.grants, key=lambda grant: grant.order)}
    allocations = {allocation.charge.key: allocation for allocation in wallet.allocations}
    for charge in charges:
        earlier = allocations.get(charge.key) or Allocation(charge)
        allocations[charge.key] = _with_charge(grants, replace(earlier, charge=charge))
    for key, allocation in sorted(allocations.items()):
        for grant in [grant for grant in grants.values() if grant.id in allocation.floors]:
            room = minus(_unpaid(allocation, allocation.charge.after), allocation.floors[grant.id])
            allocation = _draw(grants, allocation, grant.id, max(ZERO, min(grant.balance, room)))
        allocations[key] = allocation
    return Wallet(tuple(grants.values()), tuple(allocations.values()))


def _unpaid(allocation: Allocation, billed: Decimal) -> Decimal:
    return max(ZERO, minus(billed, total(allocation.drawn.values())))


def _with_charge(grants: dict[int, CreditGrant], allocation: Allocation) -> Allocation:
    """New grants get their floors, and a credit goes back to the grant that was drawn last."""
    charge = allocation.charge
    covering = (grant.id for grant in grants.values() if grant.covers(charge.period))
    floors = dict.fromkeys(covering, _unpaid(allocation, charge.before)) | allocation.floors
    credit = minus(charge.before, charge.after)
    for grant in reversed(list(grants.values())):
        back = min(credit, allocation.drawn.get(grant.id, ZERO))
        if back > 0 and (grant.free or not grant.revoked):
            allocation = _draw(grants, allocation, grant.id, minus(ZERO, back))
            credit = minus(credit, back)
    unpaid = _unpaid(allocation, charge.after)
    return replace(allocation, floors={k: min(v, unpaid) for k, v in floors.items()})


def _draw(
    grants: dict[int, CreditGrant], allocation: Allocation, grant_id: int, amount: Decimal
) -> Allocation:
    grants[grant_id] = replace(grants[grant_id], drawn=total([grants[grant_id].drawn, amount]))
    drawn = allocation.drawn | {grant_id: total([allocation.drawn.get(grant_id, ZERO), amount])}
    return replace(allocation, drawn={key: amount for key, amount in drawn.items() if amount})
