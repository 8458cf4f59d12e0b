"""What a handler is given: the request, its key, and the books as that key acts on them."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from litestar import Request

from meterbook.access.keys import Key
from meterbook.api.committer import Committer, Room
from meterbook.api.helpers import Helpers, Whereabouts, outcome
from meterbook.api.metrics import Metrics
from meterbook.books import Books

T = TypeVar("T")
P = ParamSpec("P")

_HELPERS, _MOST_WAITING_FOR_THEM = 2, 64


class Service:
    """All that one server shares among its requests."""

    def __init__(self, where: Whereabouts) -> None:
        self.where, self.books = where, where.open("server")
        self.metrics = Metrics(self.books.log)
        self.committer = Committer(self.books.log, self.metrics)
        self.helpers, self.heavy_work = Helpers(where, _HELPERS), Room(_MOST_WAITING_FOR_THEM)
        # By the hash of their secret. A commit checks that each is still valid.
        self.senders: dict[str, Key] = {}


class Call(Request[Key, Any, Any]):
    @property
    def service(self) -> Service:
        service: Service = self.app.state.service
        return service

    @property
    def books(self) -> Books:
        return self.service.books.acting_as(self.user.name)

    async def heavy(
        self, work: Callable[Concatenate[Books, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call a function of the books in a helper process."""
        with self.service.heavy_work.taken(1):
            started = self.service.helpers.start(self.user.name, partial(_on, work, args, kwargs))
            with suppress(Exception):
                await asyncio.wrap_future(started)
            return outcome(started)


def _on(work: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any], books: Books) -> T:
    return work(books, *args, **kwargs)
