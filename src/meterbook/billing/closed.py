"""A closed period: its frozen terms, and where its late usage stands."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, select

from meterbook import codec
from meterbook.catalog.terms import Terms
from meterbook.decimals import ZERO
from meterbook.instants import from_micros, to_micros
from meterbook.log import changes
from meterbook.log.view import View
from meterbook.metering.jobs import Bounds, Waiver
from meterbook.pricing.lines import Line
from meterbook.storage import rows
from meterbook.storage.schema import periods

# A subscription's id, and the start of one of its periods.
PeriodKey = tuple[int, datetime]


class ClosedPeriod(Struct, frozen=True, kw_only=True):
    subscription_id: int
    terms: Terms
    invoice: str
    first_amount: Decimal  # its rate as first invoiced
    billed: tuple[Line, ...]  # its rating when it was last posted to
    posted_cut: int  # when it was last posted to
    settled_cut: int  # when it was last posted to or approved
    periods_to_age: int  # how many later periods have yet to close before `age_cut` is set
    age_cut: int | None = None
    waivers: tuple[Waiver, ...] = ()
    approved: Decimal | None = None
    unreviewed: Decimal = ZERO  # posted since the last decision
    amended_at: datetime | None = None
    pending: bool = False  # something is due, so every run rates it again
    leftovers: bool = False  # it may hold usage that will not be billed

    @property
    def key(self) -> PeriodKey:
        return self.subscription_id, self.terms.period.start

    @property
    def billed_amount(self) -> Decimal:
        return self.terms.currency.total(line.amount for line in self.billed)

    def aged(self, later_periods: int, cut: int) -> "ClosedPeriod":
        if self.age_cut is not None:
            return self
        left = max(self.periods_to_age - later_periods, 0)
        return replace(self, periods_to_age=left, age_cut=None if left else cut)


def save(tx: Connection, changed: Iterable[ClosedPeriod]) -> None:
    stored = [
        {
            "subscription_id": one.subscription_id,
            "starts_at": one.terms.period.start,
            "ends_at": one.terms.period.end,
            "customer": one.terms.customer,
            "carries": one.terms.carries_over,
            "aging": one.age_cut is None,
            "pending": one.pending,
            "leftovers": one.leftovers,
            "body": codec.encode(one),
        }
        for one in changed
    ]
    rows.put(tx, periods, stored)


def load(
    tx: Connection, *conditions: Any, customers: Collection[str] | None = None
) -> dict[PeriodKey, ClosedPeriod]:
    found = rows.among(tx, select(periods.c.body).where(*conditions), periods.c.customer, customers)
    return {one.key: one for one in (codec.decode(row.body, ClosedPeriod) for row in found)}


def each(tx: Connection) -> Iterator[ClosedPeriod]:
    for body in tx.scalars(select(periods.c.body).execution_options(yield_per=1_000)):
        yield codec.decode(body, ClosedPeriod)


def find(tx: Connection, key: PeriodKey) -> ClosedPeriod:
    return load(tx, periods.c.subscription_id == key[0], periods.c.starts_at == key[1])[key]


def load_touched(
    tx: Connection, touched: Mapping[str, Collection[tuple[int, int]]]
) -> dict[PeriodKey, ClosedPeriod]:
    """The periods that overlap any of their customer's times, or that carry a level in from one."""
    found = {}
    for customer, times in touched.items():
        since = from_micros(min(first for first, _ in times))
        later = select(periods).where(periods.c.customer == customer, periods.c.ends_at > since)
        for row in tx.execute(later):
            start, end = to_micros(row.starts_at), to_micros(row.ends_at)
            if row.carries or any(first < end and start <= last for first, last in times):
                found[row.subscription_id, row.starts_at] = codec.decode(row.body, ClosedPeriod)
    return found


def bounds_of(view: View, closed: Sequence[ClosedPeriod]) -> list[Bounds]:
    aged = {one.terms.customer for one in closed if one.age_cut is not None}
    moves = changes.moves(view, aged) if aged else {}
    with view.database.read() as tx:
        others = load(tx, customers=moves).values()

    def was_billable(move: changes.Move, subscription_id: int) -> bool:
        return not any(
            one.subscription_id == subscription_id
            and one.terms.period.holds(from_micros(move.first_at))
            and one.age_cut is not None
            and move.origin > one.age_cut
            for one in others
        )

    def moved_in(period: ClosedPeriod) -> tuple[int, ...]:
        return tuple(
            move.seq
            for move in moves.get(period.terms.customer, ())
            if period.terms.period.holds(from_micros(move.occurred_at))
            and was_billable(move, period.subscription_id)
        )

    return [Bounds(one.age_cut, moved_in(one), one.waivers) for one in closed]
