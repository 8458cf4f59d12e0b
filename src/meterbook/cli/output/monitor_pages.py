"""The lateness report and the table of strategies, laid out for a person."""

from collections.abc import Iterator, Sequence
from typing import Any

from meterbook.cli.output.text import indented, table
from meterbook.core.display import counted, shown
from meterbook.monitoring.lateness.report import Lateness
from meterbook.monitoring.lateness.spread import Spread, in_words
from meterbook.monitoring.lateness.strategies import STRATEGIES, Outcome

_BAR = 40
_MOST_ROWS = 10


def lateness(report: Lateness) -> Iterator[str]:
    if report.events:
        yield from _overall(report)
    else:
        yield "No event has come by a source, so there is no lateness to measure."
    latest_first = sorted(
        report.by_customer, key=lambda spread: spread.p99_seconds or 0, reverse=True
    )
    groups = {
        "source": report.by_source,
        "customer": latest_first,
        "month": report.by_period[-12:],
        "apart": report.apart,
    }
    for name, spreads in groups.items():
        if spreads:
            yield ""
            yield from _spreads(name, spreads[: None if name == "month" else _MOST_ROWS])
    if report.periods:
        yield ""
        rows = (
            (
                p.period,
                p.currency,
                p.first_invoiced,
                p.adjustments,
                p.adjusted,
                *(p.pending, p.held, p.waived, p.too_old),
                p.captured_percent,
                ", ".join(f"{k} {shown(n)}" for k, n in p.too_old_quantities.items()),
            )
            for p in report.periods
        )
        yield from table(
            [
                "period",
                "",
                ">first invoiced",
                ">adjustments",
                ">worth",
                *(">pending", ">held", ">waived", ">too old"),
                ">% captured",
                "what was too old",
            ],
            rows,
        )


def _overall(report: Lateness) -> Iterator[str]:
    yield f"Lateness of {counted(report.events, 'event')}:"
    most = max(bucket.events for bucket in report.histogram)
    marks = {"p50": report.p50_seconds, "p95": report.p95_seconds, "p99": report.p99_seconds}
    rows = []
    for bucket in report.histogram:
        inside = [
            k
            for k, at in marks.items()
            if bucket.up_to_seconds is None or (at or 0) <= bucket.up_to_seconds
        ]
        marks = {k: at for k, at in marks.items() if k not in inside}
        rows.append(
            (bucket.label, bucket.events, "#" * -(-bucket.events * _BAR // most), " ".join(inside))
        )
    yield from indented(table(["", ">events", "", ""], rows))
    figures = (report.p50_seconds, report.p95_seconds, report.p99_seconds, report.max_seconds)
    yield "p50 {}, p95 {}, p99 {}, at most {}".format(*map(in_words, figures)) + (
        f", against an age bound of about {in_words(report.age_bound_seconds)}."
    )
    grace = in_words(report.grace_seconds)
    yield f"The grace is {grace}. Recommended, at twice p99 or more: {report.recommended_grace}."
    yield from report.warnings


def _spreads(name: str, spreads: Sequence[Spread]) -> Iterator[str]:
    rows = (
        (
            s.name,
            s.events,
            *map(in_words, (s.p50_seconds, s.p95_seconds, s.p99_seconds, s.max_seconds)),
        )
        for s in spreads
    )
    return table([name, ">events", ">p50", ">p95", ">p99", ">max"], rows)


def spread_rows(report: Lateness) -> Iterator[dict[str, Any]]:
    groups: dict[str, Sequence[Spread]] = {
        "all": [report],
        "source": report.by_source,
        "customer": report.by_customer,
        "month": report.by_period,
        "apart": report.apart,
    }
    for group, spreads in groups.items():
        for spread in spreads:
            yield {"by": group} | {key: getattr(spread, key) for key in Spread.__struct_fields__}


def strategies(outcomes: Sequence[Outcome]) -> Iterator[str]:
    rows = (
        (
            o.grace,
            STRATEGIES[o.strategy],
            in_words(o.mean_delay_seconds),
            in_words(o.max_delay_seconds),
            o.corrections,
            o.holds,
            ", ".join(f"{shown(n)} {code}" for code, n in o.lost.items()),
        )
        for o in outcomes
    )
    yield f"Over {counted(outcomes[0].invoices, 'invoice')}:"
    yield from table(
        ["grace", "strategy", ">mean delay", ">longest", ">corrections", ">holds", ">money lost"],
        rows,
    )
