"""Requests that let someone in: keys, and links to the portal."""

from typing import TYPE_CHECKING, Annotated, cast

from meterbook.operations.request import OptionalReason, Request, about

if TYPE_CHECKING:
    from meterbook.access.keys import Key, KeyScope, NewKey
    from meterbook.access.portal import NewPortalLink
    from meterbook.books import Books


class KeyRequest(Request):
    name: Annotated[str, about("It is the actor in the history.", "NAME")]
    scope: Annotated[str, about("ingest, gateway, read, subscribe, approve or admin.", "SCOPE")]
    source: Annotated[
        str | None, about("The source that it speaks for. Default: the key's name.", "NAME")
    ] = None

    def run(self, books: "Books") -> "NewKey":
        return books.keys.create(self.name, cast("KeyScope", self.scope), self.source)


class KeyRevocation(Request):
    reason: OptionalReason = None

    def run(self, books: "Books", name: str) -> "Key":
        return books.keys.revoke(name, self.reason)


class LinkRequest(Request):
    customer: Annotated[str, about("Whose usage and invoices it shows.", "CUSTOMER")]
    expires_in: Annotated[str, about("Default: 30d.", "DURATION")] = "30d"

    def run(self, books: "Books") -> "NewPortalLink":
        return books.portal.create(self.customer, self.expires_in)
