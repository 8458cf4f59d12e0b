"""Brings one customer up to date: read the processor, book what moved, change one thing, repeat."""

from functools import partial
from typing import Any

from msgspec.structs import replace
from sqlalchemy import Connection, func, select

from meterbook.accounts import account_store
from meterbook.events import outbox
from meterbook.events.store.chain import Log
from meterbook.integrations.payments import booking, decisions
from meterbook.integrations.payments.decisions import (
    Adjust,
    Bill,
    Credit,
    Discard,
    GiveUp,
    Release,
    ReportPayment,
    Step,
    Waive,
)
from meterbook.integrations.payments.lines import lines_of
from meterbook.integrations.payments.positions import Documents, Position, Positions
from meterbook.integrations.payments.processor import Failed, Outgoing, ProcessorLink, Snapshot
from meterbook.invoicing.documents import invoices, sync_queue
from meterbook.invoicing.documents.sync_queue import InvoiceSync
from meterbook.payments.recording import Recorder
from meterbook.storage import schema

PENDING = "it waits for a payment that is pending there"


class _Overtaken(Exception):
    """Another run, or a person, has dealt with the document."""


def outgoing_of(tx: Connection, link: ProcessorLink, sync: InvoiceSync) -> Outgoing:
    document = invoices.find(tx, sync.number)
    customer = account_store.load_accounts(tx, [sync.customer])[sync.customer].customer
    if not (there := customer.id_at(link.name)):
        raise Failed(f"{sync.customer} has no external id for {link.name}")
    return Outgoing(
        invoice=document.invoice,
        lines=link.processor.fit(document.invoice, lines_of(document)),
        customer=there,
        email=customer.email,
        begun=sync.remote_id,
        since=link.real(document.invoice.issued_at),
    )


class Visit:
    """It may be repeated, cut short or raced by another at any point."""

    def __init__(self, log: Log, link: ProcessorLink, customer: str, may_send: bool) -> None:
        self._log, self._link, self._customer, self._may_send = log, link, customer, may_send
        self._documents, self._live = Documents(), link.is_live()
        self._syncs: dict[str, InvoiceSync] = {}
        self._in_hand: str | None = None
        self.sent: dict[str, InvoiceSync] = {}
        self.settled: dict[str, InvoiceSync] = {}

    def run(self) -> None:
        done: list[Step] = []
        while step := self._look():
            if step in done:
                raise Failed(f"{self._link.name} does not show a change that it has accepted")
            done.append(step)
            try:
                self._take(step)
            except _Overtaken:
                continue

    def blame(self, error: Failed) -> InvoiceSync | None:
        """Note a failure on the document that it holds back, if there is one."""
        with self._log.database.write() as tx:
            waiting = [its for its in self._load(tx).values() if its.state == "waiting"]
            sync = next((its for its in waiting if self._in_hand in (None, its.number)), None)
            if not (sync and self._may_send):
                return None
            now, failures = self._log.now(), sync.failures + 1
            return self._save(tx, sync, error=str(error), failed_at=now, failures=failures)

    def _load(self, tx: Connection) -> dict[str, InvoiceSync]:
        its = schema.documents.c.customer == self._customer
        found = sync_queue.load(tx, its, schema.invoice_syncs.c.processor == self._link.name)
        return {sync.number: sync for sync in found}

    def _version(self, tx: Connection) -> tuple[dict[str, InvoiceSync], int | None]:
        payments = schema.payments.c
        last = select(func.max(payments.id)).where(payments.customer == self._customer)
        return self._load(tx), tx.scalar(last)

    def _look(self) -> Step | None:
        database, link, self._in_hand = self._log.database, self._link, None
        while True:
            with database.read() as tx:
                syncs, _ = version = self._version(tx)
                account = account_store.load_accounts(tx, [self._customer])[self._customer]
                issued = [self._documents.find(tx, number).issued_at for number in list(syncs)[:1]]
            snapshot = link.processor.read(
                account.customer.id_at(link.name),
                {sync.remote_id for sync in syncs.values() if sync.remote_id},
                link.real(min(issued, default=self._log.now())),
            )
            with database.read() as tx:  # so that the write lock is not held while they are decoded
                for remote in snapshot.remotes:
                    self._documents.original_of(tx, remote)
            with database.write() as tx:
                if self._version(tx) == version:  # or the books may know more than the snapshot
                    return self._decide(tx, snapshot)

    def _positions(self, tx: Connection, snapshot: Snapshot) -> Positions:
        self._syncs = self._load(tx)
        syncs, name, now = list(self._syncs.values()), self._link.name, self._log.now()
        return Positions(tx, name, self._customer, syncs, snapshot, self._documents, now)

    def _decide(self, tx: Connection, snapshot: Snapshot) -> Step | None:
        positions, recorder = self._positions(tx, snapshot), Recorder(self._log, tx)
        if self._link.books_money():
            if booking.book_cash(recorder, positions):
                positions = self._positions(tx, snapshot)
            while booking.book_balance(recorder, positions):
                positions = self._positions(tx, snapshot)
        for sync in list(self._syncs.values()):
            position = positions.by_number[sync.number]
            if sync.state not in ("waiting", "skipped"):
                self._record(tx, sync, position)
            elif sync.state == "waiting" and self._is_write_off(tx, sync):
                self._skip(tx, sync)
        while True:
            step = next(decisions.upkeep(positions), None) or self._next_document(tx, positions)
            if step is not True:
                return step or None
            positions = self._positions(tx, snapshot)

    def _is_write_off(self, tx: Connection, sync: InvoiceSync) -> bool:
        return self._documents.find(tx, sync.number).purpose == "write_off"

    def _next_document(self, tx: Connection, positions: Positions) -> Step | bool:
        """True if one has left the queue with nothing to send, and False if none can."""
        for position in positions.all:
            if needless := decisions.needless(position):
                return self._leave_out(tx, position, needless)
        for sync in [its for its in self._syncs.values() if its.state == "waiting"]:
            position = positions.by_number[sync.number]
            document = decisions.first_of(position)
            queued, sync = sync, self._syncs[str(document.number)]
            if not (step := decisions.step_for(position, document)):
                if not self._record(tx, sync, position):
                    # With an id, so that a reissue of it is queued.
                    there = next((its.id for its in position.remotes), None)
                    self._skip(tx, sync, remote_id=there)
                return True
            if position.is_pending and document.total < 0:
                # This can take days, so the customer's other invoices go on.
                self._save(tx, queued, error=PENDING, failed_at=self._log.now(), failures=0)
            elif self._may_send:
                self._in_hand = sync.number
                return step
        return False

    def _leave_out(
        self, tx: Connection, position: Position, numbers: set[str | None]
    ) -> Discard | bool:
        for remote in position.remotes:
            if remote.state == "draft" and remote.number in numbers:
                return Discard(remote)  # first, for another run may be about to finalize it
        for sync in (its for its in position.syncs if its.number in numbers):
            self._skip(tx, sync, remote_id=None)
        return True

    def _skip(self, tx: Connection, sync: InvoiceSync, **more: Any) -> None:
        self._save(tx, sync, state="skipped", error=None, live=self._live, **more)

    def _record(self, tx: Connection, sync: InvoiceSync, position: Position) -> bool:
        if not (there := position.of(sync.number)):
            return False
        remote = next((its for its in there if its.stands), there[-1])
        found = {"remote_id": remote.id, "url": remote.url, "paid_at": remote.paid_at}
        changed = self._save(tx, sync, state=remote.state, live=self._live, error=None, **found)
        if changed.state == "paid" != sync.state and not _was_settled_by_hand(position):
            outbox.announce(tx, "invoice.paid", [changed], self._log.now())
        return True

    def _save(self, tx: Connection, sync: InvoiceSync, **changes: Any) -> InvoiceSync:
        if (changed := replace(sync, **changes)) != sync:
            sync_queue.save(tx, [changed])
            self._syncs[sync.number] = changed
        if changed.state != sync.state:
            is_new = sync.state == "waiting" or sync.number in self.sent
            (self.sent if is_new else self.settled)[sync.number] = changed
        return changed

    def _take(self, step: Step) -> None:
        processor = self._link.processor
        match step:
            case Bill(number, is_held):
                outgoing = replace(self._outgoing(number), is_held=is_held)
                processor.bill(outgoing, partial(self._begun, number))
            case Credit(number, None, amount, turn):
                note = self._outgoing(number)
                given = amount.copy_negate()
                processor.change_balance(note.invoice, note.customer, given, turn, False)
            case Credit(number, against, amount, turn) if against:
                processor.credit(self._outgoing(number).invoice, against, amount, turn)
            case Adjust(number, customer, amount, turn):
                with self._log.database.read() as tx:
                    cause = self._documents.find(tx, number)
                processor.change_balance(cause, customer, amount, turn, True)
            case Waive(invoice, amount, turn):
                with self._log.database.read() as tx:
                    cause = self._documents.find(tx, invoice.number)
                processor.waive(cause, invoice, amount, turn)
            case ReportPayment(invoice, amount):
                processor.report_payment(invoice, amount)
            case Release(invoice):
                processor.release(invoice)
            case GiveUp(invoice):
                processor.give_up(invoice)
            case Discard(draft):
                processor.discard(draft)

    def _outgoing(self, number: str) -> Outgoing:
        with self._log.database.read() as tx:
            return outgoing_of(tx, self._link, self._syncs[number])

    def _begun(self, number: str, remote_id: str) -> None:
        with self._log.database.write() as tx:
            sync = sync_queue.find(tx, number)
            if not sync or sync.state != "waiting":
                raise _Overtaken
            self._save(tx, sync, remote_id=remote_id, live=self._live)


def _was_settled_by_hand(position: Position) -> bool:
    """Then `invoice.paid` was announced as the person recorded it."""
    settling = [its for its in position.own if its.amount > 0 or its.applied > 0]
    return bool(settling) and not settling[-1].processor and position.open <= 0
