"""Usage that no period of any subscription will bill."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from meterbook.accounts.account import Account
from meterbook.accounts.external_ids import Directory
from meterbook.catalog.model import Catalog, Meter
from meterbook.core.errors import did_you_mean
from meterbook.core.instants import EARLIEST, MICROSECOND
from meterbook.core.periods import Span
from meterbook.events.event import FURTHEST_AHEAD
from meterbook.invoicing.snapshot import Snapshot
from meterbook.invoicing.unbilled.coverage import Cover, coverage
from meterbook.invoicing.unbilled.entries import Reason, Unbilled
from meterbook.metering.measure import measure
from meterbook.metering.queries import EventReader, FilteredOut, Measurement, UsageQuery
from meterbook.rating.usage import Dimensions

_MOST_HINTS = 100  # each is a search through every customer
_MOST_VALUES = 5


class UncoveredSpan(Struct, frozen=True):
    """Times in which some of a customer's usage, if there is any, goes unbilled for one reason."""

    customer: str
    reason: Reason
    period: tuple[datetime, str] | None
    meters: Mapping[str, Meter]
    is_partial: bool = False  # other meters do bill these events
    spans: list[Span] = []

    @property
    def period_start(self) -> datetime | None:
        if self.reason == "billed_elsewhere":
            return self.spans[0].start
        return self.period[0] if self.period else None

    @property
    def type(self) -> str | None:
        """Of its events, where each type has an entry of its own."""
        return next(iter(self.meters)) if self.reason in ("unmetered", "filtered") else None

    def query(self) -> UsageQuery:
        return UsageQuery(self.customer, self.spans, self.meters, carry=False)


def all_time(snapshot: Snapshot) -> Span:
    latest = max(snapshot.now + FURTHEST_AHEAD * MICROSECOND, snapshot.view.last_at() or EARLIEST)
    return Span(EARLIEST, latest + MICROSECOND)


def uncovered(
    snapshot: Snapshot, accounts: Mapping[str, Account], within: Span, events: EventReader
) -> Iterator[Unbilled]:
    found = gaps(snapshot, accounts, within)
    metered, hints = {meter.event for meter in snapshot.catalog.meters.values()}, 0
    with snapshot.view.database.read() as tx:
        directory = Directory(tx, {gap.customer for gap in found} - accounts.keys())

    def linked(name: str) -> str:
        return " or ".join(owner for owner in directory.owners(name, None) if owner != name)

    for gap, measured in zip(
        found, measure(events, [*map(UncoveredSpan.query, found)]), strict=True
    ):
        if not measured.events or not (entry := _entry(gap, measured)):
            continue
        if gap.reason == "unmetered":
            (kind,) = gap.meters
            detail = f"no meter reads the type {kind!r}{did_you_mean(kind, metered)}"
            entry = replace(entry, detail=detail, quantities={})
        elif gap.reason == "no_subscription" and (owner := linked(gap.customer)):
            remedy = "void them, and send them again with `meterbook ingest --correct`"
            entry = replace(
                entry, detail=f"they came before this id was linked to {owner}; {remedy}"
            )
        elif gap.reason == "no_subscription" and (parent := _parent_then(accounts, gap, measured)):
            detail = f"{parent} had no subscription for it, or was invoiced before they were added"
            entry = replace(entry, detail=f"{detail}; `meterbook reprice` bills a closed period")
        elif gap.reason == "no_subscription" and gap.customer not in accounts:
            hints += 1
            hint = did_you_mean(gap.customer, accounts) if hints <= _MOST_HINTS else ""
            entry = replace(entry, detail=f"the books do not know this customer{hint}")
        yield entry


def _parent_then(
    accounts: Mapping[str, Account], gap: UncoveredSpan, measured: Measurement
) -> str | None:
    account, at = accounts.get(gap.customer), measured.first_at
    return account.customer.parent_at(at) if account and at else None


def gaps(snapshot: Snapshot, accounts: Mapping[str, Account], within: Span) -> list[UncoveredSpan]:
    streams, found = snapshot.view.streams(snapshot.customers), list[UncoveredSpan]()
    sending = {
        name: its for name, its in accounts.items() if name in streams or its.customer.children
    }
    covers = coverage(snapshot.view, snapshot.catalog, sending, within, snapshot.customers)
    for customer, types in streams.items():
        theirs: dict[object, list[UncoveredSpan]] = {}
        for cover in covers.get(customer) or [Cover(within)]:
            for gap in _gaps_in(snapshot.catalog, customer, types, cover):
                alike = theirs.setdefault((gap.reason, gap.period), [])
                if not (
                    same := next((other for other in alike if other.meters == gap.meters), None)
                ):
                    alike.append(same := gap)
                if same.spans and same.spans[-1].end == cover.span.start:
                    same.spans[-1] = Span(same.spans[-1].start, cover.span.end)
                else:
                    same.spans.append(cover.span)
        found += (gap for alike in theirs.values() for gap in alike)
    return found


def _gaps_in(
    catalog: Catalog, customer: str, types: Collection[str], cover: Cover
) -> Iterator[UncoveredSpan]:
    outside: dict[str, Meter] = {}
    for kind in sorted(types):
        priced = {name: meter for name, meter in cover.meters.items() if meter.event == kind}
        reading = {name: meter for name, meter in catalog.meters.items() if meter.event == kind}
        computed = [meter.computation for meter in priced.values()]
        others = {
            name: meter
            for name, meter in reading.items()
            # A meter that has only been renamed since a period closed is still the same meter.
            if meter.billable
            and name not in priced
            and not (meter.computation in computed and priced.keys() - reading.keys())
        }
        if not (priced or reading):
            yield UncoveredSpan(customer, "unmetered", None, {kind: Meter(kind, "count")})
        if cover.billed_elsewhere or not cover.period:
            outside |= others
        elif others:
            yield UncoveredSpan(
                customer, "not_in_plan", cover.period, others, is_partial=bool(priced)
            )
        if (billing := [*(priced or others).values()]) and all(
            meter.filter_fields for meter in billing
        ):
            yield UncoveredSpan(customer, "filtered", cover.period, {kind: FilteredOut.by(billing)})
    if outside:
        reason: Reason = "billed_elsewhere" if cover.billed_elsewhere else "no_subscription"
        yield UncoveredSpan(customer, reason, None, outside)


def _entry(gap: UncoveredSpan, measured: Measurement) -> Unbilled | None:
    entry = Unbilled(
        customer=gap.customer,
        period_start=gap.period_start,
        period=gap.period[1] if gap.period else None,
        type=gap.type,
        reason=gap.reason,
        events=sum(measured.events.values()),
        unexpected=gap.reason != "billed_elsewhere" and not gap.is_partial,
    )
    (name, meter), *_ = gap.meters.items()
    if isinstance(meter, FilteredOut):
        counts = Counter[Dimensions]()
        for (_place, values), tally in measured.usage[name].tallies.items():
            counts[values] += tally.events
        excluded = all(_is_excluded(meter, values) for values in counts)
        return replace(entry, detail=_values_in_words(meter, counts), unexpected=not excluded)
    used = {name: usage for name, usage in measured.usage.items() if usage.tallies}
    quantities = {name: usage.quantity(usage.tallies, 1) for name, usage in used.items()}
    if gap.is_partial and not any(quantities.values()):
        return None
    # A time-weighted quantity needs a period.
    shown = {
        name: quantity for name, quantity in quantities.items() if not gap.meters[name].carries_over
    }
    detail = f"no plan of theirs prices {', '.join(used or gap.meters)}"
    return replace(entry, quantities=shown, detail=detail if gap.reason == "not_in_plan" else None)


def _is_excluded(filtered: FilteredOut, values: Dimensions) -> bool:
    """Whether an `unless` names these values, as opposed to a `where` that never heard of them."""
    named = filtered.named(values)
    return any(
        all(
            (named[field] or meter.default.get(field, "")) in listed
            for field, listed in unless.items()
        )
        for meter in filtered.meters
        for unless in meter.unless
    )


def _values_in_words(meter: Meter, counts: Counter[Dimensions]) -> str:
    def words(values: Sequence[str | None]) -> str:
        return ", ".join(f"{k} = {v or '(none)'}" for k, v in meter.named(values).items())

    commonest = sorted(counts.items(), key=lambda pair: (-pair[1], words(pair[0])))
    listed = [f"{words(values)} ({count:,})" for values, count in commonest[:_MOST_VALUES]]
    listed += [f"and {len(counts) - _MOST_VALUES:,} more"] * (len(counts) > _MOST_VALUES)
    return f"the filters leave out {meter.event} with {'; '.join(listed)}"
