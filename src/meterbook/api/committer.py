"""Commits together the deliveries that came while the last commit was being made."""

import asyncio
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

from msgspec import Struct

from meterbook.api.limits import Room, in_time
from meterbook.api.metrics import Metrics
from meterbook.core.errors import Unavailable
from meterbook.events.store.chain import Log
from meterbook.ingest.deliveries.from_http import Delivery, Receipt, commit
from meterbook.ingest.deliveries.passing_on import Relay

MOST_WAITING_EVENTS = 100_000
MOST_WAITING_BYTES = 128 << 20
_MOST_IN_A_COMMIT = 20_000
_QUIET_TURNS, _LONGEST_GATHERING_SECONDS = 4, 0.006


class _Waiting(Struct, frozen=True):
    delivery: Delivery
    answer: asyncio.Future[Receipt]


class Committer:
    def __init__(self, log: Log, metrics: Metrics, relay: Relay) -> None:
        self.events, self.bytes = Room(MOST_WAITING_EVENTS), Room(MOST_WAITING_BYTES)
        self._log, self._metrics, self._relay = log, metrics, relay
        self._waiting: deque[_Waiting] = deque()
        self._writer = ThreadPoolExecutor(1, "committer")
        self._working: asyncio.Task[None] | None = None

    async def deliver(self, delivery: Delivery) -> Receipt:
        """Returns once the delivery is durable."""
        with self.events.taken(len(delivery.records), delivery.sender.key.name):
            self._waiting.append(waiting := _Waiting(delivery, asyncio.Future()))
            if self._working is None or self._working.done():
                self._working = asyncio.create_task(self._work())
            try:
                async with in_time():
                    return await waiting.answer
            finally:
                # They time out in the order that they came. A long stall must not fill the memory.
                while self._waiting and self._waiting[0].answer.cancelled():
                    self._waiting.popleft()

    async def _work(self) -> None:
        while self._waiting:
            await self._gather()
            group, events = [], 0
            while self._waiting and events < _MOST_IN_A_COMMIT:
                group.append(self._waiting.popleft())
                events += len(group[-1].delivery.records)
            work = self._writer.submit(self._commit, [waiting.delivery for waiting in group])
            for waiting, answer in zip(group, await asyncio.wrap_future(work), strict=True):
                if waiting.answer.cancelled():
                    continue
                if isinstance(answer, Receipt):
                    waiting.answer.set_result(answer)
                else:
                    waiting.answer.set_exception(answer)

    async def _gather(self) -> None:
        """Let requests that are already at the door join in. A commit would only hold them up."""
        deadline, quiet = monotonic() + _LONGEST_GATHERING_SECONDS, 0
        while quiet < _QUIET_TURNS and monotonic() < deadline:
            before = len(self._waiting)
            await asyncio.sleep(0)
            quiet = 0 if len(self._waiting) > before else quiet + 1

    def _commit(self, deliveries: Sequence[Delivery]) -> Sequence[Receipt | Exception]:
        try:
            committed = commit(self._log, deliveries, self._relay)
            self._metrics.committed(deliveries, committed)
        except Exception as error:
            if isinstance(error, Unavailable) or len(deliveries) == 1:
                return [error] * len(deliveries)
            # Whatever is wrong with one delivery must not fail the others.
            return [self._commit([delivery])[0] for delivery in deliveries]
        return committed.answers
