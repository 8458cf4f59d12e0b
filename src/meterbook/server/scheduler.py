"""Runs the routine and sends webhooks, beside any other servers on the same books."""

from collections.abc import Callable, Sequence
from concurrent.futures import wait
from functools import partial
from threading import Event, Thread
from uuid import uuid4

import httpx
import structlog

from meterbook.api.helpers import Helpers, Whereabouts
from meterbook.books import Books
from meterbook.core.errors import MeterbookError
from meterbook.core.instants import EPOCH, system_clock
from meterbook.events.store import chain
from meterbook.integrations.webhooks.dispatcher import WebhookDispatcher
from meterbook.monitoring.leases import LEASE, Leases
from meterbook.server.routine import Task
from meterbook.storage.database import Database

_TICK_SECONDS = 1
_ACTOR = "scheduler"
_logger = structlog.get_logger()


class Scheduler:
    def __init__(
        self, where: Whereabouts, database: Database, lanes: Sequence[Sequence[Task]]
    ) -> None:
        self._leases, self._dispatcher = (
            Leases(database, uuid4().hex),
            WebhookDispatcher(database, system_clock),
        )
        self._stopping = Event()
        self._sending: dict[int, Thread] = {}
        self._helpers = [Helpers(where, 1) for _ in lanes]
        steps = [partial(self._run_next, *pair) for pair in zip(lanes, self._helpers, strict=True)]
        self._database, self._watching = database, Helpers(where, 1, keeps_state=True)
        steps += [partial(self._watch_spend)] * bool(lanes)
        self._threads = [
            Thread(target=self._repeat, args=[step], daemon=True) for step in (*steps, self._post)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """A task that is running is cut short, and left for the next server."""
        self._stopping.set()
        for thread in [*self._threads, *self._sending.values()]:
            thread.join(2 * _TICK_SECONDS)
        for helpers in (*self._helpers, self._watching):
            helpers.close()

    def _repeat(self, step: Callable[[], bool]) -> None:
        """`step` says whether it found something to do."""
        failing = False
        while not self._stopping.is_set():
            try:
                busy, failing = step(), False
            except Exception as error:
                if not (failing or self._stopping.is_set()):
                    _log_failure("scheduler failed", error)
                busy, failing = False, True
            if not busy:
                self._stopping.wait(_TICK_SECONDS)

    def _run_next(self, lane: Sequence[Task], helper: Helpers) -> bool:
        tasks = {task.name: task for task in lane}
        if not (name := self._leases.claim(list(tasks), started := system_clock())):
            return False
        work, renewed = helper.start(_ACTOR, tasks[name]), started
        while wait([work], _TICK_SECONDS / 4).not_done:
            if self._stopping.is_set():
                self._leases.hold(name, EPOCH)
                return False
            if (now := system_clock()) > renewed + LEASE / 3:
                self._leases.hold(name, (renewed := now) + LEASE)
        try:
            result = work.result()
        except Exception as error:
            _log_failure("task failed", error, task=name)
            cause = str(error) if isinstance(error, MeterbookError) else type(error).__name__
            self._leases.failed(name, system_clock(), cause)
        else:
            self._leases.succeeded(name, tasks[name].every, started, now := system_clock(), result)
            _logger.info("task done", task=name, ms=round((now - started).total_seconds() * 1000))
        return True

    def _watch_spend(self) -> bool:
        """Every server does this, with no lease, so that the death of one delays nothing."""
        with self._database.read() as tx:
            if not chain.head_of(tx).watches_spend:
                return False
        acted = self._watching.start(_ACTOR, partial(Books.act_on_spend, all=False)).result()
        for number in acted.issued:
            _logger.info("invoiced on spend", number=number)
        for cause in acted.failed.values():
            _logger.error("spend could not be watched", cause=cause)
        return acted.has_more

    def _post(self) -> bool:
        """A thread for each endpoint, so that one which hangs delays no other."""
        for endpoint in self._dispatcher.endpoints_owed():
            if not (endpoint in self._sending and self._sending[endpoint].is_alive()):
                self._sending[endpoint] = Thread(target=self._post_to, args=[endpoint], daemon=True)
                self._sending[endpoint].start()
        return False

    def _post_to(self, endpoint: int) -> None:
        try:
            with httpx.Client() as http:
                while not self._stopping.is_set() and self._dispatcher.deliver_next(endpoint, http):
                    pass
        except Exception as error:
            _log_failure("webhook failed", error, webhook=endpoint)


def _log_failure(event: str, error: Exception, **about: object) -> None:
    if isinstance(error, MeterbookError):
        _logger.error(event, cause=str(error), **about)
    else:
        _logger.error(event, exc_info=error, **about)
