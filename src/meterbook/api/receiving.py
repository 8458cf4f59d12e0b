"""From the body of a request to a durable delivery."""

from collections.abc import Callable
from contextlib import ExitStack

from meterbook.access import keys
from meterbook.api.calls import Call
from meterbook.api.gate import secret_of
from meterbook.api.uploads import read_body
from meterbook.core import names
from meterbook.core.errors import Unauthorized
from meterbook.ingest.deliveries.from_http import Caller, Delivery, Receipt

# For a route that delivers events.
DELIVERS = {"needs": "ingest", "rechecks_key": True}


def sender_of(request: Call, backfill: str | None = None, vendor: str | None = None) -> Caller:
    staged_as = None if backfill is None else names.required(backfill, "backfill name")
    return Caller(request.user, staged_as, vendor)


async def receive(request: Call, read: Callable[[bytes], Delivery]) -> tuple[Delivery, Receipt]:
    with ExitStack() as held:
        delivery = read(await read_body(request, request.service.committer.bytes, held))
        try:
            return delivery, await request.service.committer.deliver(delivery)
        except Unauthorized:
            request.service.senders.pop(keys.hashed(secret_of(request)), None)
            raise
