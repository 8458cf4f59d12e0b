"""Current quantities and spend."""

from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from itertools import chain

from msgspec import Struct

from meterbook.accounts import account_store
from meterbook.accounts.terms import Terms
from meterbook.catalog.model import Meter
from meterbook.core.errors import Fields, Refused
from meterbook.core.instants import When, instant_of
from meterbook.core.periods import Span
from meterbook.events.known import check_known
from meterbook.events.store.chain import Log
from meterbook.invoicing.snapshot import Snapshot
from meterbook.metering.billability import Bounds
from meterbook.metering.live import measure_live
from meterbook.metering.queries import UsageQuery
from meterbook.rating.lines import DimensionUse, Line, total_of
from meterbook.rating.period import Rating, rate
from meterbook.rating.shares import as_seen_by
from meterbook.rating.usage import MeterUsage, Usage, by_dimensions


class MeterUse(Struct, frozen=True):
    meter: str
    quantity: Decimal
    events: int
    unreadable: int
    breakdown: Sequence[DimensionUse]


class PeriodUse(Struct, frozen=True, kw_only=True):
    customer: str
    period_start: datetime
    period_end: datetime
    period: str | None = None
    meters: Sequence[MeterUse]
    # For an open period: what its invoice would come to before tax, with no more usage.
    currency: str | None = None
    spend: Decimal | None = None
    lines: Sequence[Line] = ()
    unpriced: Sequence[str] = ()  # meters with usage that `spend` leaves out
    parent: str | None = None  # who pays, if this is a child's part of their period


def usage(
    log: Log, customer: str | Collection[str] | None, start: When | None, end: When | None
) -> list[PeriodUse]:
    if end and not start:
        raise Refused(Fields("to"), " needs ", Fields("from"))
    only = [customer] if isinstance(customer, str) else customer
    if isinstance(customer, str):
        check_known(log, customer)
    return _between(log, only, start, end) if start else in_open_periods(log, only)


def in_open_periods(log: Log, only: Collection[str] | None) -> list[PeriodUse]:
    """A child who is asked for by name has their part of their parent's periods."""
    with log.database.read() as tx:
        parents = account_store.parents_by_child(tx, only or ())
    snapshot = Snapshot.take(log, only and {*only, *chain(*parents.values())})
    found = [
        _period_use(terms, usage, rating, None if name == terms.customer else name)
        for terms, usage, rating in _open_ratings(snapshot)
        for name in (terms.customers[:1] if only is None else terms.customers)
        if only is None or name in only
    ]
    return sorted(
        found, key=lambda period: (period.customer, period.period_start, period.period_end)
    )


def _period_use(terms: Terms, usage: Usage, rating: Rating, child: str | None) -> PeriodUse:
    lines, unpriced = rating.lines, list(rating.unpriced)
    if child:
        lines = as_seen_by(child, lines)
        unpriced = [
            name for name in unpriced if child in usage[name].by_child(rating.unpriced[name])
        ]
    return PeriodUse(
        customer=child or terms.customer,
        parent=terms.customer if child else None,
        period_start=terms.period.start,
        period_end=terms.period.end,
        period=terms.label,
        meters=[
            _use(name, meter, usage[name], terms.whole_period, child)
            for name, meter in terms.meters.items()
        ],
        currency=terms.currency.code,
        spend=terms.currency.round(total_of(lines)),
        lines=lines,
        unpriced=unpriced,
    )


def _open_ratings(snapshot: Snapshot) -> Iterator[tuple[Terms, Usage, Rating]]:
    """From the rollups."""
    periods = [terms for _, terms in snapshot.begun_periods()]
    queries = [
        UsageQuery.over(terms, [span for _, span in terms.steps], terms.meters, Bounds())
        for terms in periods
    ]
    for number, usage in measure_live(snapshot.view.database, queries):
        yield periods[number], usage, rate(periods[number], usage)


def _between(
    log: Log, only: Collection[str] | None, start: When, end: When | None
) -> list[PeriodUse]:
    """Every meter's quantity over any span, for each customer with events. There is no spend."""
    snapshot = Snapshot.take(log, only)
    queries = []
    for name in sorted(snapshot.view.streams() if only is None else only):
        zone = (
            snapshot.stored_accounts[name].customer.zone
            if name in snapshot.stored_accounts
            else UTC
        )
        span = Span(instant_of(start, zone), instant_of(end, zone) if end else snapshot.now)
        if span.start >= span.end:
            raise Refused(
                Fields("from"),
                " must be before ",
                Fields("to"),
                ", which is the present by default",
            )
        queries.append(UsageQuery(name, [span], snapshot.catalog.meters))
    found = []
    for number, usage in measure_live(log.database, queries):
        query, (span,) = queries[number], queries[number].slices
        meters = [_use(name, meter, usage[name], span) for name, meter in query.meters.items()]
        found.append(
            PeriodUse(
                customer=query.customer, period_start=span.start, period_end=span.end, meters=meters
            )
        )
    return found


def _use(
    name: str, meter: Meter, usage: MeterUsage, whole: Span, child: str | None = None
) -> MeterUse:
    own = usage.by_child(usage.tallies).get(child, []) if child else list(usage.tallies)
    breakdown = [
        DimensionUse(meter.named(dimensions), usage.quantity(cells, whole.micros))
        for dimensions, cells in by_dimensions(own, range(len(meter.dimensions))).items()
        if dimensions
    ]
    unreadable = 0 if child else usage.unreadable
    return MeterUse(
        name, usage.quantity(own, whole.micros), usage.events(own), unreadable, breakdown
    )
