"""The lateness report: how late usage comes, what that has cost, and the grace that would suit."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from datetime import timedelta
from decimal import Decimal
from math import ceil

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import asdict, replace

from meterbook.accounts.terms import slices_of
from meterbook.catalog.model import Plan, Policy
from meterbook.core.decimals import ZERO
from meterbook.core.errors import Refused
from meterbook.core.instants import (
    MICROSECOND,
    Clock,
    When,
    format_duration,
    instant_of,
    parse_duration,
    to_micros,
)
from meterbook.core.periods import Span, usual_length
from meterbook.core.runtime.duckdb_sessions import duckdb_session
from meterbook.events.known import check_known
from meterbook.events.store.chain import Log
from meterbook.events.store.scope import ALWAYS, Scope
from meterbook.ingest.files.input_files import FilePath
from meterbook.ingest.files.reading import Reader
from meterbook.ingest.files.spool import ImportSpool
from meterbook.ingest.options import FileOptions, Wanted, no_progress
from meterbook.invoicing.snapshot import Snapshot
from meterbook.monitoring.lateness.arrivals import ARRIVALS, in_log, load_arrivals, sampling
from meterbook.monitoring.lateness.costs import PeriodCost, costs
from meterbook.monitoring.lateness.spread import Bin, Spread, histogram, in_words, seconds, spreads

_MARGIN = 2  # times p99
_NEEDLESS = 4  # times the recommendation
_WINDOWS = [parse_duration(text) for text in ("5m", "15m", "30m", "1h", "2h", "3h", "6h", "12h")]
_TOO_LONG_TO_WAIT = timedelta(days=3)
_LIVE = "path = 'live'"


class Lateness(Spread, frozen=True, kw_only=True):
    """The figures at the top are for events that came by a source, and not in a backfill."""

    histogram: Sequence[Bin]
    by_source: Sequence[Spread]
    by_customer: Sequence[Spread]
    by_period: Sequence[Spread]  # by the month of the event, in UTC
    by_day: Sequence[Spread]  # by the day of arrival, in UTC; the last 90 that had any
    apart: Sequence[Spread]  # backfills, and files with no source
    grace_seconds: Decimal
    recommended_grace: str | None
    age_bound_seconds: Decimal  # about how late an event can be and still be billed
    warnings: Sequence[str]
    periods: Sequence[PeriodCost]
    one_in: int = 1  # above 1, the counts and the lateness are of a sample of a large stream
    months: Sequence[PeriodCost] = ()  # `periods`, by the month in which each begins


def lateness(
    log: Log, customer: str | None, start: When | None, end: When | None, source: str | None = None
) -> Lateness:
    """The costs are those of all sources, since a period's amount has no part for each."""
    snapshot = Snapshot.take(log, None if customer is None else [customer])
    times = [
        to_micros(instant_of(time)) if time else edge
        for time, edge in zip((start, end), ALWAYS, strict=True)
    ]
    scope = Scope(
        {customer: (times[0], times[1])} if customer else None, during=(times[0], times[1])
    )
    within = (pc.field("occurred_at") >= times[0]) & (pc.field("occurred_at") < times[1])
    if customer:
        check_known(log, customer)
    if source:
        within &= pc.field("source") == source
    periods, months = costs(snapshot, range(*times), customer)
    report = _report(
        (events.filter(within) for events in in_log(snapshot.view, scope)),
        _plans_in_use(snapshot, customer),
    )
    report = replace(report, periods=periods, months=months)
    if (one_in := sampling(snapshot.view, scope)) == 1:
        return report
    sampled = (
        f"The counts and the lateness are of one event in {one_in:,}. One customer's are exact."
    )
    return replace(report, one_in=one_in, warnings=[*report.warnings, sampled])


def _plans_in_use(snapshot: Snapshot, customer: str | None) -> list[Plan]:
    catalog, now = snapshot.catalog, Span.at(snapshot.now)
    plans = {
        plan.name: plan
        for account in snapshot.stored_accounts.values()
        for subscription in account.subscriptions
        if not subscription.finished
        and (plan := slices_of(catalog, account.customer, subscription, now)[0].plan)
    }
    if catalog.default_subscription and not (customer and plans):
        plans[catalog.default_subscription.plan] = catalog.plans[catalog.default_subscription.plan]
    return list((plans or catalog.plans).values())


def lateness_of_files(paths: Sequence[FilePath], options: FileOptions, clock: Clock) -> Lateness:
    """From the files' own `ingested_at` and `source` fields, with no books."""

    def claimed(spool: ImportSpool) -> Iterator[pa.Table]:
        reader = Reader(spool, options, Wanted, to_micros(clock()), no_progress, replay=True)
        for import_file in map(reader.file, paths):
            if not import_file.has_arrivals:
                raise Refused(
                    f"{import_file.name} has no ingested_at; use --map ingested_at=COLUMN"
                )
            for chunk in import_file.chunks():
                events = chunk.events.filter(pc.is_valid(chunk.events["ingested_at"]))
                source, backfill = (
                    pc.fill_null(events["source"], "files"),
                    pa.repeat(False, len(events)),
                )
                columns = [
                    events["row"],
                    events["customer"],
                    source,
                    backfill,
                    events["occurred_at"],
                    events["ingested_at"],
                ]
                yield pa.table(columns, schema=ARRIVALS)

    with closing(ImportSpool()) as spool:
        return _report(claimed(spool), [])


def _report(arrivals: Iterable[pa.Table], plans: Sequence[Plan]) -> Lateness:
    with duckdb_session() as session:
        load_arrivals(session, arrivals)
        (overall,) = spreads(session, "path", _LIVE) or [Spread(name="live")]
        month = "strftime(make_timestamp(occurred_at), '%Y-%m')"
        day = "CAST(CAST(make_timestamp(ingested_at) AS DATE) AS VARCHAR)"
        groups = [spreads(session, name, _LIVE) for name in ("source", "customer", month, day)]
        bins, apart = histogram(session, _LIVE), spreads(session, "path", f"NOT {_LIVE}")
    # Where plans differ, the strictest is the one that lateness hurts first.
    policies = [(plan.policy, plan.interval) for plan in plans] or [(Policy(), "month")]
    grace = min(policy.grace for policy, _ in policies)
    bound = min(
        policy.grace + policy.max_age_periods * usual_length(interval)
        for policy, interval in policies
    )
    advised = None if overall.p99_seconds is None else _recommended(overall.p99_seconds)
    return Lateness(
        **asdict(overall),
        histogram=bins,
        by_source=groups[0],
        by_customer=groups[1],
        by_period=groups[2],
        by_day=groups[3][-90:],
        apart=apart,
        grace_seconds=seconds(grace // MICROSECOND),
        recommended_grace=format_duration(advised) if advised else None,
        age_bound_seconds=seconds(bound // MICROSECOND),
        warnings=list(_warnings(overall, grace, bound, advised)) if advised and plans else [],
        periods=(),
    )


def _recommended(p99: Decimal) -> timedelta:
    wanted = _MARGIN * timedelta(seconds=ceil(p99))
    return next(
        (window for window in _WINDOWS if window >= wanted),
        timedelta(days=-(-wanted // timedelta(days=1))),
    )


def _warnings(
    overall: Spread, grace: timedelta, bound: timedelta, advised: timedelta
) -> Iterator[str]:
    shown = format_duration(grace)
    if (overall.p95_seconds or ZERO) > seconds(grace // MICROSECOND):
        yield f"The grace of {shown} is below p95: over 5% of events come later than it."
    elif grace > _NEEDLESS * advised and grace > timedelta(hours=1):
        yield f"The grace of {shown} is needlessly long: it delays invoices for almost no events."
    if advised > _TOO_LONG_TO_WAIT:
        yield "Covering p99 would hold invoices for days: better to leave the tail to adjustments."
    if (overall.max_seconds or ZERO) > seconds(bound // MICROSECOND):
        yield f"An event came {in_words(overall.max_seconds)} late, which is past the age bound."
