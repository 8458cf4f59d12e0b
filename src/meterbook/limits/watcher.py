"""Acts on spend as it comes: top-ups, interim invoices and notices.

Any number of watchers may run. A document is issued only if the customer's revision is still the
one that it was worked out from, and issuing it changes that revision, so it is issued once.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from threading import Lock

from msgspec import Struct

from meterbook.accounts import account_store
from meterbook.catalog import catalog_store
from meterbook.events import outbox, sources
from meterbook.events.store.chain import Log
from meterbook.events.store.view import View
from meterbook.invoicing.close.charge_bound import LargeCharge, over_the_bound
from meterbook.invoicing.close.cutoff import are_restored
from meterbook.invoicing.close.isolation import blocked_by, may_be_one_accounts
from meterbook.invoicing.documents.standalone import UnitOfWork, in_unit_of_work
from meterbook.invoicing.late_usage import reviews
from meterbook.limits.interim_invoices import interims_due, issue_interim
from meterbook.limits.notices import Notice, held_notice, notices_of
from meterbook.limits.payers import Payer
from meterbook.limits.top_ups import low_balance, top_up
from meterbook.limits.tracker import MOST_KEPT, Tracker
from meterbook.metering.queries import Measurement

_READ_AT_ONCE = 500


class Acted(Struct):
    issued: list[str] = []  # the numbers of the top-ups' invoices, and of interim ones
    announced: int = 0
    failed: dict[str, str] = {}  # by customer, with the cause
    has_more: bool = False  # some customers have yet to be looked at


class _Outdated(Exception):
    """The customer has changed, and the tracker is about to see that."""


class SpendWatcher:
    def __init__(self, log: Log) -> None:
        self._log, self._tracker = log, Tracker(log, lambda payer: payer.is_watched)
        # To look at: those who have just changed, and then, after a start, everyone.
        self._stirred: dict[str, None] = {}
        self._unseen: dict[str, None] = {}
        self._told: set[tuple[str, str]] = set()
        self._lock = Lock()

    def act(self, log: Log, to_the_end: bool) -> Acted:
        """On what has happened since the last call. `log` names the actor."""
        acted = Acted()
        with self._lock:
            self._log = log
            try:
                self._act(acted)
                while to_the_end and acted.has_more:
                    self._act(acted)
            except BaseException:
                self._tracker.start_again()  # or what it has seen would never be acted on
                raise
        return acted

    def _act(self, acted: Acted) -> None:
        update, issued = self._tracker.step(), len(acted.issued)
        if update.catalog:
            self._stirred, self._unseen = {}, dict.fromkeys(self._everyone())
        self._stirred |= dict.fromkeys(update.stirred)
        changed = {name for name, standing in update.standings.items() if standing}
        wanted = [
            name for queue in (self._stirred, self._unseen) for name in islice(queue, _READ_AT_ONCE)
        ]
        for name in wanted:
            self._stirred.pop(name, None)
            self._unseen.pop(name, None)
        self._tracker.load(update, wanted)
        changed.update(name for name, standing in update.standings.items() if standing)
        acted.failed, notices = acted.failed | update.failed, list[Notice]()
        for name in sorted(changed & self._tracker.payers.keys()):
            try:
                notices += self._act_for(self._tracker.payers[name], update.cut, acted)
            except Exception as error:
                if not may_be_one_accounts(error):
                    raise
                acted.failed[name] = blocked_by(self._log, name, error).reason
        acted.announced += self._announce(notices)
        acted.has_more = bool(self._stirred or self._unseen or acted.issued[issued:])

    def _everyone(self) -> list[str]:
        with self._log.database.read() as tx:
            if catalog_store.current_catalog(tx).has_limits:
                return account_store.page_of_ids(tx, "", None)
            return account_store.watched(tx)

    def _act_for(self, payer: Payer, cut: int, acted: Acted) -> Sequence[Notice]:
        if not payer.periods:
            return []
        if large := self._over_the_bound(payer, cut):
            return [held_notice(large)]
        low = low_balance(payer)
        if low and low.to_sell:
            if self._issue(payer, acted, lambda unit: top_up(self._log, unit, low).invoice):
                return []  # their balance is about to be another
        else:
            for due in islice(interims_due(payer), 1):  # the next, after a new reading
                self._issue(payer, acted, partial(issue_interim, self._log, due=due))
        return list(notices_of(payer, low if low and not low.to_sell else None))

    def _over_the_bound(self, payer: Payer, cut: int) -> LargeCharge | None:
        view = View(self._log.database, cut)
        for period in payer.begun:
            about = period.open.subscription_id, period.terms, Measurement({}), period.rating
            if large := over_the_bound(view, *about):
                with self._log.database.read() as tx:
                    if not reviews.is_approved(tx, large):
                        return large
        return None

    def _issue(self, payer: Payer, acted: Acted, work: Callable[[UnitOfWork], str | None]) -> bool:
        """False if no document may be issued to them just now."""

        def if_unchanged(unit: UnitOfWork) -> str:
            stored = unit.snapshot.stored_account(payer.customer.id)
            is_same = stored.revision == payer.account.revision
            is_same &= unit.snapshot.version == self._tracker.last.version
            if not (is_same and (number := work(unit))):
                raise _Outdated
            return number

        with self._log.database.read() as tx:
            # Restored books may lack documents that the customer already has.
            if payer.customer.hold or are_restored(tx) or sources.open_gap(tx):
                return False
        with suppress(_Outdated):
            acted.issued.append(in_unit_of_work(self._log, payer.customer.id, str, if_unchanged))
        return True

    def _announce(self, notices: Iterable[Notice]) -> int:
        by_topic: dict[outbox.Topic, dict[str, object]] = defaultdict(dict)
        for topic, subject, fact in notices:
            if (topic, subject) not in self._told:
                by_topic[topic][subject] = fact
        count = sum(outbox.announce_new(self._log, *its) for its in by_topic.items())
        if len(self._told) > 4 * MOST_KEPT:
            self._told.clear()
        self._told.update((topic, subject) for topic, its in by_topic.items() for subject in its)
        return count
