"""What a person does about payment processors, and the check that both sides agree."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import get_args

from msgspec.structs import replace

from meterbook.catalog import catalog_store
from meterbook.catalog.model import SyncRule
from meterbook.core import names
from meterbook.core.decimals import plain
from meterbook.core.errors import NotFound, Refused, quoted
from meterbook.core.instants import When, instant_of
from meterbook.core.processor_names import ProcessorName
from meterbook.events.store.chain import Log
from meterbook.integrations.payments.processor import Failed, ProcessorLink, Remote
from meterbook.integrations.payments.sending import Sending, Synced
from meterbook.invoicing.documents import invoices, sync_queue
from meterbook.invoicing.documents.invoice import Invoice
from meterbook.invoicing.documents.sync_queue import UNSETTLED, InvoiceSync
from meterbook.storage import schema

_OVERDUE = timedelta(days=1)


def has_key(settings: Mapping[str, str]) -> bool:
    return any(settings.get(f"METERBOOK_{name.upper()}_KEY") for name in get_args(ProcessorName))


class Sync:
    def __init__(self, log: Log, settings: Mapping[str, str], sandbox: bool) -> None:
        self._log, self._settings, self._sandbox = log, settings, sandbox

    def _rules(self) -> dict[str, SyncRule]:
        with self._log.database.read() as tx:
            return catalog_store.current_catalog(tx).sync

    def _link(self, name: str) -> ProcessorLink:
        if name not in get_args(ProcessorName):
            raise NotFound(f"there is no payment processor {quoted(name)}")
        if (rule := self._rules().get(name)) is None:
            raise Refused(f"the catalog has no [sync.{name}]; add it, and apply the catalog")
        return ProcessorLink.to(name, rule, self._settings, self._sandbox)

    def run(
        self, processor: str, *numbers: str, since: When | None = None, dry_run: bool = False
    ) -> Synced:
        """Send what waits. `numbers` and `since` add documents from before a customer's link."""
        run = Sending(self._log, self._link(processor))
        earlier = run.never_queued(instant_of(since)) if since else []
        return run.run([*numbers, *earlier], dry_run, patient=False)

    def keep_up(self) -> int:
        """As the scheduler does it. Gives the number of documents sent."""
        runs = [Sending(self._log, self._link(rule)).run([], False, True) for rule in self._rules()]
        if problem := next((synced.problem for synced in runs if synced.problem), None):
            raise Failed(problem)
        return sum(len(synced.sent) for synced in runs)

    def list(self, customer: str | None = None, *, all: bool = False) -> Sequence[InvoiceSync]:
        """The documents that are yet to be sent or paid; or all that were ever queued."""
        wanted = [] if customer is None else [schema.documents.c.customer == customer]
        wanted += [] if all else [schema.invoice_syncs.c.state.in_(["waiting", *UNSETTLED])]
        with self._log.database.read() as tx:
            return sync_queue.load(tx, *wanted)

    def skip(self, number: str, reason: str) -> InvoiceSync:
        """Leave a document to be settled some other way."""
        reason = names.reason(reason)
        with self._log.database.write() as tx:
            invoices.find(tx, number)
            sync = sync_queue.find(tx, number)
            if not sync or sync.state not in ("waiting", "void"):
                raise Refused(f"{number} is not waiting to be sent, nor void at its processor")
            summary = f"{number} is not to be collected by {sync.processor}"
            self._log.decide(tx, "sync.skip", summary, reason, invoice=number)
            sync_queue.save(tx, [sync := replace(sync, state="skipped", error=None)])
        return sync

    def compared(self) -> Iterator[tuple[str, str | None, str]]:
        """Where the two sides differ: the place, ours, and theirs."""
        for name in self._rules():
            try:
                yield from self._compared(self._link(name))
            except (Failed, Refused) as error:
                yield name, None, f"not checked: {error}"

    def _compared(self, link: ProcessorLink) -> Iterator[tuple[str, str | None, str]]:
        live, now, database = link.is_live(), self._log.now(), self._log.database
        with database.read() as tx:
            owed = sync_queue.load(tx, schema.invoice_syncs.c.processor == link.name)
        ours, there = (
            {sync.number: sync for sync in owed if sync.live in (None, live)},
            defaultdict(list),
        )
        for remote in link.processor.every(
            link.real(min([now, *(sync.queued_at for sync in owed)]))
        ):
            there[remote.number].append(remote)
        for number in ours | there:
            with database.read() as tx:
                try:
                    invoice = invoices.find(tx, number).invoice
                except NotFound:
                    invoice = None
            if theirs := _apart(invoice, ours.get(number), there[number], now):
                issued = f"{plain(invoice.total)} {invoice.currency}" if invoice else None
                yield f"{number} at {link.name}", issued, theirs


def _apart(
    invoice: Invoice | None, ours: InvoiceSync | None, there: Sequence[Remote], now: datetime
) -> str | None:
    if ours and ours.state == "waiting":
        is_late = now - ours.queued_at > _OVERDUE
        return f"not sent: {ours.error or 'no run has tried'}" if is_late else None
    if not (standing := [remote for remote in there if remote.state not in ("draft", "void")]):
        return None if not ours or ours.state == "skipped" else "void" if there else "missing"
    if ours and ours.state == "skipped":
        return f"skipped here, but {standing[0].state} there as {standing[0].id}"
    found = [(remote.total, remote.currency, remote.checksum) for remote in standing]
    if invoice and found == [(invoice.total, invoice.currency, invoice.checksums.basis)]:
        return None
    return ", and ".join(
        f"{plain(remote.total)} {remote.currency} as {remote.id}" for remote in standing
    )
