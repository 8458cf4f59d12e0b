"""`Client`: what a producer calls."""

import atexit
import os
import time
from collections.abc import Callable, Mapping
from datetime import datetime
from pathlib import Path
from threading import RLock, get_ident
from typing import Self

import httpx

from meterbook.client import events
from meterbook.client.sender import Problem, Sender, Settings, logger
from meterbook.client.spool import Spool
from meterbook.core.addresses import private_url
from meterbook.core.errors import Refused
from meterbook.core.instants import EARLIEST, Clock, rfc3339, system_clock, to_micros

_POLL_SECONDS = 0.01


class Client:
    """Records usage on disk at once, and delivers it in the background.

    `spool` is a folder on a local disk that outlives the process. Threads, forks and other
    processes with the same key may share it.
    """

    def __init__(
        self,
        url: str,
        key: str,
        *,
        spool: str | os.PathLike[str],
        max_spool_bytes: int = 1 << 30,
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
        self._spool = Spool(Path(spool).expanduser().absolute(), max_spool_bytes)
        self._senders: dict[int, Sender] = {}
        self._starting: dict[int, RLock] = {}
        self._tracking: set[int] = set()
        self._closed = False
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
        if self._closed:
            raise Refused("the client is closed")
        if any(name is None or not str(name).strip() for name in (customer, type)):
            raise Refused("an event needs a customer and a type")
        if id is not None and not str(id).strip():
            raise Refused("the id is blank; leave it out to have one derived")
        is_time = isinstance(occurred_at, datetime) and occurred_at.utcoffset() is not None
        if occurred_at is not None and not (is_time and occurred_at >= EARLIEST):
            raise Refused("occurred_at must be a datetime with a time zone, from the year 2000 on")
        sender, event = self._sender(), dict[str, object]()

        def make(number: int) -> tuple[int, bytes]:
            micros = to_micros(at := occurred_at or self._settings.clock())
            # With no request to tell them by, equal events at one instant are still two.
            which = (request_id,) if request_id else (self._spool.producer, number, data)
            own_id = events.derived_id(micros, customer, type, *which) if id is None else id
            event.update(id=own_id, customer=customer, type=type, occurred_at=rfc3339(at))
            event.update({"request_id": request_id} if request_id else {}, data=data or {})
            if number % self._settings.batch_size == 0:
                sender.wake.set()
            return micros, events.encoded(event)

        self._tracking.add(get_ident())
        try:
            self._spool.add(make)
        finally:
            self._tracking.discard(get_ident())
        return str(event["id"])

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
        """
        # A signal's handler may have interrupted `track`, whose lock a flush would wait for.
        if self._closed or get_ident() in self._tracking:
            return False
        atexit.unregister(self.close)
        # A fork that tracked nothing has nothing to finish.
        sender, flushed = self._senders.get(os.getpid()), True
        if sender and not (flushed := self.flush(timeout)):
            logger.error("%d events stay in the spool at %s", self.pending, self._spool.folder)
        self._closed = True
        if sender:
            sender.stopping.set()
            sender.wake.set()
            sender.join(timeout if flushed else 0)
            if flushed:
                sender.leave(max(timeout, 1), sign_off)
        self._spool.close()
        return flushed

    def _sender(self) -> Sender:
        """This process's own. No thread, and no lock that one held, comes through a fork."""
        with self._starting.setdefault(pid := os.getpid(), RLock()):
            if not (pid in self._senders and self._senders[pid].is_alive()):
                self._spool.join()
                (sender := Sender(self._spool, self._settings)).start()
                self._senders[pid] = sender
            return self._senders[pid]
