"""The routes about keys. They name no scope, so even the list is for an admin key alone."""

from litestar import get, post
from litestar.params import JSONBody

from meterbook.access.keys import Key, NewKey
from meterbook.api.calls import Call
from meterbook.api.paging import PAGE, AfterNumber, Limit, Name, Page, by_number
from meterbook.operations.access import KeyRequest, KeyRevocation


@get("/keys", sync_to_thread=True, summary="List keys")
def list_keys(request: Call, after: AfterNumber = 0, limit: Limit = PAGE) -> Page[Key]:
    return by_number(request.books.keys.list(), after, limit, lambda key: key.id)


# It takes no idempotency key, because the answer that was stored with it would hold the secret.
@post("/keys", status_code=200, sync_to_thread=True, summary="Make a key")
def create_key(request: Call, data: JSONBody[KeyRequest]) -> NewKey:
    """The secret is shown only this once."""
    return data.run(request.books)


@post("/keys/{name:str}/revoke", status_code=200, sync_to_thread=True, summary="Revoke a key")
def revoke_key(request: Call, name: Name, data: JSONBody[KeyRevocation | None] = None) -> Key:
    return (data or KeyRevocation()).run(request.books, name)


ROUTES = [list_keys, create_key, revoke_key]
