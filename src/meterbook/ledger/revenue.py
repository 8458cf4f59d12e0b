"""Revenue by the month of the usage."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from heapq import heappop, heappush

from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts.terms import Terms, elapsed_terms
from meterbook.core.decimals import ZERO, minus, negated, summed, total
from meterbook.core.errors import Fields, Refused
from meterbook.core.instants import MICROSECOND, When, instant_of
from meterbook.core.money import Currency
from meterbook.core.periods import month_after, month_of
from meterbook.core.tax import Tax, apportioned, included_in
from meterbook.credits import grants
from meterbook.credits.projection import OpenPeriod, UnbilledPeriod, as_agreed, project
from meterbook.credits.wallet import Allocation, Charge, Wallet
from meterbook.events.store.chain import Log
from meterbook.invoicing import closed_periods
from meterbook.invoicing.closed_periods import ClosedPeriod
from meterbook.invoicing.late_usage import rerating
from meterbook.invoicing.seats import with_seats
from meterbook.invoicing.snapshot import Snapshot
from meterbook.ledger import journal, releases
from meterbook.ledger.grant_moves import given_away, overage
from meterbook.ledger.journal import Posting
from meterbook.ledger.locks import Accrual, Locks, load_locks
from meterbook.metering.measure import measure
from meterbook.metering.queries import UsageQuery
from meterbook.rating.months import Months, added, spread
from meterbook.rating.period import rate
from meterbook.rating.tax_categories import with_standard
from meterbook.storage.schema import entries, periods


class MonthRevenue(Struct, frozen=True, kw_only=True):
    """All before tax."""

    month: str
    currency: str
    recognized: Decimal  # invoiced at any time, for this month's usage; with its catch-ups
    catch_ups: dict[str, Decimal]  # the part of that which is for each locked month
    accrued: Decimal  # earned in periods that are open, or due as an adjustment
    invoiced: Decimal  # on documents issued in this month, in UTC
    deferred: Decimal  # at its end: prepaid money and fees in advance that have not been earned
    locked: bool


class _Sums(Struct):
    recognized: list[Decimal] = []
    catch_ups: dict[str, list[Decimal]] = {}
    accrued: list[Decimal] = []
    invoiced: list[Decimal] = []
    deferred: list[Decimal] = []  # the changes


def revenue(log: Log, as_of: When | None) -> list[MonthRevenue]:
    if as_of and instant_of(as_of) > log.now():
        raise Refused(Fields("as_of"), " must not be in the future")
    snapshot = Snapshot.as_of(log, instant_of(as_of)) if as_of else Snapshot.take(log)
    earlier = _closed_periods(snapshot, every=bool(as_of))
    sums: dict[tuple[str, str], _Sums] = defaultdict(_Sums)
    billed: dict[closed_periods.PeriodKey, Months] = {period.key: {} for period in earlier}
    with log.database.read() as tx:
        locks = Locks(load_locks(tx), snapshot.head.seq)
        fees = list[Posting]()
        credited = entries.c.account.in_(["revenue", "deferred"])
        for entry in journal.booked(tx, credited, entries.c.booked_at <= snapshot.now):
            amount, usage_month = minus(ZERO, entry.amount), entry.usage_month or ""
            booked = sums[month_of(entry.booked_at, UTC), entry.currency]
            booked.invoiced += [amount] * (entry.origin != "carried_over")
            fees += [entry] * releases.is_about_a_fee(entry)
            if entry.account == "deferred":
                booked.deferred += [amount] * (not releases.is_about_a_fee(entry))
                continue
            row = sums[entry.month or "", entry.currency]
            row.recognized.append(amount)
            if entry.month != usage_month:
                row.catch_ups.setdefault(usage_month, []).append(amount)
            months = billed.get((entry.subscription_id, entry.period_start))
            if months is not None and entry.origin == "rating":
                months[usage_month] = total([amount], months.get(usage_month, ZERO))
    for month, currency, amount in _deferred_fees(snapshot, fees, locks):
        sums[month, currency].deferred.append(amount)
    for currency, months in _due(snapshot, earlier, billed):
        for month, amount in months.items():
            sums[locks.recognizing(month), currency].accrued.append(amount)
    for accrual in (*_still_accrued(snapshot, locks), *unlocked_accruals(snapshot, locks)):
        sums[accrual.month, accrual.currency].accrued.append(accrual.amount)
    found, deferred = [], dict[str, Decimal]()
    waiting, present = sorted(sums), month_of(snapshot.now - MICROSECOND, UTC)
    while waiting:
        month, code = heappop(waiting)
        deferred[code] = total(sums[month, code].deferred, deferred.get(code, ZERO))
        found.append(_row(month, code, sums[month, code], deferred[code], locks.through))
        # A balance that stands still is on the next month's balance sheet too.
        if deferred[code] and month < present and (later := (month_after(month), code)) not in sums:
            heappush(waiting, later)
    return found


def _deferred_fees(
    snapshot: Snapshot, booked: Sequence[Posting], locks: Locks
) -> Iterator[tuple[str, str, Decimal]]:
    """The changes in deferred fees, each with its month and currency.

    A fee leaves in the month that earns it, whenever a close comes to book that.
    """
    held = releases.deferrals(booked)
    for entry in (entry for entry in booked if entry.account == "deferred"):
        month = entry.month or month_of(entry.booked_at, UTC)
        if not entry.month and entry.booked_at >= entry.period_end:
            zone = snapshot.stored_account(entry.customer).customer.zone
            month = month_of(entry.period_end - MICROSECOND, zone)
        first = held[entry.subscription_id, entry.period_start].first_month
        month = max(month, first, min(locks.releasing_from, month_of(entry.booked_at, UTC)))
        yield month, entry.currency, minus(ZERO, entry.amount)
    running = [
        (deferral, elapsed[0])
        for account in (snapshot.stored_accounts.values() if held else ())
        for subscription in account.subscriptions
        if (deferral := held.get((subscription.key, subscription.open_span.start)))
        and (elapsed := elapsed_terms(snapshot.catalog, account, subscription, snapshot.now))
    ]
    ahead = with_seats(snapshot.view, [terms for _, terms in running])
    for (deferral, terms), fees in zip(running, ahead, strict=True):
        for month, amount in deferral.due(fees).items() if fees else ():
            month = max(month, deferral.first_month, locks.releasing_from)
            yield month, terms.currency.code, minus(ZERO, amount)


def _still_accrued(snapshot: Snapshot, locks: Locks) -> Iterator[Accrual]:
    """A locked month keeps what it had accrued, until the period is invoiced."""
    return (accrual for accrual in locks.accruals if not _is_invoiced(accrual, snapshot))


def _is_invoiced(accrual: Accrual, snapshot: Snapshot) -> bool:
    return any(
        accrual.subscription_id in (subscription.id, None)
        and subscription.start <= accrual.period_start < subscription.progress.closed_through
        for subscription in snapshot.stored_account(accrual.customer).subscriptions
        if subscription.progress
    )


def _row(month: str, code: str, sums: _Sums, deferred: Decimal, locked: str) -> MonthRevenue:
    add = Currency.of(code).total
    return MonthRevenue(
        month=month,
        currency=code,
        recognized=add(sums.recognized),
        catch_ups={month: add(its) for month, its in sorted(sums.catch_ups.items()) if add(its)},
        accrued=add(sums.accrued),
        invoiced=add(sums.invoiced),
        deferred=add([deferred]),
        locked=month <= locked,
    )


def _closed_periods(snapshot: Snapshot, every: bool) -> list[ClosedPeriod]:
    """The closed periods that may have something due, as they stood at the snapshot."""
    through: dict[int | None, datetime] = {
        subscription.id: subscription.progress.closed_through
        for account in snapshot.stored_accounts.values()
        for subscription in account.subscriptions
        if subscription.progress
    }
    found = {} if every else snapshot.touched_periods()
    with snapshot.view.database.read() as tx:
        found |= closed_periods.load(tx) if every else closed_periods.load(tx, periods.c.pending)
        unsealed = closed_periods.unsealed(tx, found)
    return [
        period.as_at(snapshot.head.seq)
        for period in found.values()
        if period.subscription_id in through
        and (period.key in unsealed or period.settled_cut > snapshot.head.seq)
        and period.terms.period.end <= through[period.subscription_id]
    ]


def _due(
    snapshot: Snapshot,
    earlier: Sequence[ClosedPeriod],
    billed: dict[closed_periods.PeriodKey, Months],
) -> Iterator[tuple[str, Months]]:
    for late in rerating.rerate(snapshot.view, earlier):
        before = billed[late.period.key]
        if late.rating.amount != total(before.values()):
            terms, months = late.period.terms, added(before, late.rated_period().months)
            yield terms.currency.code, months
            due = Charge.of(0, terms, late.period.as_billed, late.rated).by_category.values()
            unpaid = [(minus(its.after, its.before), its.tax) for its in due]
            yield terms.currency.code, negated(_included_tax(terms.currency, unpaid, months))


def _included_tax(
    currency: Currency, unpaid: Iterable[tuple[Decimal, Tax]], over: Months
) -> Months:
    tax = total(map(included_in, apportioned(currency, dict(enumerate(unpaid))).values()))
    weights = {month: amount.copy_abs() for month, amount in over.items()}
    return spread(tax, weights, currency) if tax and over else {}


def unlocked_accruals(snapshot: Snapshot, locks: Locks) -> list[Accrual]:
    """Any change in a locked month since its lock is in the first month that is not locked."""
    kept = _still_accrued(snapshot, locks)
    every = *_open_accruals(snapshot), *(replace(n, amount=minus(ZERO, n.amount)) for n in kept)
    sums = defaultdict[Accrual, list[Decimal]](list)
    for its in every:
        sums[replace(its, month=locks.recognizing(its.month), amount=ZERO)].append(its.amount)
    return [replace(its, amount=total(amounts)) for its, amounts in sums.items()]


def _open_accruals(snapshot: Snapshot) -> list[Accrual]:
    """What each open period has earned so far, by month, less fees released or never paid."""
    view, catalog, now = snapshot.view, snapshot.catalog, snapshot.now
    running = [
        (subscription, terms)
        for account in snapshot.accounts(now).values()
        for subscription in account.subscriptions
        for terms in elapsed_terms(catalog, account, subscription, now)
    ]
    with view.database.read() as tx:
        limits = grants.Limits(tx, catalog, snapshot.stored_accounts)
        held = releases.deferrals(
            journal.booked(tx, entries.c.origin != "rating", entries.c.booked_at <= now)
        )
    running = [(own, limits.with_scopes(_taxed(snapshot, terms))) for own, terms in running]
    queries = [UsageQuery.of(terms, boundaries=limits.boundaries(terms)) for _, terms in running]
    so_far = [
        UnbilledPeriod.of(
            OpenPeriod(subscription.key, terms),
            measured.usage,
            measured.finer,
            rate(terms, measured.usage),
            query.boundaries,
        )
        for (subscription, terms), query, measured in zip(
            running, queries, measure(view, queries), strict=True
        )
    ]
    ahead, by_grants = (
        with_seats(view, [terms for _, terms in running]),
        _not_earned(snapshot, so_far, held),
    )
    return [
        Accrual(
            terms.customer, subscription.id, terms.period.start, terms.currency.code, month, amount
        )
        for (subscription, terms), period, fees in zip(running, so_far, ahead, strict=True)
        for month, amount in added(
            held[subscription.key, terms.period.start].not_accruing(fees),
            added(by_grants[terms.customer, subscription.key, terms.period.start], period.months),
        ).items()
    ]


def _taxed(snapshot: Snapshot, terms: Terms) -> Terms:
    if not terms.prices_include_tax:
        return terms
    return snapshot.taxes.on(terms, snapshot.stored_account(terms.customer).customer)


def _not_earned(
    snapshot: Snapshot,
    so_far: Sequence[UnbilledPeriod],
    held: Mapping[closed_periods.PeriodKey, releases.Deferral],
) -> dict[tuple[str, int, datetime], Months]:
    """Of each period: what credit pays beyond its cost, less overage; and the tax in the rest."""
    since = min((period.terms.period.start for period in so_far), default=snapshot.now)
    with snapshot.view.database.read() as tx:
        wallets = as_agreed(tx, snapshot, since)
    found: dict[tuple[str, int, datetime], Months] = defaultdict(dict)
    for (customer, code), after in project(wallets, so_far, snapshot.now).items():
        # Fees in advance have their own account of this.
        usage = tuple(allocation for allocation in after.allocations if not allocation.charge.plan)
        sides = Wallet((), ()), replace(after, allocations=usage), Currency.of(code)
        for move in (*given_away(*sides), *overage(*sides)):
            months = found[customer, move.subscription_id, move.period.start]
            months[move.month] = minus(months.get(move.month, ZERO), move.amount)
    for period in (period for period in so_far if period.terms.prices_include_tax):
        terms, key = period.terms, (period.subscription_id, period.terms.period.start)
        known = {its.charge.key: its for its in wallets.allocations_of(grants.holder_of(terms))}
        charges = (its for its in period.charges if not (its.plan and held[key].billed))
        unpaid = [part for its in charges for part in _unpaid(its, known.get(its.key))]
        tax = _included_tax(terms.currency, unpaid, period.months)
        found[terms.customer, *key] = summed(found[terms.customer, *key], tax)
    return found


def _unpaid(charge: Charge, allocation: Allocation | None) -> Iterator[tuple[Decimal, Tax]]:
    yield from ((its.after, its.tax) for its in charge.by_category.values())
    if not allocation:
        return
    for grant in allocation.drawn:
        paid = with_standard(allocation.paid_by(grant), allocation.paid_categories.get(grant, {}))
        for category, amount in paid.items():
            yield minus(ZERO, amount), charge.by_category[category].tax
