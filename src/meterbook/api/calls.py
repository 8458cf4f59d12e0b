"""What a handler is given: the request, its key, and the books as that key acts on them."""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from litestar import Request

from meterbook.access.keys import Key
from meterbook.api.committer import Committer
from meterbook.api.helpers import Helpers, Whereabouts
from meterbook.api.metrics import Metrics
from meterbook.books import Books

T = TypeVar("T")
P = ParamSpec("P")


class Service:
    """All that one server shares among its requests."""

    def __init__(self, where: Whereabouts) -> None:
        self.where, self.books = where, where.open("server")
        self.metrics = Metrics(self.books.log)
        self.committer = Committer(self.books.log, self.metrics)
        # The portal has its own, so that customers cannot keep the staff waiting.
        self.helpers, self.portal_helpers = Helpers(where, 3), Helpers(where, 2)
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
        return await self.service.helpers.call(self.user.name, work, *args, **kwargs)
