"""A closed period: its frozen terms, and where its late usage stands."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, select

from meterbook.accounts.terms import Terms
from meterbook.catalog.rate_cards import store as card_store
from meterbook.core import codec
from meterbook.core.decimals import ZERO
from meterbook.core.instants import EPOCH, from_micros, to_micros
from meterbook.core.periods import Span
from meterbook.events import deletions
from meterbook.events.store import changes
from meterbook.events.store.changes import Move
from meterbook.events.store.view import View
from meterbook.invoicing.documents.inputs import RatedPeriod
from meterbook.metering.billability import Bounds, Waiver, billable_among
from meterbook.rating.lines import Line
from meterbook.rating.months import Billed, Earned, Months, ScopedUsage
from meterbook.storage import checked
from meterbook.storage.schema import periods

# A subscription's id, and the start of one of its periods.
PeriodKey = tuple[int, datetime]


_BETWEEN_AMENDMENTS = timedelta(days=1)


class Superseded(Struct, frozen=True):
    """What a period had before the repricing at `seq`."""

    seq: int
    terms: Terms
    age_cut: int | None


class ClosedPeriod(Struct, frozen=True, kw_only=True):
    subscription_id: int
    terms: Terms
    invoice: str
    first_amount: Decimal  # its rate as first invoiced
    billed: tuple[Line, ...]  # its rating when it was last posted to
    billed_months: Months
    posted_cut: int  # when it was last posted to
    settled_cut: int  # when it was last posted to or approved
    periods_to_age: int  # how many later periods have yet to close before `age_cut` is set
    age_cut: int | None = None
    waivers: tuple[Waiver, ...] = ()
    approved: Decimal | None = None
    unreviewed: Decimal = ZERO  # posted since the last decision
    amended_at: datetime | None = None
    pending: bool = False  # something is due, so each close of its account rates it again
    leftovers: bool = False  # it may hold usage that will not be billed
    adjustments: int = 0  # how many have been posted
    superseded: tuple[Superseded, ...] = ()
    billed_earned: Earned = {}
    billed_fees: dict[str, Billed] = {}
    billed_scoped: tuple[ScopedUsage, ...] = ()

    @classmethod
    def first(cls, subscription_id: int, number: str, own: RatedPeriod, cut: int) -> "ClosedPeriod":
        """The period as its first invoice leaves it."""
        period = cls(
            subscription_id=subscription_id,
            terms=own.terms,
            invoice=number,
            first_amount=own.terms.currency.total(line.amount for line in own.rated),
            billed=own.rated,
            billed_months=own.months,
            billed_earned=own.earned,
            billed_fees=own.fees,
            billed_scoped=own.scoped,
            posted_cut=cut,
            settled_cut=cut,
            periods_to_age=own.terms.policy.max_age_periods,
        )
        return period.aged(0, cut)

    @property
    def key(self) -> PeriodKey:
        return self.subscription_id, self.terms.period.start

    @property
    def billed_amount(self) -> Decimal:
        return self.terms.currency.total(line.amount for line in self.billed)

    @property
    def as_billed(self) -> Billed:
        parts = self.billed_earned, self.billed_fees, self.billed_scoped
        return replace(Billed.of(self.billed, *parts), amount=self.billed_amount)

    @property
    def billed_terms(self) -> Terms:
        """Those of `billed`: a repricing takes effect only when it is posted."""
        return self.as_at(self.posted_cut).terms

    @property
    def amendable_from(self) -> datetime:
        return self.amended_at + _BETWEEN_AMENDMENTS if self.amended_at else EPOCH

    def as_at(self, cut: int) -> "ClosedPeriod":
        """With the terms and bounds that it had at an earlier cut."""
        then = next((superseded for superseded in self.superseded if superseded.seq > cut), self)
        waivers = tuple(
            waiver for waiver in self.waivers if (waiver.made_at or waiver.through) < cut
        )
        return replace(self, terms=then.terms, age_cut=then.age_cut, waivers=waivers)

    def aged(self, later_periods: int, cut: int) -> "ClosedPeriod":
        if self.age_cut is not None:
            return self
        left = max(self.periods_to_age - later_periods, 0)
        return replace(self, periods_to_age=left, age_cut=None if left else cut)


def save(tx: Connection, changed: Iterable[ClosedPeriod]) -> None:
    stored = [
        {
            "subscription_id": period.subscription_id,
            "starts_at": period.terms.period.start,
            "ends_at": period.terms.period.end,
            "customer": period.terms.customer,
            "carries": period.terms.carries_over,
            "aging": period.age_cut is None,
            "pending": period.pending,
            "leftovers": period.leftovers,
            "body": codec.encode(period),
        }
        for period in changed
    ]
    checked.put(tx, periods, stored)


def load(
    tx: Connection, *conditions: Any, customers: Collection[str] | None = None
) -> dict[PeriodKey, ClosedPeriod]:
    found = checked.load(tx, periods, ClosedPeriod, *conditions, customers=customers)
    return {period.key: _with_cards(tx, period) for period in found}


def each(tx: Connection, *conditions: Any) -> Iterator[ClosedPeriod]:
    query = select(periods).where(*conditions).execution_options(yield_per=1_000)
    with tx.execute(query) as found:
        yield from (_with_cards(tx, checked.body_of(periods, row, ClosedPeriod)) for row in found)


def _with_cards(tx: Connection, period: ClosedPeriod) -> ClosedPeriod:
    for terms in (period.terms, *(old.terms for old in period.superseded)):
        card_store.attach(tx, terms.rate_cards)
    return period


def find(tx: Connection, key: PeriodKey) -> ClosedPeriod:
    return load(tx, periods.c.subscription_id == key[0], periods.c.starts_at == key[1])[key]


def unsealed(
    tx: Connection, found: Mapping[PeriodKey, ClosedPeriod]
) -> dict[PeriodKey, ClosedPeriod]:
    """Those that can still be rated, since none of their events has been deleted."""
    deleted = deletions.of_periods(tx, (period.terms for period in found.values()))
    return {key: period for key, period in found.items() if not deleted.seals(period.terms)}


def load_touched(
    tx: Connection, touched: Mapping[str, Collection[tuple[int, int]]], sealed_too: bool = False
) -> dict[PeriodKey, ClosedPeriod]:
    """The periods that overlap any of their customer's times, or that carry a level in from one."""
    found = {}
    for customer, times in touched.items():
        since = from_micros(min(first for first, _ in times))
        later = select(periods).where(periods.c.customer == customer, periods.c.ends_at > since)
        for row in tx.execute(later):
            if is_touched(Span(row.starts_at, row.ends_at), row.carries, times):
                period = _with_cards(tx, checked.body_of(periods, row, ClosedPeriod))
                found[period.key] = period
    return found if sealed_too else unsealed(tx, found)


def is_touched(period: Span, carries: bool, times: Iterable[tuple[int, int]]) -> bool:
    start, end = to_micros(period.start), to_micros(period.end)
    return any(first < end and (carries or start <= last) for first, last in times)


def bounds_of(view: View, closed: Sequence[ClosedPeriod]) -> list[Bounds]:
    bounded = [period.terms for period in closed if period.age_cut is not None or period.waivers]
    moves = changes.moves(view, {name for terms in bounded for name in terms.customers})
    siblings = defaultdict(list)
    if moves:
        with view.database.read() as tx:
            payers = {terms.customer for terms in bounded if moves.keys() & terms.customers}
            for period in load(tx, customers=payers).values():
                siblings[period.subscription_id].append(period)

    def bounds(period: ClosedPeriod) -> Bounds:
        theirs = (move for name in period.terms.customers for move in moves.get(name, ()))
        moved = [move for move in theirs if _enters(move, period.terms)]
        billable = _billable_before(moved, siblings[period.subscription_id])
        seqs = (tuple(move.seq for move in some) for some in (moved, billable))
        return Bounds(period.age_cut, period.waivers, *seqs)

    return [bounds(period) for period in closed]


def _enters(move: Move, terms: Terms) -> bool:
    first, now = from_micros(move.first_at), from_micros(move.occurred_at)
    if terms.period.holds(now):
        return not terms.period.holds(first)
    return terms.carries_over and now < terms.period.start and first >= terms.period.end


def _billable_before(moves: Sequence[Move], closed: Sequence[ClosedPeriod]) -> list[Move]:
    """Those whose event was billable at its first time, given its subscription's closed periods."""
    begun = min((to_micros(period.terms.period.start) for period in closed), default=None)
    left = [move for move in moves if begun is not None and begun <= move.first_at]
    for period in closed if left else ():
        span = period.terms.period
        origins = {move.origin for move in left if span.holds(from_micros(move.first_at))}
        barred = origins - billable_among(origins, Bounds(period.age_cut, period.waivers))
        left = [move for move in left if move.origin not in barred]
    return left
