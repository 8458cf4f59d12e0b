"""Reads the body of a request, within the stated limits."""

import asyncio
import gzip
import io
import zlib
from contextlib import ExitStack
from typing import Any

from litestar import Request
from litestar.exceptions import HTTPException

from meterbook.api.limits import Room
from meterbook.core.errors import InvalidFile, TooLarge

LARGEST_BODY = 10 << 20
_SLOWEST_SECONDS = 60


async def read_body(request: Request[Any, Any, Any], room: Room, held: ExitStack) -> bytes:
    """The body, decompressed. It takes up room for as long as `held` lasts."""
    sender = getattr(request.scope.get("user"), "name", "")
    encoding = request.headers.get("content-encoding", "")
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
                held.enter_context(room.taken(len(message["body"]), sender))
                if not message.get("more_body"):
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
    held.enter_context(room.taken(len(plain), sender))
    return plain


def _check_size(size: int) -> None:
    if size > LARGEST_BODY:
        raise TooLarge(f"a body may be at most {LARGEST_BODY >> 20} MiB, also once decompressed")
