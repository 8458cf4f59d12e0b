"""The state of the books in a few numbers, read with no scan of the log."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime

from msgspec import Struct

from meterbook.core.money import Currency
from meterbook.events import outbox, set_aside, sources, stream_progress
from meterbook.events.store.chain import Log
from meterbook.events.stream_progress import StreamProgress
from meterbook.events.watermark import Positions
from meterbook.invoicing.late_usage import reviews
from meterbook.monitoring import figures, leases
from meterbook.monitoring.alerts import firing
from meterbook.monitoring.leases import TaskState

# Whole numbers under their labels. Money is in minor units.
Labelled = Counter[tuple[str, ...]]


class Gauges(Struct, frozen=True):
    now: datetime
    positions: Positions
    reviews: int
    blocked: int
    tasks: Sequence[TaskState]
    stream: StreamProgress | None
    held: Labelled
    unbilled: Labelled
    unbilled_events: Labelled
    alerts: Labelled
    notices: Labelled
    set_aside: Labelled


def read(log: Log) -> Gauges:
    now = log.now()
    with log.database.read() as tx:
        opened, owed = reviews.load(tx), outbox.undelivered(tx)
        unbilled, outlook = figures.UNBILLED.stored(tx), figures.OUTLOOK.stored(tx)
        found = Gauges(
            now,
            sources.positions(tx, now),
            len(opened),
            len(outlook.value.blocked) if outlook else 0,
            list(leases.load(tx).values()),
            stream_progress.load(tx),
            *(Labelled() for _ in range(6)),
        )
        found.notices.update({("waiting",): 0, ("failed",): 0})
        rejects, conflicts = set_aside.open_counts(tx)
        found.set_aside.update({("rejected",): rejects, ("conflict",): conflicts})
        found.alerts.update((kind,) for kind, _ in firing.open_ones(tx))
    for review in opened:
        if review.kind == "late_usage":
            found.held[review.currency,] += abs(Currency.of(review.currency).minor(review.amount))
    for entry in unbilled.value if unbilled else ():
        found.unbilled_events[entry.reason,] += entry.events
        if entry.currency and entry.amount is not None:
            found.unbilled[entry.reason, entry.currency] += Currency.of(entry.currency).minor(
                entry.amount
            )
    for (_, state), count in owed.items():
        found.notices[state,] += count
    return found
