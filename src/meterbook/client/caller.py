"""Requests that the caller waits for, each within one deadline."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from threading import Thread
from typing import Any, TypeVar

import httpx

from meterbook.client import events
from meterbook.client.checks import Unreachable
from meterbook.client.forks import Step
from meterbook.client.sender import Settings
from meterbook.core.errors import Refused, Unauthorized

T = TypeVar("T")

# What a kept-alive connection gives if the server has just closed it.
_STALE = (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError)


class Caller:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._by_process: dict[int, httpx.Client] = {}  # a fork must not use its parent's sockets

    def call(
        self, path: str, request: Mapping[str, object], read: Callable[[Any], T], timeout: float
    ) -> T:
        """What `read` makes of the answer. The request must be one that is harmless to repeat."""
        if not timeout > 0:
            raise Refused("the timeout must be above 0")
        body, answered = events.encoded(request), Future[httpx.Response]()
        http = self._http()

        def post() -> None:
            try:
                with Step():
                    answered.set_result(_posted(http, path, body, timeout))
            except Exception as error:
                answered.set_exception(error)

        # On a thread, because httpx times each read and write apart, and DNS not at all.
        Thread(target=post, name="meterbook-call", daemon=True).start()
        try:
            response = answered.result(timeout)
        except TimeoutError:
            raise Unreachable(f"the server did not answer within {timeout} s") from None
        except httpx.HTTPError as error:
            raise Unreachable(f"the server cannot be reached: {error!r}") from error
        return _understood(response, read)

    def close(self) -> None:
        if http := self._by_process.pop(os.getpid(), None):
            http.close()

    def _http(self) -> httpx.Client:
        if (pid := os.getpid()) not in self._by_process:
            self._by_process.setdefault(pid, self._settings.connected())
        return self._by_process[pid]


def _posted(http: httpx.Client, path: str, body: bytes, timeout: float) -> httpx.Response:
    headers = {"Content-Type": "application/json"}
    request = http.build_request("POST", path, content=body, headers=headers, timeout=timeout)
    with suppress(*_STALE):
        return http.send(request)
    return http.send(request)


def _understood(response: httpx.Response, read: Callable[[Any], T]) -> T:
    status, detail = response.status_code, response.text[:300]
    with suppress(ValueError, LookupError, TypeError):
        if status == 200:
            return read(response.json())
        detail = response.json()["detail"]
    said = f"the server answered {status}: {detail}"
    # A redirect means a wrong address. Taken for an outage, it could allow everything for ever.
    if 300 <= status < 500 and status != 429:
        raise Unauthorized(said) if status == 401 else Refused(said)
    raise Unreachable(said)
