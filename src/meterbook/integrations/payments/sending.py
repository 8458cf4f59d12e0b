"""One run: finds the customers who have something to send or to book, and visits each."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, delete, select

from meterbook.accounts import account_store
from meterbook.core.errors import Refused
from meterbook.events.store.chain import Log
from meterbook.integrations.payments import decisions, progress
from meterbook.integrations.payments.lines import OutgoingLine
from meterbook.integrations.payments.processor import Failed, ProcessorLink, Unreachable
from meterbook.integrations.payments.progress import Due
from meterbook.integrations.payments.visit import PENDING, Visit, outgoing_of
from meterbook.invoicing.documents import invoices, sync_queue
from meterbook.invoicing.documents.sync_queue import InvoiceSync
from meterbook.payments import receivables
from meterbook.storage import schema

_AT_ONCE = 8  # customers
_OUTAGES_TO_GIVE_UP = 3
_LONGEST_WAIT = timedelta(hours=6)
# Between reads of the event list, by whether webhooks come too. Stripe allows 10,000 reads a month.
_POLL_EVERY = {False: timedelta(minutes=10), True: timedelta(hours=1)}


class Planned(Struct, frozen=True):
    number: str
    customer: str
    to: str  # the processor's id for the customer
    currency: str
    total: Decimal
    lines: Sequence[OutgoingLine]


class Synced(Struct, kw_only=True):
    sent: list[InvoiceSync] = []
    planned: list[Planned] = []  # in a dry run
    failed: list[InvoiceSync] = []
    settled: list[InvoiceSync] = []  # those whose payment has changed
    waiting: int = 0  # behind a failure, or for a pending payment
    never_queued: int = 0  # issued before their customer was linked, or before the catalog's rule
    problem: str | None = None  # why payments could not be brought up to date


class Sending:
    """It may be repeated, cut short or raced by another at any point."""

    def __init__(self, log: Log, link: ProcessorLink) -> None:
        self._log, self._link, self._outages = log, link, 0
        self._name, self._processor, self._result = link.name, link.processor, Synced()

    def run(
        self, also: Sequence[str], dry_run: bool, patient: bool, must_poll: bool = True
    ) -> Synced:
        """`also` are documents that were never queued. `patient` backs off after a failure."""
        self._live = not dry_run and self._link.is_live()
        if not dry_run:
            self._keep_to_one_mode()
        queues = defaultdict(list)
        for sync in self._waiting(also, dry_run):
            queues[sync.customer].append(sync)
        if dry_run:
            for queue in queues.values():
                self._plan(queue)
        else:
            self._poll(must_poll)
            self._visit_all(queues, patient)
        self._result.never_queued = len(set(self.never_queued()) - set(also))
        return self._result

    def _poll(self, at_once: bool) -> None:
        database, name, now = self._log.database, self._name, self._log.now()
        with database.read() as tx:
            before = progress.load(tx, name)
        cursor = before.cursor if before.live == self._live else None
        wait = _POLL_EVERY[self._processor.has_webhooks()]
        if not at_once and before.polled_at and before.polled_at <= now < before.polled_at + wait:
            return
        try:
            hints, cursor = self._processor.events(cursor)
        except Failed as error:
            hints, self._result.problem = [], str(error)
        with progress.changing(database, name) as (tx, latest):
            latest.live, latest.cursor, latest.polled_at = self._live, cursor, now
            if hints is None:  # on the first run too, which books what earlier versions saw paid
                latest.add(progress.with_documents(tx, name))
            else:
                latest.add(progress.hinted_at(tx, name, hints))

    def _due(self) -> Mapping[str, Due]:
        database, name = self._log.database, self._name
        with database.read() as tx:
            before = progress.load(tx, name)
            if progress.last_payment(tx) == before.last_payment:
                return before.due
        with progress.changing(database, name) as (tx, latest):
            latest.add(progress.paid_by_hand(tx, name, latest.last_payment))
            latest.last_payment = progress.last_payment(tx)
        return latest.due

    def _visit_all(self, queues: Mapping[str, Sequence[InvoiceSync]], patient: bool) -> None:
        due, now, result = self._due(), self._log.now(), self._result
        may_send = {name: not patient or _may_try(queue, now) for name, queue in queues.items()}
        wanted = [name for name, queue in queues.items() if may_send[name]]
        if patient:
            wanted = [name for name in wanted if not _only_waits(queues[name], now)]
        wanted.sort(key=lambda name: max(sync.failures for sync in queues[name]))
        wanted += [name for name, its in due.items() if not patient or _has_waited(its, now)]
        visits = {
            name: Visit(self._log, self._link, name, may_send.get(name, True)) for name in wanted
        }
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            outcomes = dict(zip(visits, pool.map(self._try, visits.values()), strict=True))
        for visit in visits.values():
            result.sent += visit.sent.values()
            result.settled += visit.settled.values()
        result.failed += (failed for _, failed in outcomes.values() if failed)
        problems = (
            f"{name}: {error}" for name, (error, failed) in outcomes.items() if error and not failed
        )
        result.problem = result.problem or next(problems, None)
        self._tick_off(due, {name: error for name, (error, _) in outcomes.items()})
        with self._log.database.read() as tx:
            left = {sync.number for sync in self._load_waiting(tx) if sync.customer in queues}
        result.waiting = len(left - {sync.number for sync in result.failed})

    def _try(self, visit: Visit) -> tuple[Failed | None, InvoiceSync | None]:
        if self._outages >= _OUTAGES_TO_GIVE_UP:
            return Unreachable(f"{self._name} has failed for other customers"), None
        try:
            visit.run()
        except Failed as error:
            self._outages += isinstance(error, Unreachable)
            return error, visit.blame(error)
        except Refused as refusal:  # by the books, and of this customer alone
            return (failed := Failed(str(refusal))), visit.blame(failed)
        self._outages = 0
        return None, None

    def _tick_off(self, due: Mapping[str, Due], errors: Mapping[str, Failed | None]) -> None:
        """A visit that failed is owed again, whatever it was for."""
        if not any(error or name in due for name, error in errors.items()):
            return
        with progress.changing(self._log.database, self._name) as (tx, latest):
            failed = {name for name, error in errors.items() if error}
            for name in progress.with_documents(tx, self._name, failed):
                before = latest.due.get(name) or Due("")
                latest.due[name] = Due(before.token, before.failures + 1, self._log.now())
            for name in errors.keys() - failed:
                if name in due and latest.due.get(name) == due[name]:
                    del latest.due[name]

    def _keep_to_one_mode(self) -> None:
        """What went to the test mode has not been sent, and a test must not empty a live queue."""
        columns = schema.invoice_syncs.c
        other = columns.processor == self._name, columns.live == (not self._live)
        with self._log.database.write() as tx:
            if self._live:
                tx.execute(delete(schema.invoice_syncs).where(*other))
            elif tx.scalar(select(columns.number).where(*other).limit(1)):
                raise Refused(f"these books collect real money at {self._name}; give a live key")

    def never_queued(self, since: datetime | None = None) -> list[str]:
        """The documents of linked customers that no run would send."""
        documents, ids = schema.documents.c, schema.external_ids.c
        linked = select(ids.customer).where(ids.system == self._name, ids.current)
        queued = select(schema.invoice_syncs.c.number).where(
            schema.invoice_syncs.c.number == documents.number
        )
        query = select(documents.number).where(documents.customer.in_(linked), ~queued.exists())
        with self._log.database.read() as tx:
            found = tx.scalars(query.where(invoices.IS_SENT).order_by(documents.id)).all()
            return [
                number
                for number in found
                if not since or invoices.find(tx, number).invoice.issued_at >= since
            ]

    def _waiting(self, also: Sequence[str], dry_run: bool) -> list[InvoiceSync]:
        database, now = self._log.database, self._log.now()
        with database.write() if also and not dry_run else database.read() as tx:
            added = []
            for document in sorted(
                {number: invoices.find(tx, number) for number in also}.values(),
                key=lambda document: document.id,
            ):
                known = sync_queue.find(tx, str(document.invoice.number))
                if known is None or known.state == "skipped":
                    self._check_linked(tx, document.invoice.customer)
                    sync = known or sync_queue.first(document.invoice, self._name, now)
                    added.append(replace(sync, state="waiting"))
            if dry_run:
                return [*added, *self._load_waiting(tx)]
            if added:
                summary = f"queued for {self._name}: {len(added):,} earlier documents"
                self._log.decide(tx, "sync.queue", summary, numbers=[sync.number for sync in added])
                sync_queue.save(tx, added)
            return self._load_waiting(tx)

    def _load_waiting(self, tx: Connection) -> list[InvoiceSync]:
        columns = schema.invoice_syncs.c
        return sync_queue.load(tx, columns.processor == self._name, columns.state == "waiting")

    def _check_linked(self, tx: Connection, customer: str) -> None:
        if not account_store.load_accounts(tx, [customer])[customer].customer.id_at(self._name):
            raise Refused(f"{customer} has no external id for {self._name}")

    def _plan(self, queue: Sequence[InvoiceSync]) -> None:
        """From the books alone, so a credit may turn out to be smaller."""
        result, now = self._result, self._log.now()
        with self._log.database.read() as tx:
            documents = {sync.number: invoices.find(tx, sync.number).invoice for sync in queue}
            cancelled = {its.cancels for its in documents.values() if its.cancels}
            arrived = {
                number
                for number in cancelled
                if (sync := sync_queue.find(tx, number)) and sync.remote_id
            }
            left_out = decisions.superseded(list(documents.values()), arrived)
            left_out |= {its.number for its in documents.values() if its.purpose == "write_off"}
            for number, owed in receivables.by_number(tx, documents, now).items():
                together = receivables.numbers_with(tx, number, "document")
                if owed.total > 0 and not owed.open and set(together) <= documents.keys():
                    left_out.add(number)
            queue = [sync for sync in queue if sync.number not in left_out]
            for place, sync in enumerate(queue, 1):
                try:
                    outgoing = outgoing_of(tx, self._link, sync)
                except Failed as error:
                    result.failed.append(replace(sync, error=str(error)))
                    result.waiting += len(queue) - place
                    return
                money = outgoing.invoice.currency, outgoing.invoice.total
                result.planned.append(
                    Planned(sync.number, sync.customer, outgoing.customer, *money, outgoing.lines)
                )


def _has_waited(its: InvoiceSync | Due, now: datetime) -> bool:
    wait = min(timedelta(minutes=2 ** min(its.failures, 10)), _LONGEST_WAIT)
    return not its.failed_at or its.failed_at + wait <= now


def _may_try(queue: Sequence[InvoiceSync], now: datetime) -> bool:
    return all(_has_waited(sync, now) for sync in queue if sync.error != PENDING)


def _only_waits(queue: Sequence[InvoiceSync], now: datetime) -> bool:
    """The end of a pending payment is an event, so there is little need to ask."""
    return all(
        sync.error == PENDING and sync.failed_at and now < sync.failed_at + _LONGEST_WAIT
        for sync in queue
    )
