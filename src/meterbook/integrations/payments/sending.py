"""Hands documents to a payment processor, and brings back what has been paid."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, delete, select

from meterbook.accounts import account_store
from meterbook.core.decimals import plain
from meterbook.core.errors import Refused
from meterbook.events import outbox
from meterbook.events.store.chain import Log
from meterbook.integrations.payments.processor import (
    Failed,
    Outgoing,
    OutgoingLine,
    ProcessorLink,
    Remote,
    Unreachable,
    lines_of,
)
from meterbook.invoicing.documents import invoices, sync_queue
from meterbook.invoicing.documents.sync_queue import UNSETTLED, InvoiceSync
from meterbook.storage import schema

_AT_ONCE = 8  # customers
_OUTAGES_TO_GIVE_UP = 3
_LONGEST_WAIT = timedelta(hours=6)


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
    waiting: int = 0  # behind a failure
    never_queued: int = 0  # issued before their customer was linked, or before the catalog's rule
    problem: str | None = None  # why payments could not be looked up


class Sending:
    """One run. It may be repeated, cut short or raced by another at any point."""

    def __init__(self, log: Log, link: ProcessorLink) -> None:
        self._log, self._link, self._outages = log, link, 0
        self._name, self._processor = link.name, link.processor

    def run(self, also: Sequence[str], dry_run: bool, patient: bool) -> Synced:
        """`also` are documents that were never queued. `patient` backs off after a failure."""
        result, now = Synced(), self._log.now()
        self._live = not dry_run and self._link.is_live()
        if not dry_run:
            self._keep_to_one_mode()
        theirs = defaultdict(list)
        for sync in self._waiting(also, dry_run):
            theirs[sync.customer].append(sync)
        due = [queue for queue in theirs.values() if not patient or _is_due(queue[0], now)]
        due.sort(key=lambda queue: queue[0].failures)
        with ThreadPoolExecutor(1 if dry_run else _AT_ONCE) as pool:
            for outcomes in pool.map(lambda queue: [*self._send_in_order(queue, dry_run)], due):
                for outcome in outcomes:
                    if isinstance(outcome, Planned):
                        result.planned.append(outcome)
                    else:
                        (result.failed if outcome.error else result.sent).append(outcome)
        dealt_with = len(result.sent) + len(result.planned) + len(result.failed)
        result.waiting = sum(map(len, theirs.values())) - dealt_with
        result.never_queued = len(set(self.never_queued()) - set(also))
        if not dry_run and self._outages < _OUTAGES_TO_GIVE_UP:
            try:
                result.settled.extend(self._payments({sync.number for sync in result.sent}))
            except Failed as error:
                result.problem = str(error)
        return result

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
                    self._remote_customer(tx, document.invoice.customer, Refused)
                    sync = known or sync_queue.first(document.invoice, self._name, now)
                    added.append(replace(sync, state="waiting"))
            if dry_run:
                return [*added, *self._load(tx, "waiting")]
            if added:
                summary = f"queued for {self._name}: {len(added):,} earlier documents"
                self._log.decide(tx, "sync.queue", summary, numbers=[sync.number for sync in added])
                sync_queue.save(tx, added)
            return self._load(tx, "waiting")

    def _load(self, tx: Connection, *states: str) -> list[InvoiceSync]:
        columns = schema.invoice_syncs.c
        return sync_queue.load(tx, columns.processor == self._name, columns.state.in_(states))

    def _remote_customer(self, tx: Connection, customer: str, error: type[Exception]) -> str:
        if found := account_store.load_accounts(tx, [customer])[customer].customer.id_at(
            self._name
        ):
            return found
        raise error(f"{customer} has no external id for {self._name}")

    def _send_in_order(
        self, theirs: Sequence[InvoiceSync], dry_run: bool
    ) -> Iterator[InvoiceSync | Planned]:
        """A later document may credit an earlier one, so a failure holds back the rest."""
        for sync in theirs:
            if self._outages >= _OUTAGES_TO_GIVE_UP:
                return
            try:
                yield self._plan(sync) if dry_run else self._send(sync)
            except Failed as error:
                self._outages += isinstance(error, Unreachable)
                failed: Any = {
                    "error": str(error),
                    "failed_at": self._log.now(),
                    "failures": sync.failures + 1,
                }
                yield replace(sync, **failed) if dry_run else self._update(sync, **failed)
                return

    def _outgoing(self, sync: InvoiceSync) -> Outgoing:
        with self._log.database.read() as tx:
            document = invoices.find(tx, sync.number)
            invoice, customer = document.invoice, self._remote_customer(tx, sync.customer, Failed)
            corrected = sync_queue.find(tx, invoice.cancels or invoice.amends or "")
        return Outgoing(
            invoice=invoice,
            lines=self._processor.fit(invoice, lines_of(document)),
            customer=customer,
            corrects=corrected.remote_id if corrected else None,
            begun=sync.remote_id,
            since=self._link.real(invoice.issued_at),
        )

    def _plan(self, sync: InvoiceSync) -> Planned:
        invoice = (outgoing := self._outgoing(sync)).invoice
        return Planned(
            sync.number,
            sync.customer,
            outgoing.customer,
            invoice.currency,
            invoice.total,
            outgoing.lines,
        )

    def _send(self, sync: InvoiceSync) -> InvoiceSync:
        def begun(remote_id: str) -> None:
            self._update(sync, remote_id=remote_id, live=self._live)

        remote = self._processor.send(outgoing := self._outgoing(sync), begun)
        if remote is None:
            return self._update(sync, state="skipped", error=None)
        if (remote.total, remote.currency) != (outgoing.invoice.total, outgoing.invoice.currency):
            raise Failed(f"{remote.id} is there for {plain(remote.total)} {remote.currency}")
        self._outages = 0
        return self._record(sync, remote)

    def _record(self, sync: InvoiceSync, remote: Remote) -> InvoiceSync:
        found = {"remote_id": remote.id, "url": remote.url, "paid_at": remote.paid_at}
        return self._update(sync, state=remote.state, live=self._live, error=None, **found)

    def _update(self, seen: InvoiceSync, **changes: Any) -> InvoiceSync:
        with self._log.database.write() as tx:
            stored = sync_queue.find(tx, seen.number) or seen
            # Another run, or a person, has been quicker. What has reached the processor stands.
            if stored.state != seen.state and not (
                stored.state == "skipped" and "state" in changes
            ):
                return stored
            sync_queue.save(tx, [changed := replace(stored, **changes)])
            if changed.state == "paid" != stored.state:
                outbox.announce(tx, "invoice.paid", [changed], self._log.now())
        return changed

    def _payments(self, just_sent: set[str]) -> Iterator[InvoiceSync]:
        with self._log.database.read() as tx:
            unsettled = {
                sync.remote_id or "": sync
                for sync in self._load(tx, *UNSETTLED)
                if sync.number not in just_sent
            }
        for remote in self._processor.settled(unsettled):
            if remote.state != unsettled[remote.id].state:
                yield self._record(unsettled[remote.id], remote)


def _is_due(sync: InvoiceSync, now: datetime) -> bool:
    wait = min(timedelta(minutes=2 ** min(sync.failures, 10)), _LONGEST_WAIT)
    return not sync.failed_at or sync.failed_at + wait <= now
