"""The lines that take a period from what was billed to what it now rates."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from decimal import Decimal

from msgspec.structs import replace

from meterbook.accounts.terms import Terms
from meterbook.catalog.tiers import tiers_added
from meterbook.core.decimals import ZERO, minus, total, trimmed
from meterbook.rating.lines import DimensionUse, Line, LineRef, Transactions
from meterbook.rating.shares import shares_added


def differences(
    billed: Sequence[Line], rated: Sequence[Line], afresh: Collection[str] = ()
) -> list[Line]:
    """One line for each that changed, holding the change.

    A line whose price has changed, or whose ref is in `afresh`, is reversed and billed again.
    """
    old, new = ({line.identity: line for line in side} for side in (billed, rated))
    changes = []
    for key in {**new, **old}:
        line = new.get(key) or old[key]
        was, now = old.get(key) or _absent(line), new.get(key) or _absent(line)
        if line.ref in afresh and was != now:
            changes += [reversal(was), _change(line, _absent(line), now)]
        else:
            changes.append(_change(line, was, now))
    return [line for line in changes if line.amount or line.quantity or line.shares]


def repriced(old: Terms, new: Terms) -> tuple[str, ...]:
    """The refs of the lines whose terms differ in a way that the lines themselves do not show."""
    refs = []
    for place, (was, now) in enumerate(zip(old.slices, new.slices, strict=False)):
        for number, (price, other) in enumerate(
            zip(was.plan.prices, now.plan.prices, strict=False)
        ):
            is_same_charge = (price.tiers, price.options) == (other.tiers, other.options)
            if not is_same_charge or not price.is_for_same_usage(other):
                refs.append(LineRef("usage", place, number).text)
        if old.discount_of(was) != new.discount_of(now):
            refs.append(LineRef.of_discount(place).text)
    return tuple(refs)


def reversal(line: Line) -> Line:
    return _change(line, line, _absent(line))


def _absent(line: Line) -> Line:
    return replace(
        line,
        amount=ZERO,
        quantity=None,
        tiers=(),
        breakdown=(),
        transactions=None,
        credits=None,
        shares=(),
    )


def _change(line: Line, was: Line, now: Line) -> Line:
    quantity = trimmed(minus(now.quantity or ZERO, was.quantity or ZERO))
    credits = minus(now.credits or ZERO, was.credits or ZERO)
    return replace(
        line,
        amount=minus(now.amount, was.amount),
        quantity=None if line.quantity is None else quantity,
        tiers=tuple(tiers_added(was.tiers, now.tiers)),
        credits=None if line.credits is None else trimmed(credits),
        breakdown=_breakdown_added(was, now),
        shares=shares_added(was, now),
        transactions=line.transactions and _transactions_added(was, now),
    )


def _transactions_added(was: Line, now: Line) -> Transactions | None:
    if any(line.quantity and not line.transactions for line in (was, now)):
        return None  # they were not counted under the terms that it was billed by
    old, new = (line.transactions or Transactions(0, ZERO) for line in (was, now))
    return Transactions(new.count - old.count, trimmed(minus(new.volume, old.volume)))


def quantities(terms: Terms, lines: Sequence[Line]) -> dict[str, Decimal]:
    """The lines' quantities by meter."""
    by_slice: dict[str, dict[int | None, Decimal]] = defaultdict(dict)
    for line in lines:
        if line.meter and line.quantity:
            # Each slice's line shows all of a level, so slices must not be added.
            meter = terms.meters.get(line.meter)
            part = line.slice if meter and meter.is_level else None
            sums = by_slice[line.meter]
            sums[part] = total([sums.get(part, ZERO), line.quantity])
    return {meter: trimmed([*sums.values()][-1]) for meter, sums in by_slice.items()}


def _breakdown_added(was: Line, now: Line) -> tuple[DimensionUse, ...]:
    # The rest of one breakdown is not the rest of the other, so their difference means nothing.
    if was.quantity and now.quantity and not (was.has_whole_breakdown and now.has_whole_breakdown):
        return ()
    old, new = (
        {tuple(use.dimensions.items()): use.quantity for use in line.breakdown}
        for line in (was, now)
    )
    changes = {key: minus(new.get(key, ZERO), old.get(key, ZERO)) for key in {**new, **old}}
    return tuple(DimensionUse(dict(key), trimmed(n)) for key, n in changes.items() if n)
