"""From the body of a request to a durable delivery, within the stated limits."""

import asyncio
import gzip
import io
import zlib
from collections.abc import Callable
from contextlib import ExitStack

from litestar.exceptions import HTTPException

from meterbook import names
from meterbook.access import keys
from meterbook.api.calls import Call
from meterbook.api.gate import secret_of
from meterbook.errors import InvalidFile, TooLarge, Unauthorized
from meterbook.intake.deliveries import Delivery, Receipt, Sender

LARGEST_BODY = 10 << 20
_SLOWEST_SECONDS = 60

# For a route that delivers events.
DELIVERS = {"needs": "ingest", "delivers": True}


def sender_of(request: Call, backfill: str | None = None, vendor: str | None = None) -> Sender:
    staged_as = None if backfill is None else names.required(backfill, "backfill name")
    return Sender(request.user, staged_as, vendor)


async def receive(request: Call, read: Callable[[bytes], Delivery]) -> tuple[Delivery, Receipt]:
    with ExitStack() as held:
        delivery = read(await body_of(request, held))
        try:
            return delivery, await request.service.committer.deliver(delivery)
        except Unauthorized:
            request.service.senders.pop(keys.hashed(secret_of(request)), None)
            raise


async def body_of(request: Call, held: ExitStack) -> bytes:
    """The body, decompressed. It takes up room in the queue for as long as `held` lasts."""
    room, encoding = request.service.committer.bytes, request.headers.get("content-encoding", "")
    if encoding.lower() not in ("", "identity", "gzip", "x-gzip"):
        raise HTTPException("a body may be compressed only with gzip", status_code=415)
    _check_size(request.content_length or 0)
    body = bytearray()
    try:
        async with asyncio.timeout(_SLOWEST_SECONDS):
            while True:
                message = await request.receive()
                if message["type"] != "http.request":
                    raise InvalidFile("the sender hung up")
                body += message["body"]
                _check_size(len(body))
                held.enter_context(room.taken(len(message["body"])))
                if not message["more_body"]:
                    break
    except TimeoutError:
        raise HTTPException("the body took too long to come", status_code=408) from None
    if "gzip" not in encoding.lower():
        return bytes(body)
    try:
        plain = gzip.GzipFile(fileobj=io.BytesIO(body)).read(LARGEST_BODY + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidFile(f"the body is not whole gzip: {error}") from None
    _check_size(len(plain))
    held.enter_context(room.taken(len(plain)))
    return plain


def _check_size(size: int) -> None:
    if size > LARGEST_BODY:
        raise TooLarge(f"a body may be at most {LARGEST_BODY >> 20} MiB, also once decompressed")
