"""Answers checks from memory, which a helper process keeps less than a second behind the books."""

import asyncio
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from time import monotonic

from msgspec import Struct
from msgspec.structs import replace

from meterbook.access import keys
from meterbook.access.keys import Key
from meterbook.api.helpers import Whereabouts
from meterbook.api.limits import Room, in_time
from meterbook.catalog import catalog_store
from meterbook.core.decimals import EXACT
from meterbook.core.errors import Damaged, Unauthorized
from meterbook.core.runtime.worker import Workers
from meterbook.events.store.chain import Log
from meterbook.limits.checks import Check, Position, Question
from meterbook.limits.operations import checks_tracker
from meterbook.limits.reserving import reserve
from meterbook.limits.standings import Standings
from meterbook.limits.tracker import Tracker, Update

_OLDEST_SECONDS = 0.95  # that an answer's snapshot may be when the check comes
_PAUSE_SECONDS = 0.25  # between steps, while no check waits for one
_IDLE_SECONDS = 60  # after the last check, at which the steps stop
_AMPLE = 100  # times a reservation
_MOST_WAITING = 20_000
_MOST_IN_A_STEP = 500  # names to read; more would keep all other checks waiting too long


class _Reserving(Struct, frozen=True):
    question: Question
    position: Position
    answer: asyncio.Future[Check]


class Checker:
    def __init__(self, where: Whereabouts, log: Log) -> None:
        self._where, self._log, self._standings = where, log, Standings()
        self._workers, self._threads = Workers(1), ThreadPoolExecutor(2, "checker")
        self._revoked: Collection[int] = ()
        self._failed: dict[str, str] = {}
        self._room, self._wanted = Room(_MOST_WAITING), dict[str, None]()
        self._stepping: asyncio.Task[None] | None = None
        self._stepped: asyncio.Future[None] | None = None  # what waiting checks wait for
        self._hurry = asyncio.Event()
        # By the monotonic clock: when the standings were read, and when the last check came.
        self._read_at = self._asked_at = self._changed_at = float("-inf")
        self._reserved_at: dict[str, float] = {}  # by payer, since the standings were read
        self._queue: list[_Reserving] = []
        self._reserving: asyncio.Task[None] | None = None

    def start(self) -> Future[None]:
        """Starting the helper takes longer than an SDK waits for a check."""
        return self._threads.submit(self._start)

    def _start(self) -> None:
        with self._workers.lend() as worker:
            worker.call(partial(_prepare, self._where))

    def note_change(self) -> None:
        """So that whoever changes the books through this server sees that in their next check."""
        self._changed_at = monotonic()

    def note_release(self, customer: str) -> None:
        if position := self._standings.position_of(customer):
            self._reserved_at[position.standing.payer] = monotonic()

    async def check(self, question: Question, key: Key) -> Check:
        self._asked_at = asked_at = monotonic()
        since = max(asked_at - _OLDEST_SECONDS, self._changed_at)
        position = self._standings.position_of(question.customer)
        if position and not question.reserves:
            since = max(since, self._reserved_at.get(position.standing.payer, since))
        elif question.reserves and not (position and self._is_ample(question, position)):
            since = asked_at  # near a limit, a reservation waits for all that came before it
        if not position or self._read_at < since:
            with self._room.taken(1, key.name):
                async with in_time():
                    position = await self._position_since(question.customer, since)
        if key.id in self._revoked:
            raise Unauthorized("this key has been revoked")
        question = self._standings.understood(question, position)
        if not (question.reserves and position.standing.is_limited(position.customer)):
            return self._standings.answer(question, position, self._log.now())
        with self._room.taken(1, key.name):
            self._queue.append(reserving := _Reserving(question, position, asyncio.Future()))
            if self._reserving is None or self._reserving.done():
                self._reserving = asyncio.create_task(self._reserve())
            async with in_time():
                return await reserving.answer

    def _is_ample(self, question: Question, position: Position) -> bool:
        sizes = question.reserve, question.reserve_quantity
        reserve, quantity = (EXACT.multiply(size, _AMPLE) for size in sizes)
        larger = replace(question, reserve=reserve, reserve_quantity=quantity)
        return self._standings.answer(larger, position, self._log.now()).allowed

    async def _position_since(self, name: str, since: float) -> Position:
        while True:
            self._wanted[name] = None
            self._stepped = stepped = self._stepped or asyncio.Future()
            self._hurry.set()
            if self._stepping is None or self._stepping.done():
                self._stepping = asyncio.create_task(self._keep_up())
            await asyncio.shield(stepped)
            if name in self._failed:
                raise Damaged(self._failed[name])
            if self._read_at >= since and (position := self._standings.position_of(name)):
                return position

    async def _keep_up(self) -> None:
        while self._stepped or monotonic() < self._asked_at + _IDLE_SECONDS:
            wanted, self._wanted = self._wanted, {}
            unread = [name for name in wanted if not self._standings.position_of(name)]
            later = set(unread[_MOST_IN_A_STEP:])
            now = [name for name in wanted if name not in later]
            started, failure = monotonic(), None
            try:
                update, self._revoked = await asyncio.wrap_future(
                    self._threads.submit(self._step, now)
                )
            except Exception as error:
                failure = error
            else:
                self._standings.apply(update)
                self._read_at, self._failed = started, update.failed
                self._reserved_at = {n: at for n, at in self._reserved_at.items() if at > started}
            if stepped := self._stepped:
                self._stepped = None
                stepped.set_exception(failure) if failure else stepped.set_result(None)
            with suppress(TimeoutError):
                async with asyncio.timeout(max(started + _PAUSE_SECONDS - monotonic(), 0.001)):
                    self._hurry.clear()
                    await self._hurry.wait()

    def _step(self, wanted: Collection[str]) -> tuple[Update, set[int]]:
        with self._workers.lend() as worker:
            update, revoked = worker.call(partial(_step, self._where, wanted))
        if update.catalog:
            with self._log.database.read() as tx:
                catalog_store.with_rate_cards(tx, update.catalog)
        return update, revoked

    async def _reserve(self) -> None:
        while group := [its for its in self._queue if not its.answer.cancelled()]:
            self._queue = []
            asked = [(its.question, its.position) for its in group]
            try:
                answers = await asyncio.wrap_future(self._threads.submit(reserve, self._log, asked))
            except Exception as error:
                for waiting in (its for its in group if not its.answer.cancelled()):
                    waiting.answer.set_exception(error)
                continue
            for waiting, answer in zip(group, answers, strict=True):
                self._reserved_at[waiting.position.standing.payer] = monotonic()
                if not waiting.answer.cancelled():
                    waiting.answer.set_result(answer)

    def close(self) -> None:
        self._workers.close()
        self._threads.shutdown(cancel_futures=True)


@cache
def _tracking(where: Whereabouts) -> tuple[Log, Tracker]:
    log = where.open("server").log
    return log, checks_tracker(log)


def _prepare(where: Whereabouts) -> None:
    _tracking(where)


def _step(where: Whereabouts, wanted: Collection[str]) -> tuple[Update, set[int]]:
    """In the helper process."""
    log, tracker = _tracking(where)
    with log.database.read() as tx:
        revoked = keys.revoked(tx)
    return replace(tracker.step(wanted), stirred=set()), revoked
