"""Alerts for a sudden rise in usage that the filters leave out, or that no plan prices."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from meterbook.core.instants import DAY, MICROSECOND
from meterbook.core.periods import Span
from meterbook.events.sources import SKEW
from meterbook.events.store import chain
from meterbook.events.store.chain import Log
from meterbook.events.store.view import View
from meterbook.invoicing.snapshot import Snapshot
from meterbook.invoicing.unbilled.uncovered import gaps
from meterbook.metering.measure import measure
from meterbook.monitoring.alerts.signals import (
    FEWEST_EVENTS,
    WINDOW,
    Normal,
    Signal,
    Subject,
    has_grown,
)

_PARTS = 1_000_000  # a share is kept in so many
_WORDS = {
    "filtered": "are left out by the filters",
    "not_in_plan": "have usage that no plan prices",
}


def rises(log: Log, firing: Mapping[Subject, Normal]) -> Iterator[Signal]:
    """By event type: the last day's share of such events, against that of the days before."""
    now = log.now()
    with log.database.read() as tx:
        first, last = (chain.cut_at(tx, now - duration) for duration in (WINDOW, DAY * MICROSECOND))
        past_events, recent_events = (
            chain.events_in(tx, *cuts) for cuts in ((first, last), (last, chain.head_of(tx).seq))
        )
    if not recent_events or (past_events < FEWEST_EVENTS and not firing):
        return
    snapshot = Snapshot.take(log)
    since_first = View(log.database, snapshot.view.cut, after=first)
    accounts = snapshot.accounts()
    within = Span(now - 4 * WINDOW, now + SKEW)
    found = [
        uncovered for uncovered in gaps(snapshot, accounts, within) if uncovered.reason in _WORDS
    ]
    queries = [replace(uncovered.query(), since=last) for uncovered in found]
    counts: dict[Subject, list[int]] = defaultdict(lambda: [0, 0])
    for gap, measurement in zip(found, measure(since_first, queries), strict=True):
        kind = next(iter(gap.meters.values())).event
        its = counts["filtered" if gap.reason == "filtered" else "not_in_plan", kind]
        its[0], its[1] = (
            its[0] + measurement.recent,
            its[1] + sum(measurement.events.values()) - measurement.recent,
        )
    for subject, (recent, past) in sorted(counts.items()):
        share, was = recent * _PARTS // recent_events, past * _PARTS // max(past_events, 1)
        usual = firing.get(subject, {}).get("share", was)
        is_rise = past_events >= FEWEST_EVENTS and has_grown(
            recent, recent_events, past, past_events
        )
        if recent and share >= 2 * usual and (subject in firing or is_rise):
            words = (
                f"{recent:,} {subject[1]} events of the last day {_WORDS[subject[0]]}, against"
                f" {past:,} in the days before; see `meterbook unbilled`"
            )
            yield subject, (words, {"share": usual})
