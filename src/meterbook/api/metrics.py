"""Prometheus metrics. Counters are this server's own; gauges are of the books."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from threading import Lock
from typing import Any

import pyarrow.compute as pc
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily, Metric

from meterbook.core.errors import Unavailable
from meterbook.core.instants import MICROSECOND, parse_duration
from meterbook.events.store.chain import Log
from meterbook.ingest.deliveries.from_http import Committed, Delivery, Receipt
from meterbook.monitoring import gauges

_OUTCOMES = ("accepted", "duplicate", "conflict", "rejected", "staged")
_LATENESS = [parse_duration(text) for text in ("1s", "10s", "1m", "10m", "1h", "6h", "1d", "7d")]


class Metrics:
    def __init__(self, log: Log) -> None:
        self.registry, self._log, self._lock = CollectorRegistry(), log, Lock()
        self.requests = Histogram(
            "meterbook_request_seconds",
            "Time to answer a request",
            ["route", "status"],
            registry=self.registry,
        )
        self._events = Counter(
            "meterbook_events", "Events delivered", ["source", "outcome"], registry=self.registry
        )
        self._commits = Counter("meterbook_commits", "Commits of events", registry=self.registry)
        # By source: the events within each limit, all the events, and their microseconds late.
        self._lateness: dict[str, list[int]] = defaultdict(lambda: [0] * (len(_LATENESS) + 2))
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def committed(self, deliveries: Sequence[Delivery], committed: Committed) -> None:
        receipts = defaultdict(list)
        for delivery, answer in zip(deliveries, committed.answers, strict=True):
            if isinstance(answer, Receipt):
                receipts[delivery.sender.key.source or ""].append(answer)
        self._commits.inc()
        stored = committed.stored
        for source, its in receipts.items():
            for outcome in _OUTCOMES:
                self._events.labels(source, outcome).inc(
                    sum(getattr(receipt, outcome) for receipt in its)
                )
            if source:
                own = stored if len(receipts) == 1 else stored.filter(pc.field("source") == source)
                self._observe(
                    source, pc.subtract(own["ingested_at"], own["occurred_at"]).to_pylist()
                )

    def _observe(self, source: str, micros: list[int]) -> None:
        # A whole batch at once: the library's histogram would take a call for each event.
        micros.sort()
        within = [bisect_right(micros, limit // MICROSECOND) for limit in _LATENESS]
        added = [*within, len(micros), sum(micros[bisect_right(micros, 0) :])]
        with self._lock:
            before = self._lateness[source]
            self._lateness[source] = [sum(pair) for pair in zip(before, added, strict=True)]

    def collect(self) -> Iterator[Metric]:
        lateness = HistogramMetricFamily(
            "meterbook_lateness_seconds", "How late accepted events came", labels=["source"]
        )
        bounds = [*(str(duration.total_seconds()) for duration in _LATENESS), "+Inf"]
        with self._lock:
            for source, (*counts, micros) in self._lateness.items():
                lateness.add_metric([source], list(zip(bounds, counts, strict=True)), micros / 1e6)
        yield lateness

    def text(self, *, with_books: bool) -> bytes:
        found = None
        if with_books:
            with suppress(Unavailable):
                found = gauges.read(self._log)
        return generate_latest(self.registry) + generate_latest(_BookGauges(found))


class _BookGauges:
    def __init__(self, found: gauges.Gauges | None) -> None:
        self._found = found

    def collect(self) -> Iterator[Metric]:
        found = self._found
        yield _gauge("database_up", "Whether the books can be read", "", {(): int(bool(found))})
        if found:
            yield from _of_books(found)


def _of_books(found: gauges.Gauges) -> Iterator[Metric]:
    def lag(position: datetime | None) -> float:
        return (found.now - position) / timedelta(seconds=1) if position else float("inf")

    active = {
        (source.name,): lag(source.position) for source in found.positions.sources if source.active
    }
    watermark = {(): lag(found.positions.watermark)} if active else {}
    yield _gauge("watermark_lag_seconds", "How far the watermark is behind", "", watermark)
    yield _gauge("source_lag_seconds", "How far each active source is behind", "source", active)
    if stream := found.stream:
        yield _gauge(
            "stream_lag_messages", "Messages not yet in the books", "", {(): stream.behind}
        )
        ages = {(): lag(stream.checkpoint_at)}, {(): lag(stream.seen_at)}
        yield _gauge("stream_checkpoint_age_seconds", "Since Flink's last checkpoint", "", ages[0])
        yield _gauge("stream_seen_age_seconds", "Since the stream was last read", "", ages[1])
    yield _gauge("reviews_open", "Reviews that wait for a person", "", {(): found.reviews})
    yield _gauge(
        "held_minor_units", "Held adjustments, whatever their sign", "currency", found.held
    )
    yield _gauge("unbilled_minor_units", "Usage not billed", "reason currency", found.unbilled)
    yield _gauge("unbilled_events", "Events not billed", "reason", found.unbilled_events)
    yield _gauge("events_set_aside", "Those that wait for a person", "outcome", found.set_aside)
    yield _gauge("blocked_periods", "Periods whose close is blocked", "", {(): found.blocked})
    yield _gauge("alerts_open", "Open alerts", "kind", found.alerts)
    yield _gauge("notices", "Webhook notices not delivered", "state", found.notices)
    failures = {(task.name,): task.failures for task in found.tasks}
    yield _gauge("task_failures", "Failures of each task in a row", "task", failures)
    yield _gauge(
        "task_last_success_timestamp_seconds",
        "When each task last succeeded",
        "task",
        {(task.name,): task.succeeded_at.timestamp() for task in found.tasks if task.succeeded_at},
    )


def _gauge(name: str, about: str, labels: str, values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"meterbook_{name}", about, labels=labels.split())
    for key, value in values.items():
        family.add_metric(key, value)
    return family
