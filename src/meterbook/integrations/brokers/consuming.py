"""The consumer's loop. The books say where to read; the brokers say only who reads."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from threading import Event

from meterbook.core.errors import Unavailable
from meterbook.core.runtime.threads import CORES
from meterbook.core.runtime.worker import Worker
from meterbook.events import partitions
from meterbook.events.store.chain import Log
from meterbook.events.topics import Partition
from meterbook.ingest.deliveries import from_brokers
from meterbook.ingest.deliveries.from_brokers import Consumed, OffsetRange
from meterbook.integrations.brokers.subscription import Cursor, Subscription

_WAIT, _BETWEEN_ROUNDS, _AFTER_AN_OUTAGE = 0.2, 2, 2  # seconds
_WORTH_A_WORKER = 500  # messages in a batch

Goals = Mapping[int, Callable[[Cursor], bool]]


class Consumer:
    def __init__(
        self, log: Log, known_as: str, subscription: Subscription, warn: Callable[[str], None]
    ) -> None:
        self._log, self._known_as, self._warn = log, known_as, warn
        self._subscription, self._tally = subscription, Consumed()
        # One batch is committed while the next is read. Its offsets are compared and swapped, so
        # none can be stored on top of one that failed.
        self._committer, self._worker = ThreadPoolExecutor(1), Worker()
        self._committing: Future[set[int]] | None = None
        self._inspected: set[int] = set()  # the partitions that it had in the last round
        self._told: set[str] = set()
        self._has_joined = False

    def close(self) -> None:
        self._committer.shutdown()
        self._worker.close()

    def run(self, until_end: bool, batch: int, stop: Event) -> Consumed:
        subscription, due = self._subscription, 0.0
        known = subscription.declare(self._log)
        goals = {number: subscription.goal(number) for number in known} if until_end else {}
        while not stop.is_set():
            try:
                if (
                    time.monotonic() >= due
                    or subscription.own != self._inspected
                    or (until_end and self._may_be_done(goals))
                ):
                    known, due = self._round(), time.monotonic() + _BETWEEN_ROUNDS
                    if until_end and self._is_done(known, goals):
                        break
                self._take(subscription.read(batch, _WAIT))
            except Unavailable as error:
                if until_end:
                    raise
                self._warn(f"{error}; trying again")
                subscription.pause(set(subscription.own))
                due = 0.0
                stop.wait(_AFTER_AN_OUTAGE)
        self._settle()
        self._tally.lost = [
            loss for partition in self._report().values() if (loss := partition.loss)
        ]
        return self._tally

    def _may_be_done(self, goals: Goals) -> bool:
        cursors = self._subscription.cursors
        return bool(cursors) and all(goals[n](cursors[n]) for n in cursors.keys() & goals.keys())

    def _is_done(self, known: Mapping[int, Partition], goals: Goals) -> bool:
        own, cursors = self._subscription.own, self._subscription.cursors

        def is_done(partition: Partition) -> bool:
            number, cursor = partition.number, cursors.get(partition.number)
            is_in_doubt = number in own and not (cursor and cursor.is_confirmed)
            return goals[number](Cursor(partition.next, partition.last)) and not is_in_doubt

        return self._has_joined and all(known[n].loss or is_done(known[n]) for n in goals)

    def _take(self, moved: Sequence[OffsetRange]) -> None:
        count = sum(len(offset_range.messages) for offset_range in moved)
        worker = self._worker if count >= _WORTH_A_WORKER and CORES > 1 else None
        batch = from_brokers.validated(moved, self._log.now(), worker) if moved else ()
        self._settle()
        if batch:
            self._committing = self._committer.submit(
                from_brokers.commit, self._log, self._known_as, batch, self._tally
            )

    def _settle(self) -> None:
        """Wait for the commit that is under way, and raise what it did."""
        committing, self._committing = self._committing, None
        if committing and (stale := committing.result() & self._subscription.own):
            self._subscription.pause(stale)

    def _before_revoking(self) -> None:
        if self._committing:
            wait([self._committing])  # or the next owner would start from before it

    def _round(self) -> dict[int, Partition]:
        """Look for losses and ends, and read again from the books' place where reading stopped."""
        self._settle()
        subscription = self._subscription
        asked_at, known = self._log.now(), subscription.declare(self._log)
        self._has_joined = subscription.join(known.keys(), self._before_revoking)
        self._inspected = set(subscription.own)
        ends: dict[int, int | None] = {}
        paused = []
        for number in self._inspected & known.keys():
            partition, cursor = known[number], subscription.cursors.get(number)
            if cursor and (cursor.next, cursor.last) != (partition.next, partition.last):
                subscription.pause([number])  # another member has stored some of it
            finding, cursor = subscription.inspect(partition), subscription.cursors.get(number)
            if finding.lost_to is not None:
                subscription.pause([number])
                partitions.record_loss(self._log, partition, finding.lost_to)
            elif not cursor:
                paused.append(partition)
            is_confirmed = cursor.is_confirmed if cursor else not partition.last
            ends[number] = partition.next if finding.at_end and is_confirmed else None
        if paused:
            subscription.start(paused)
        if ends:
            partitions.found_ends(self._log, self._known_as, ends, asked_at)
        return self._report()

    def _report(self) -> dict[int, Partition]:
        """Tell the brokers what the books have, and a person what has been lost."""
        with self._log.database.read() as tx:
            known = partitions.of_topic(tx, self._known_as)
        own = [known[number] for number in sorted(self._subscription.own & known.keys())]
        if whole := [partition for partition in own if not partition.loss]:
            self._subscription.acknowledge(whole)
        for partition in own:
            if (loss := partition.loss) and loss not in self._told:
                self._told.add(loss)
                self._warn(loss)
        return known
