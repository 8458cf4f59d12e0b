"""The route on which Stripe says that something has changed. Its signature stands for a key."""

import asyncio

from litestar import post

from meterbook.api.calls import Call
from meterbook.api.limits import in_time
from meterbook.core.errors import TooLarge, Unauthorized

_LARGEST_EVENT = 1 << 20


@post("/webhooks/stripe", status_code=204)
async def stripe_webhook(request: Call) -> None:
    if not (signature := request.headers.get("stripe-signature")):
        raise Unauthorized("this needs a Stripe-Signature header")
    # Anyone can send a body here, so only a small one is read.
    length = request.content_length
    if length is None or length > _LARGEST_EVENT or "content-encoding" in request.headers:
        raise TooLarge("an event must be uncompressed, with a Content-Length of at most 1 MiB")
    body = await request.body()
    async with in_time():
        await asyncio.to_thread(request.service.books.sync.hear, "stripe", body, signature)


ROUTES = [stripe_webhook]
