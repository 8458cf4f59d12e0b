"""Empties a spool into the server, on a thread of its own."""

import gzip
import json
import logging
import random
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from threading import Event, Thread
from typing import Any, Literal

import httpx

from meterbook.client.forks import Step
from meterbook.client.memory_spool import MemorySpool
from meterbook.client.receipts import NotTaken, problems_in
from meterbook.client.spool import Spool
from meterbook.core.instants import Clock, from_micros, rfc3339, to_micros

logger = logging.getLogger("meterbook.client")

_MOST_BYTES = 900_000  # under the 1 MiB that proxies allow by default
_TIMEOUT_SECONDS = 30
_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.25, 30
_HURRIED_WAIT_SECONDS = 0.05

Outcome = Literal["conflict", "rejected", "undelivered"]


@dataclass(frozen=True)
class Problem:
    """An event that will not be billed as it was sent."""

    outcome: Outcome
    reason: str
    event: dict[str, Any]


@dataclass(frozen=True)
class Settings:
    url: httpx.URL
    key: str = field(repr=False)
    tls: ssl.SSLContext
    clock: Clock
    batch_size: int
    flush_seconds: float
    heartbeat_seconds: float
    on_problem: Callable[[Problem], None] | None

    def connected(self, timeout: float = _TIMEOUT_SECONDS) -> httpx.Client:
        return httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {self.key}"},
            timeout=timeout,
            verify=self.tls,
            # A check that queued for a connection would make the server seem unreachable.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=20),
        )


class Sender(Thread):
    def __init__(self, spool: Spool | MemorySpool, settings: Settings) -> None:
        super().__init__(name="meterbook-sender", daemon=True)
        self.wake, self.stopping = Event(), Event()
        self.last_error: str | None = None
        self._spool, self._settings, self._batch_size = spool, settings, settings.batch_size
        self._beat_due, self._unforked = 0.0, Step()
        self._beat_error: str | None = None
        self._hurried = 0  # the number of the last event that should not wait for a full batch
        self._http = settings.connected()

    def run(self) -> None:
        failures = 0
        with self._http as http:
            while not self.stopping.is_set():
                self.wake.clear()
                try:
                    with self._unforked:
                        pause = 0 if self._step(http) else self._pause()
                except Exception as error:
                    self._wait_after(error, failures := failures + 1)
                else:
                    failures, self.last_error = 0, self._beat_error
                    self.wake.wait(pause)

    def hurry(self, number: int) -> None:
        self._hurried = max(self._hurried, number)
        self.wake.set()

    def leave(self, timeout: float, for_good: bool) -> None:
        """A last heartbeat. With no client and no event left, the source stops waiting for it."""
        try:
            with self._spool.leaving() as alone, self._settings.connected(timeout) as http:
                if alone and self._spool.is_producer:
                    sent, added = self._spool.counts()
                    self._beat(http, last=for_good and sent == added)
        except Exception as error:
            logger.warning("could not sign off, so the close will wait for this spool: %s", error)

    def _pause(self) -> float:
        """Short if a hurried event still waits, as when another process had the turn to send."""
        if self._spool.counts()[0] < self._hurried:
            return min(_HURRIED_WAIT_SECONDS, self._settings.flush_seconds)
        return self._settings.flush_seconds

    def _step(self, http: httpx.Client) -> bool:
        """Send one batch, and a heartbeat if one is due. Says whether to go straight on."""
        with self._spool.turn_to_send() as ours:
            if not (ours and self._spool.is_producer):
                return False
            self._spool.sync()
            # First, so that the source waits for this producer even if its events cannot get in.
            if time.monotonic() >= self._beat_due:
                self._beat_due = time.monotonic() + self._settings.heartbeat_seconds
                self._try_to_beat(http)
            first, events = self._spool.oldest(self._batch_size, _MOST_BYTES)
            if events:
                self._send(http, first, events)
        sent, added = self._spool.counts()
        return bool(events) and (sent < first + len(events) - 1 or added - sent >= len(events))

    def _send(self, http: httpx.Client, first: int, events: list[bytes]) -> None:
        response = http.post(
            "v1/events",
            content=gzip.compress(b"[%b]" % b",".join(events), 1),
            headers={
                "Content-Type": "application/json",
                "Content-Encoding": "gzip",
                "Meterbook-Producer": self._spool.producer,
                "Meterbook-First": str(first),
            },
        )
        if response.status_code == 413 and len(events) > 1:
            self._batch_size = len(events) // 2
            return
        if response.status_code == 413:
            self._set_aside(events[0])
        else:
            for outcome, reason, event in problems_in(response, events):
                self.report(outcome, reason, event)
        self._spool.acknowledge(first + len(events) - 1)

    def _set_aside(self, event: bytes) -> None:
        """It must not hold up those behind it, and the server has no copy."""
        where = self._spool.set_aside(event)
        self._batch_size = self._settings.batch_size
        self.report("rejected", f"too large for a proxy on the way; {where}", event)

    def report(self, outcome: Outcome, reason: str, event: bytes) -> None:
        problem = Problem(outcome, reason, json.loads(event, parse_float=Decimal))
        logger.error("event %r: %s: %s", problem.event["id"], outcome, reason)
        try:
            if self._settings.on_problem:
                self._settings.on_problem(problem)
        except Exception:
            logger.exception("on_problem failed")

    def _try_to_beat(self, http: httpx.Client) -> None:
        try:
            self._beat(http)
        except (NotTaken, httpx.HTTPError) as error:
            self._beat_error = _in_words(error)
            logger.warning("a heartbeat failed: %s", self._beat_error)
        else:
            self._beat_error = None

    def _beat(self, http: httpx.Client, last: bool = False) -> None:
        at = self._spool.vouchable(lambda: to_micros(self._settings.clock()))
        word = {"producer": self._spool.producer, "sent": self._spool.counts()[0], "last": last}
        response = http.post("v1/heartbeats", json={"at": rfc3339(from_micros(at)), **word})
        if response.status_code != 200:
            raise NotTaken(response)

    def _wait_after(self, error: Exception, failures: int) -> None:
        self.last_error = _in_words(error)
        logger.warning("will try again, and nothing is lost: %s", self.last_error)
        longest = min(_FIRST_WAIT_SECONDS * 2 ** min(failures, 10), _LONGEST_WAIT_SECONDS)
        asked = getattr(error, "wait_seconds", 0)
        self.stopping.wait(asked + random.uniform(longest / 4, longest))


def _in_words(error: Exception) -> str:
    return str(error) if isinstance(error, NotTaken) else f"{type(error).__name__}: {error}"
