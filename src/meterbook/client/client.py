"""`Client`: what a producer calls."""

import atexit
import os
import time
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from pathlib import Path
from threading import RLock, get_ident
from typing import Self, get_args

import httpx

from meterbook.client import checks, events
from meterbook.client.caller import Caller
from meterbook.client.checks import CheckResult, Exact, Unreachable, WhenUnreachable
from meterbook.client.memory_spool import MemorySpool
from meterbook.client.sender import Problem, Sender, Settings, logger
from meterbook.client.spool import Spool
from meterbook.core.addresses import private_url
from meterbook.core.errors import Refused
from meterbook.core.instants import EARLIEST, Clock, rfc3339, system_clock, to_micros

_POLL_SECONDS = 0.01
_MOST_BYTES_ON_DISK, _MOST_BYTES_IN_MEMORY = 1 << 30, 64 << 20


class Client:
    """Records usage on disk at once, and delivers it in the background.

    `spool` is a folder on a local disk that outlives the process. Threads, forks and other
    processes with the same key may share it. With `spool=None`, events wait in memory instead,
    and those that are undelivered when the process ends are lost.
    """

    def __init__(
        self,
        url: str,
        key: str,
        *,
        spool: str | os.PathLike[str] | None,
        max_spool_bytes: int | None = None,
        batch_size: int = 1_000,
        flush_seconds: float = 1,
        heartbeat_seconds: float = 15,
        on_problem: Callable[[Problem], None] | None = None,
        allow_http: bool = False,
        clock: Clock = system_clock,
    ) -> None:
        if not ((key := key.strip()) and key.isascii() and key.isprintable()):
            raise Refused("the key is blank, or holds characters that no key has")
        if not 1 <= batch_size <= 10_000 or min(flush_seconds, heartbeat_seconds) <= 0:
            raise Refused("batch_size must be from 1 to 10,000, and the intervals above 0")
        address = private_url(url, allow_http=allow_http)
        tls = httpx.create_ssl_context()
        self._settings = Settings(
            address, key, tls, clock, batch_size, flush_seconds, heartbeat_seconds, on_problem
        )
        if max_spool_bytes is None:
            max_spool_bytes = _MOST_BYTES_IN_MEMORY if spool is None else _MOST_BYTES_ON_DISK
        folder = None if spool is None else Path(spool).expanduser().absolute()
        self._on_disk = Spool(folder, max_spool_bytes) if folder else None
        self._in_memory: dict[int, MemorySpool] = {}
        self._most_bytes, self._caller = max_spool_bytes, Caller(self._settings)
        self._senders: dict[int, Sender] = {}
        self._starting: dict[int, RLock] = {}
        self._tracking: set[int] = set()
        self._closed = False
        if self._on_disk:
            self._sender()
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def producer(self) -> str:
        """The name that the server knows this spool by."""
        return self._spool.producer

    @property
    def pending(self) -> int:
        """The events in the spool that the server has yet to acknowledge."""
        sent, added = self._spool.counts()
        return added - sent

    @property
    def last_error(self) -> str | None:
        """Why delivery is failing, if it is."""
        sender = self._senders.get(os.getpid())
        return sender.last_error if sender else None

    def track(
        self,
        customer: str,
        type: str,
        data: Mapping[str, object] | None = None,
        *,
        id: str | None = None,
        request_id: str | None = None,
        occurred_at: datetime | None = None,
    ) -> str:
        """Put an event in the spool, and give its id. If this raises, the event was not taken.

        Give `id` where your own code could report the same usage twice.
        """
        self._refuse_if_closed()
        if any(name is None or not str(name).strip() for name in (customer, type)):
            raise Refused("an event needs a customer and a type")
        if id is not None and not str(id).strip():
            raise Refused("the id is blank; leave it out to have one derived")
        is_time = isinstance(occurred_at, datetime) and occurred_at.utcoffset() is not None
        if occurred_at is not None and not (is_time and occurred_at >= EARLIEST):
            raise Refused("occurred_at must be a datetime with a time zone, from the year 2000 on")
        sender, spool, event = self._sender(), self._spool, dict[str, object]()

        def make(number: int) -> tuple[int, bytes]:
            micros = to_micros(at := occurred_at or self._settings.clock())
            if id is not None:
                own_id = id
            elif request_id:
                own_id = events.id_of_request(micros, customer, type, request_id)
            else:  # with no request to tell them by, equal events at one instant are still two
                own_id = events.derived_id(micros, customer, type, spool.producer, number, data)
            event.update(id=own_id, customer=customer, type=type, occurred_at=rfc3339(at))
            event.update({"request_id": request_id} if request_id else {}, data=data or {})
            if not self._on_disk:  # after `close`, no later client would find it
                self._refuse_if_closed()
            return micros, events.encoded(event)

        self._tracking.add(get_ident())
        try:
            number = spool.add(make)
        finally:
            self._tracking.discard(get_ident())
        # An event with a request_id may end a reservation.
        if request_id or number % self._settings.batch_size == 0:
            sender.hurry(number)
        return str(event["id"])

    def check(
        self,
        customer: str,
        *,
        when_unreachable: WhenUnreachable,
        feature: str | None = None,
        meter: str | None = None,
        dimensions: Mapping[str, str] | None = None,
        reserve: Exact | None = None,
        reserve_quantity: Exact | None = None,
        request_id: str | None = None,
        expires_in: timedelta | None = None,
        timeout: float = 2,
    ) -> CheckResult:
        """Ask whether a customer may go on, and reserve money or a quantity for the request.

        A mistake, such as a wrong key, raises `Refused` whatever `when_unreachable` says.
        """
        self._refuse_if_closed()
        if when_unreachable not in get_args(WhenUnreachable):
            raise Refused('when_unreachable must be "allow", "deny" or "raise"')
        request = checks.check_request(
            customer,
            feature=feature,
            meter=meter,
            dimensions=dimensions,
            reserve=reserve,
            reserve_quantity=reserve_quantity,
            request_id=request_id,
            expires_in=expires_in,
        )
        try:
            return self._caller.call("v1/checks", request, checks.check_result, timeout)
        except Unreachable as error:
            if when_unreachable == "raise":
                raise
            logger.warning("a check fell back on %r: %s", when_unreachable, error)
            return CheckResult(when_unreachable == "allow", "unreachable", str(error))

    def release(self, customer: str, request_id: str, *, timeout: float = 2) -> bool:
        """End the reservation of a request that will have no event. False if there was none."""
        self._refuse_if_closed()
        request = checks.release_request(customer, request_id)
        return self._caller.call("v1/checks/release", request, checks.released, timeout)

    def flush(self, timeout: float = 30) -> bool:
        """Wait until the server has all that was tracked so far. False if time ran out."""
        deadline, (_, added) = time.monotonic() + timeout, self._spool.counts()
        while self._spool.counts()[0] < added:
            if self._closed or time.monotonic() >= deadline:
                return False
            self._sender().wake.set()
            time.sleep(_POLL_SECONDS)
        return True

    def close(self, timeout: float = 10, *, sign_off: bool = True) -> bool:
        """Flush and stop. False if events stay in the spool, for the next client to send.

        Without `sign_off`, the source goes on waiting for this spool, as across a restart.
        With no disk there is no next client: it always signs off, and hands what it could not
        deliver to `on_problem`.
        """
        # A signal's handler may have interrupted `track`, whose lock a flush would wait for.
        if self._closed or get_ident() in self._tracking:
            return False
        atexit.unregister(self.close)
        # A fork that tracked nothing has nothing to finish.
        sender, spool = self._senders.get(os.getpid()), self._spool
        flushed = not sender or self.flush(timeout)
        self._closed = True
        if sender:
            sender.stopping.set()
            sender.wake.set()
            sender.join(timeout if flushed else 0)
            if isinstance(spool, MemorySpool):
                for event in spool.undelivered():
                    flushed = False
                    sender.report("undelivered", "the client closed, and has no spool", event)
            elif not flushed:
                logger.error("%d events stay in the spool at %s", self.pending, spool.folder)
            if flushed:
                sender.leave(max(timeout, 1), sign_off or not self._on_disk)
        self._caller.close()
        spool.close()
        return flushed

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise Refused("the client is closed")

    @property
    def _spool(self) -> Spool | MemorySpool:
        """In memory, each fork is a producer of its own, and leaves its parent's events alone."""
        if self._on_disk:
            return self._on_disk
        if (pid := os.getpid()) not in self._in_memory:
            self._in_memory.setdefault(pid, MemorySpool(self._most_bytes))
        return self._in_memory[pid]

    def _sender(self) -> Sender:
        """This process's own. No thread, and no lock that one held, comes through a fork."""
        with self._starting.setdefault(pid := os.getpid(), RLock()):
            if not (pid in self._senders and self._senders[pid].is_alive()):
                self._spool.join()
                (sender := Sender(self._spool, self._settings)).start()
                self._senders[pid] = sender
            return self._senders[pid]
