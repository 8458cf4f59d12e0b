"""What a person does about payment processors."""

from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

from msgspec.structs import replace

from meterbook.catalog import catalog_store
from meterbook.catalog.model import SyncRule
from meterbook.core import names
from meterbook.core.errors import Moved, NotFound, Refused, quoted
from meterbook.core.instants import When, instant_of
from meterbook.core.processor_names import ProcessorName
from meterbook.events.store.chain import Log
from meterbook.integrations.payments import progress
from meterbook.integrations.payments.comparison import differences
from meterbook.integrations.payments.processor import Failed, ProcessorLink
from meterbook.integrations.payments.sending import Sending, Synced
from meterbook.invoicing.documents import invoices, sync_queue
from meterbook.invoicing.documents.sync_queue import UNSETTLED, InvoiceSync
from meterbook.storage import schema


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
        if words := self._log.database.moved():  # it may have been paid or voided there since
            raise Moved(words)
        run = Sending(self._log, self._link(processor))
        earlier = run.never_queued(instant_of(since)) if since else []
        return run.run([*numbers, *earlier], dry_run, patient=False)

    def keep_up(self) -> int:
        """As the scheduler does it. Gives the number of documents sent."""
        runs = [
            Sending(self._log, self._link(name)).run([], False, patient=True, must_poll=False)
            for name in self._rules()
        ]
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

    def hear(self, processor: str, body: bytes, signature: str) -> None:
        """Take a webhook. It only says whom to ask about, and the next run asks."""
        rule = self._rules().get(processor) or SyncRule()
        link = ProcessorLink.to(processor, rule, self._settings, self._sandbox)
        if not (hint := link.processor.webhook(body, signature)):
            return
        with self._log.database.read() as tx:
            customers = progress.hinted_at(tx, processor, [hint])
        if customers:
            with progress.changing(self._log.database, processor) as (_, latest):
                latest.add(customers)

    def compared(self, after_a_run: bool = False) -> Iterator[tuple[str, str | None, str]]:
        """Where the two sides differ: the place, ours, and theirs.

        `after_a_run` keeps a payment of the last few minutes from counting as a difference.
        """
        for name in self._rules():
            try:
                link = self._link(name)
                if after_a_run:
                    Sending(self._log, link).run([], False, patient=True)
                yield from differences(self._log, link)
            except (Failed, Refused) as error:
                yield name, None, f"not checked: {error}"
