"""What late usage has done to the closed periods' money."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime
from decimal import Decimal
from fractions import Fraction
from zoneinfo import ZoneInfo

from msgspec import Struct

from meterbook.accounts.terms import Terms
from meterbook.core.decimals import ZERO, minus, round_half_up, total
from meterbook.core.instants import to_micros
from meterbook.invoicing import closed_periods
from meterbook.invoicing.closed_periods import ClosedPeriod
from meterbook.invoicing.snapshot import Snapshot
from meterbook.invoicing.unbilled.entries import Unbilled
from meterbook.invoicing.unbilled.report import of_closed_periods


class PeriodCost(Struct, frozen=True, kw_only=True):
    """What lateness did to the closed periods of one name, or one month, over all customers."""

    period: str
    currency: str
    first_invoiced: Decimal
    adjustments: int
    adjusted: Decimal
    too_old_events: int
    too_old: Decimal
    too_old_quantities: dict[str, Decimal]
    final: Decimal  # billed, pending, held, too old and waived
    captured_percent: Decimal | None  # of that, by the first invoice
    pending: Decimal = ZERO
    held: Decimal = ZERO
    waived: Decimal = ZERO


def costs(
    snapshot: Snapshot, within: range, customer: str | None
) -> tuple[list[PeriodCost], list[PeriodCost]]:
    """By the periods' names, and by the month in which each begins on its customer's clock."""
    with snapshot.view.database.read() as tx:
        closed = [
            period
            for period in closed_periods.each(tx)
            if to_micros(period.terms.period.start) in within
            and customer in (None, period.terms.customer)
        ]
    closed.sort(key=lambda period: (period.terms.period.start, period.terms.currency.code))
    unbilled = defaultdict[tuple[str, datetime | None, str | None, str | None], list[Unbilled]](
        list
    )
    for entry in of_closed_periods(snapshot):
        unbilled[entry.customer, entry.period_start, entry.period, entry.currency].append(entry)

    def by(name_of: Callable[[Terms], str]) -> list[PeriodCost]:
        groups = defaultdict[tuple[str, str], list[ClosedPeriod]](list)
        for period in closed:
            groups[name_of(period.terms), period.terms.currency.code].append(period)
        found = []
        for (name, code), periods in groups.items():
            keys = {
                (its.terms.customer, its.terms.period.start, its.terms.label) for its in periods
            }
            found.append(
                _cost(name, periods, [its for key in keys for its in unbilled[*key, code]])
            )
        return found

    return by(lambda terms: terms.label), by(_month_of)


def _month_of(terms: Terms) -> str:
    return f"{terms.period.start.astimezone(ZoneInfo(terms.timezone)):%B %Y}"


def _cost(name: str, periods: Sequence[ClosedPeriod], unbilled: Sequence[Unbilled]) -> PeriodCost:
    terms, too_old = periods[0].terms, [entry for entry in unbilled if entry.reason == "too_old"]
    add = terms.currency.total
    first, billed = (
        add(period.first_amount for period in periods),
        add(period.billed_amount for period in periods),
    )
    final = add([billed, *(entry.amount or ZERO for entry in unbilled)])
    meters = sorted({meter for entry in too_old for meter in entry.quantities})

    def worth(reason: str) -> Decimal:
        return add(entry.amount or ZERO for entry in unbilled if entry.reason == reason)

    return PeriodCost(
        period=name,
        currency=terms.currency.code,
        first_invoiced=first,
        adjustments=sum(period.adjustments for period in periods),
        adjusted=minus(billed, first),
        too_old_events=sum(entry.events for entry in too_old),
        too_old=worth("too_old"),
        too_old_quantities={
            meter: total(entry.quantities.get(meter, ZERO) for entry in too_old) for meter in meters
        },
        final=final,
        pending=worth("pending"),
        held=worth("held"),
        waived=worth("waived"),
        captured_percent=round_half_up(100 * Fraction(first) / Fraction(final), 2)
        if final
        else None,
    )
