"""The state of the books in a few numbers, read with no scan of the log."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime

from msgspec import Struct

from meterbook import codec
from meterbook.billing import reviews
from meterbook.billing.shortfall import Unbilled
from meterbook.connectors import webhooks
from meterbook.log import sources
from meterbook.log.chain import Log
from meterbook.log.sources import Positions
from meterbook.money import Currency
from meterbook.monitor import alerts, rota
from meterbook.monitor.rota import TaskState

# Whole numbers under their labels. Money is in minor units.
Tally = Counter[tuple[str, ...]]


class CloseSummary(Struct, frozen=True):
    """What the scheduler keeps of its last close."""

    issued: int = 0
    blocked: int = 0


class Gauges(Struct, frozen=True):
    now: datetime
    positions: Positions
    reviews: int
    blocked: int
    tasks: Sequence[TaskState]
    held: Tally
    unbilled: Tally
    unbilled_events: Tally
    alerts: Tally
    notices: Tally


def read(log: Log) -> Gauges:
    now = log.now()
    with log.database.read() as tx:
        opened, endpoints = reviews.load(tx), webhooks.listed(tx)
        unbilled = codec.decode(rota.result_of(tx, "unbilled") or "[]", list[Unbilled])
        found = Gauges(
            now,
            sources.positions_of(sources.load(tx), now),
            len(opened),
            codec.decode(rota.result_of(tx, "close") or "{}", CloseSummary).blocked,
            list(rota.load(tx).values()),
            *(Tally() for _ in range(5)),
        )
        found.alerts.update((kind,) for kind, _ in alerts.open_ones(tx))
    for review in opened:
        if review.kind == "late_usage":
            found.held[review.currency,] += abs(Currency.of(review.currency).minor(review.amount))
    for one in unbilled:
        found.unbilled_events[one.reason,] += one.events
        if one.currency and one.amount is not None:
            found.unbilled[one.reason, one.currency] += Currency.of(one.currency).minor(one.amount)
    found.notices["waiting",] = sum(one.waiting for one in endpoints)
    found.notices["failed",] = sum(one.failed for one in endpoints)
    return found
