"""`simulate grace`: the real arrivals, replayed under other windows and other ways of closing."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts.terms import Terms, calendar_of, reported_periods
from meterbook.core.decimals import ZERO, minus
from meterbook.core.errors import Refused
from meterbook.core.instants import (
    MICROSECOND,
    format_duration,
    from_micros,
    parse_duration,
    to_micros,
)
from meterbook.core.money import Currency
from meterbook.core.runtime.duckdb_sessions import duckdb_session, table_of
from meterbook.events import deletions
from meterbook.events.store import changes
from meterbook.events.store.chain import Log
from meterbook.events.store.scope import Scope
from meterbook.events.store.view import View
from meterbook.invoicing import closed_periods
from meterbook.invoicing.closed_periods import ClosedPeriod
from meterbook.invoicing.documents.inputs import RatedPeriod
from meterbook.invoicing.late_usage import rerating
from meterbook.invoicing.snapshot import Snapshot
from meterbook.metering.billability import Bounds
from meterbook.metering.measure import measure
from meterbook.metering.queries import UsageQuery
from meterbook.monitoring.lateness.arrivals import in_log, load_arrivals
from meterbook.monitoring.lateness.history import History
from meterbook.monitoring.lateness.spread import seconds
from meterbook.rating.period import rate

Strategy = Literal["next_invoice", "amendment", "discard", "clock", "wait"]
STRATEGIES = {
    "next_invoice": "adjust on the next invoice",
    "amendment": "amend",
    "discard": "discard late usage",
    "clock": "close by the clock, and discard",
    "wait": "wait for everything",
}

# A number for a subscription, and one of its periods.
_Period = tuple[int, Terms]


class Outcome(Struct, frozen=True, kw_only=True):
    grace: str | None
    strategy: Strategy
    invoices: int
    # From a period's end to its invoice.
    mean_delay_seconds: Decimal
    max_delay_seconds: Decimal
    corrections: int
    holds: int
    # By currency, before tax: what the invoices are off by for good. Negative is overbilled.
    lost: dict[str, Decimal]


def simulate_grace(log: Log, windows: Sequence[str]) -> list[Outcome]:
    try:
        graces = sorted(set(map(parse_duration, windows or ("1h", "6h", "24h"))))
    except ValueError as error:
        raise Refused(str(error)) from None
    snapshot = Snapshot.take(log)
    if not (history := History(snapshot)).has_sources:
        raise Refused(
            "no event came by a source, so there are no arrivals to replay;"
            " for files with ingested_at, make books with `bill --keep`"
        )
    # Every row is about the same periods: those that would have closed under every window.
    periods = [
        period for period in _periods(snapshot) if history.passed(period[1].period.end + graces[-1])
    ]
    if not periods:
        raise Refused(
            f"the watermark has not yet passed any period's end by {format_duration(graces[-1])}"
        )
    simulation = _Simulation(snapshot, history, periods)
    outcomes: list[Outcome] = []
    for grace in graces:
        ends = [terms.period.end + grace for _, terms in periods]
        times = [history.passed(end) or end for end in ends]
        strategies: list[Strategy] = ["next_invoice", "amendment", "discard"]
        outcomes += (simulation.outcome(grace, strategy, times) for strategy in strategies)
        outcomes.append(simulation.outcome(grace, "clock", ends))
    return [*outcomes, simulation.outcome(None, "wait", _last_arrivals(snapshot, periods))]


def _periods(snapshot: Snapshot) -> Iterator[_Period]:
    with snapshot.view.database.read() as tx:
        closed = [(period.subscription_id, period.terms) for period in closed_periods.each(tx)]
        deleted = deletions.load(tx)
    yield from (period for period in closed if not deleted.seals(period[1]))
    accounts = snapshot.accounts(snapshot.now)
    for place, account in enumerate(accounts.values(), 1):
        for subscription in account.subscriptions:
            for terms in reported_periods(
                snapshot.catalog, account.customer, subscription, snapshot.now
            ):
                yield subscription.id or -place, terms


def _after_ends(snapshot: Snapshot) -> Iterator[tuple[int, datetime]]:
    """Where each period would have ended after a subscription did: they count for the age bound."""
    for account in snapshot.stored_accounts.values():
        for subscription in account.subscriptions:
            if subscription.id and subscription.end:
                calendar = calendar_of(snapshot.catalog, account.customer, subscription)
                period = calendar.period_at(subscription.end - MICROSECOND)
                while (period := calendar.period_at(period.end)).end <= snapshot.now:
                    yield subscription.id, period.end


def _last_arrivals(snapshot: Snapshot, periods: Sequence[_Period]) -> list[datetime]:
    numbered = (
        (place, name, to_micros(terms.period.start), to_micros(terms.period.end))
        for place, (_, terms) in enumerate(periods)
        for name in terms.customers
    )
    with duckdb_session() as session:
        load_arrivals(session, in_log(snapshot.view, Scope()))
        session.register("periods", table_of(numbered, "place", "owner", "lo", "hi"))
        found = session.execute("""
            SELECT greatest(max(ingested_at), any_value(hi)) FROM periods LEFT JOIN arrivals
                ON customer = owner AND lo <= occurred_at AND occurred_at < hi AND NOT backfill
            GROUP BY place ORDER BY place""").fetchall()
    return [from_micros(row[0]) for row in found]


class _Simulation:
    """Closes periods in memory, at the cuts that the real log had at each time."""

    def __init__(self, snapshot: Snapshot, history: History, periods: Sequence[_Period]) -> None:
        self._snapshot, self._history, self._periods = snapshot, history, periods
        measured = measure(snapshot.view, [UsageQuery.of(terms) for _, terms in periods])
        self._punctual = [
            rate(terms, measurement.usage).amount
            for (_, terms), measurement in zip(periods, measured, strict=True)
        ]
        self._first: dict[tuple[int, int], RatedPeriod] = {}
        self._corrections = self._holds = 0

    def outcome(
        self, grace: timedelta | None, strategy: Strategy, times: Sequence[datetime]
    ) -> Outcome:
        self._corrections = self._holds = 0
        billed = (
            self._punctual
            if strategy == "wait"
            else self._billed(grace or timedelta(), strategy, times)
        )
        lost: dict[Currency, list[Decimal]] = defaultdict(list)
        for (_, terms), right, amount in zip(self._periods, self._punctual, billed, strict=True):
            lost[terms.currency].append(minus(right, amount))
        delays = [
            (at - terms.period.end) // MICROSECOND
            for at, (_, terms) in zip(times, self._periods, strict=True)
        ]
        return Outcome(
            grace=None if grace is None else format_duration(grace),
            strategy=strategy,
            invoices=len(delays),
            mean_delay_seconds=seconds(sum(delays) // len(delays)),
            max_delay_seconds=seconds(max(delays)),
            corrections=self._corrections,
            holds=self._holds,
            lost={currency.code: currency.total(amounts) for currency, amounts in lost.items()},
        )

    def _billed(
        self, grace: timedelta, strategy: Strategy, times: Sequence[datetime]
    ) -> list[Decimal]:
        runs: dict[datetime, list[int]] = defaultdict(list)
        for place, time in enumerate(times):
            runs[time].append(place)
        after_end = defaultdict(list)
        for subscription_id, end in _after_ends(self._snapshot):
            if passed := self._history.passed(end + grace):
                after_end[passed].append(subscription_id)
        now, first = self._snapshot.now, min(times)
        daily = (first + timedelta(days=n) for n in range((now - first).days + 1))
        state: dict[int, ClosedPeriod] = {}
        for time in sorted({*runs, *after_end, now, *(daily if strategy == "amendment" else ())}):
            view = View(self._snapshot.view.database, self._history.cut_at(time))
            closing = Counter(self._periods[place][0] for place in runs[time])
            closing.update(after_end[time])
            if strategy in ("next_invoice", "amendment"):
                # At the last, what is still due is counted as if the next invoice had come.
                everyone = strategy == "amendment" or time == now
                self._adjust(
                    view,
                    state,
                    [
                        n
                        for n, period in state.items()
                        if everyone or period.subscription_id in closing
                    ],
                )
                state = {
                    n: period.aged(closing[period.subscription_id], view.cut)
                    for n, period in state.items()
                }
            state |= self._closed(view, runs[time])
        return [state[place].billed_amount for place in range(len(times))]

    def _closed(self, view: View, places: Sequence[int]) -> dict[int, ClosedPeriod]:
        new = [place for place in places if (place, view.cut) not in self._first]
        for place, measurement in zip(
            new, measure(view, [UsageQuery.of(self._periods[n][1]) for n in new]), strict=True
        ):
            terms = self._periods[place][1]
            self._first[place, view.cut] = RatedPeriod.of(
                terms, Bounds(), measurement, rate(terms, measurement.usage)
            )
        return {
            n: ClosedPeriod.first(self._periods[n][0], "", self._first[n, view.cut], view.cut)
            for n in places
        }

    def _adjust(self, view: View, state: dict[int, ClosedPeriod], places: Sequence[int]) -> None:
        """Post what is due. A hold is counted, and then taken as approved."""
        watches: dict[str, changes.Watch] = {}
        for old in sorted((state[n] for n in places), key=lambda period: period.terms.period.end):
            for name in old.terms.customers:
                after = (
                    min(old.settled_cut, watches[name].after)
                    if name in watches
                    else old.settled_cut
                )
                watches[name] = changes.Watch(after, to_micros(old.terms.period.end))
        touched = changes.touched(view, watches)
        stale = [
            n
            for n in places
            if closed_periods.is_touched(
                state[n].terms.period,
                state[n].terms.carries_over,
                [times for name in state[n].terms.customers for times in touched.get(name, ())],
            )
        ]
        queries = [UsageQuery.of(state[n].terms, Bounds(state[n].age_cut)) for n in stale]
        for place, late in zip(
            stale,
            rerating.reratings([state[n] for n in stale], queries, measure(view, queries)),
            strict=True,
        ):
            if late.due:
                self._corrections += 1
                self._holds += late.held
                state[place] = (
                    replace(late.posted(view.cut), unreviewed=ZERO)
                    if late.held
                    else late.posted(view.cut)
                )
        state |= {n: replace(state[n], settled_cut=view.cut) for n in places}
