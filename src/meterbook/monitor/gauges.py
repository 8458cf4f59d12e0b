"""The state of the books in a few numbers, read with no scan of the log."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime

from msgspec import Struct

from meterbook.billing import reviews
from meterbook.connectors import webhooks
from meterbook.log import sources
from meterbook.log.chain import Log
from meterbook.log.sources import Positions
from meterbook.money import Currency
from meterbook.monitor import alerts, figures, rota
from meterbook.monitor.rota import TaskState

# Whole numbers under their labels. Money is in minor units.
Labelled = Counter[tuple[str, ...]]


class Gauges(Struct, frozen=True):
    now: datetime
    positions: Positions
    reviews: int
    blocked: int
    tasks: Sequence[TaskState]
    held: Labelled
    unbilled: Labelled
    unbilled_events: Labelled
    alerts: Labelled
    notices: Labelled


def read(log: Log) -> Gauges:
    now = log.now()
    with log.database.read() as tx:
        opened, endpoints = reviews.load(tx), webhooks.listed(tx)
        unbilled, outlook = figures.UNBILLED.stored(tx), figures.OUTLOOK.stored(tx)
        found = Gauges(
            now,
            sources.positions(tx, now),
            len(opened),
            len(outlook.value.blocked) if outlook else 0,
            list(rota.load(tx).values()),
            *(Labelled() for _ in range(5)),
        )
        found.alerts.update((kind,) for kind, _ in alerts.open_ones(tx))
    for review in opened:
        if review.kind == "late_usage":
            found.held[review.currency,] += abs(Currency.of(review.currency).minor(review.amount))
    for one in unbilled.value if unbilled else ():
        found.unbilled_events[one.reason,] += one.events
        if one.currency and one.amount is not None:
            found.unbilled[one.reason, one.currency] += Currency.of(one.currency).minor(one.amount)
    found.notices["waiting",] = sum(one.waiting for one in endpoints)
    found.notices["failed",] = sum(one.failed for one in endpoints)
    return found
