"""Usage that no period of any subscription will bill."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from meterbook.billing.shortfall import Reason, Unbilled
from meterbook.catalog.account import Account
from meterbook.catalog.model import Catalog
from meterbook.errors import did_you_mean
from meterbook.instants import EARLIEST, FOREVER
from meterbook.log.scope import Scope
from meterbook.log.view import View
from meterbook.metering.jobs import Job
from meterbook.metering.measure import measure
from meterbook.periods import Span

_MOST_HINTS = 100  # each is a search through every customer


def unmetered(view: View, catalog: Catalog) -> Iterator[Unbilled]:
    metered = {meter.event for meter in catalog.meters.values()}
    others = set[str]().union(*view.streams().values()) - metered
    counts = Counter[tuple[str, str]]()
    for events in view.standing(Scope(types=others), []) if others else ():
        for row in events.group_by(["customer", "type"]).aggregate([([], "count_all")]).to_pylist():
            counts[row["customer"], row["type"]] += row["count_all"]
    hints = {kind: did_you_mean(kind, metered) for kind in others}
    for (customer, kind), count in counts.items():
        detail = f"no meter reads the type {kind!r}{hints[kind]}"
        yield Unbilled(customer=customer, reason="unmetered", events=count, detail=detail)


def outside_subscriptions(
    view: View, catalog: Catalog, accounts: Mapping[str, Account]
) -> Iterator[Unbilled]:
    jobs, reasons = [], list[Reason]()
    for customer, types in view.streams().items():
        meters = {name: one for name, one in catalog.meters.items() if one.event in types}
        held = accounts[customer].subscriptions if customer in accounts else ()
        billed = [Span(one.bill_from or one.start, one.span.end) for one in held]
        places: dict[Reason, list[Span]] = {
            "no_subscription": _without([Span(EARLIEST, FOREVER)], [one.span for one in held]),
            "billed_elsewhere": _without(_joined([one.span for one in held]), billed),
        }
        for reason, spans in places.items():
            if spans and meters:
                jobs.append(Job(customer, spans, meters, carry=False))
                reasons.append(reason)
    hints = 0
    for job, reason, measured in zip(jobs, reasons, measure(view, jobs), strict=True):
        if not measured.events:
            continue
        detail = None
        if job.customer not in accounts:
            hints += 1
            hint = did_you_mean(job.customer, accounts) if hints <= _MOST_HINTS else ""
            detail = f"the books do not know this customer{hint}"
        yield Unbilled(
            customer=job.customer,
            period_start=job.slices[0].start if reason == "billed_elsewhere" else None,
            reason=reason,
            events=sum(measured.events.values()),
            quantities={
                name: usage.quantity(usage.tallies, 1)
                for name, usage in measured.usage.items()
                if usage.tallies and not job.meters[name].carries_over  # that needs a period
            },
            detail=detail,
        )


def _joined(spans: Sequence[Span]) -> list[Span]:
    everything = [Span(EARLIEST, FOREVER)]
    return _without(everything, _without(everything, spans))


def _without(spans: Sequence[Span], removed: Sequence[Span]) -> list[Span]:
    left = list(spans)
    for cut in removed:
        if cut.start < cut.end:
            parts = [
                part
                for span in left
                for part in (
                    Span(span.start, min(span.end, cut.start)),
                    Span(max(span.start, cut.end), span.end),
                )
            ]
            left = [part for part in parts if part.start < part.end]
    return left
