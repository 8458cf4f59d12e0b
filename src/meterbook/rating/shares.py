"""Each child's share of a parent's lines, to the cent."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction

from msgspec.structs import replace

from meterbook.core.decimals import ZERO, minus, total, trimmed
from meterbook.core.money import Currency
from meterbook.rating.lines import ChildShare, Line, total_of


def shared_out(
    currency: Currency,
    amount: Decimal,
    weights: Mapping[str | None, Fraction | Decimal],
    quantities: Mapping[str | None, Decimal] = {},
) -> tuple[ChildShare, ...]:
    """Under None is the parent's own weight. It has all of an amount that nothing weighs."""
    amounts = (
        currency.allocate(amount, weights) if sum(Fraction(n) for n in weights.values()) else {}
    )
    shares = (
        ChildShare(child, quantities.get(child), amounts.get(child, currency.round(ZERO)))
        for child in weights
        if child is not None
    )
    return tuple(share for share in shares if share.amount or share.quantity)


def amounts_by_child(lines: Iterable[Line]) -> dict[str, Decimal]:
    amounts = defaultdict(list)
    for share in (share for line in lines for share in line.shares):
        amounts[share.customer].append(share.amount)
    return {child: total(amounts[child]) for child in sorted(amounts)}


def following(currency: Currency, amount: Decimal, lines: Sequence[Line]) -> tuple[ChildShare, ...]:
    """For an amount that is worked out from some lines, as a discount or a tax is."""
    if not (children := amounts_by_child(lines)):
        return ()
    own = minus(total_of(lines), total(children.values()))
    return shared_out(currency, amount, dict([*children.items(), (None, own)]))


def shares_added(was: Line, now: Line) -> tuple[ChildShare, ...]:
    old, new = ({share.customer: share for share in line.shares} for line in (was, now))
    changes = []
    for child in sorted(old | new):
        before, after = (side.get(child, ChildShare(child, None, ZERO)) for side in (old, new))
        quantity = trimmed(minus(after.quantity or ZERO, before.quantity or ZERO))
        if (amount := minus(after.amount, before.amount)) or quantity:
            changes.append(ChildShare(child, quantity if was.meter else None, amount))
    return tuple(changes)


def as_seen_by(child: str, lines: Iterable[Line]) -> tuple[Line, ...]:
    """Those that it has a share of, with nothing of anyone else's usage."""
    return tuple(
        replace(
            line,
            description=re.sub(r"(?<=%) on [-\d,.]+$", "", line.description),
            quantity=share.quantity,
            amount=share.amount,
            included=None,
            transactions=None,
            credits=None,
            tiers=(),
            breakdown=(),
            shares=(),
        )
        for line in lines
        for share in line.shares
        if share.customer == child
    )
