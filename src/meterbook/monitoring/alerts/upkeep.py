"""Alerts about the work that runs by itself."""

from collections.abc import Iterator

from sqlalchemy import Connection, func, select

from meterbook.core import codec
from meterbook.core.instants import FOREVER
from meterbook.events import producers, sources
from meterbook.events.topics import LONG_RUN
from meterbook.invoicing.close.cutoff import are_restored
from meterbook.invoicing.documents import sync_queue
from meterbook.monitoring import leases
from meterbook.monitoring.alerts.signals import Signal
from meterbook.storage import schema

_ATTEMPTS_WORTH_TELLING = 4
_HAVE_OWN_ALERT = ("producer", "restore")


def troubles(tx: Connection) -> Iterator[Signal]:
    for task in leases.load(tx).values():
        if task.failures:
            yield ("task_failing", task.name), (f"the task {task.name} fails: {task.error}", {})
    notices = schema.notices.c
    owed = select(notices.endpoint, func.count()).where(
        notices.state.in_(["waiting", "failed"]), notices.attempts >= _ATTEMPTS_WORTH_TELLING
    )
    for endpoint, count in tx.execute(owed.group_by(notices.endpoint)).all():
        words = f"webhook {endpoint} keeps failing; notices not delivered: {count:,}"
        yield ("webhook_failing", str(endpoint)), (words, {})
    hooks = schema.endpoints.c
    for endpoint in tx.scalars(select(hooks.id).where(hooks.active, hooks.paused_until == FOREVER)):
        words = (
            f"webhook {endpoint} answered 410 and is disabled;"
            f" `meterbook webhooks retry {endpoint}` enables it, or remove it"
        )
        yield ("webhook_failing", str(endpoint)), (words, {})
    yield from _of_sources(tx)
    if are_restored(tx):
        words = "the books were restored, and the server issues nothing until a person closes"
        yield ("restored", "books"), (words, {})
    for stuck in sync_queue.load(tx, schema.invoice_syncs.c.state == "waiting"):
        if stuck.failures >= _ATTEMPTS_WORTH_TELLING:
            words = f"{stuck.number} cannot be sent to {stuck.processor}: {stuck.error}"
            yield ("sync_failing", stuck.customer), (words, {})
    for producer in producers.listed(tx, schema.producers.c.missing > 0):
        words = f"the producer {producer.id} of {producer.source} sent events that never arrived"
        yield (
            ("events_missing", f"{producer.source}/{producer.id}"),
            (f"{words}: {producer.missing:,}", {}),
        )
    runs = schema.reconciliations.c
    if body := tx.scalar(select(runs.body).order_by(runs.id.desc()).limit(1)):
        run = codec.decode(body, dict)
        if any(
            difference["done"] != "rebuilt" and difference["kind"] not in _HAVE_OWN_ALERT
            for difference in run["diffs"]
        ):
            words = f"reconciliation {run['id']} found differences that it could not mend"
            yield ("differences", "reconcile"), (words, {})


def _of_sources(tx: Connection) -> Iterator[Signal]:
    for name, source in sources.load(tx).items():
        if source.partition and (loss := source.partition.loss):
            yield ("offsets_lost", name), (loss, {})
        if source.partition and source.partition.rejected >= LONG_RUN:
            yield ("messages_rejected", name), (source.partition.rejection or "", {})
        if source.folder and source.folder.is_refused:
            yield ("messages_rejected", name), (source.folder.advice, {})
        if source.gap:
            yield ("events_missing", name), (source.advice or "", {})
