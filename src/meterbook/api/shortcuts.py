"""Takes the two requests that a gateway makes for each of its own straight to their handlers.

The framework's routing, and its parsing of parameters, cost as much as all the rest of one. Only
the plainest form comes this way, and it passes the same guard and the same limits as any other.
"""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any

import msgspec
from litestar import Litestar, Response
from litestar.exceptions import ValidationException
from litestar.handlers import HTTPRouteHandler

from meterbook.api.calls import Call
from meterbook.api.compat import strays
from meterbook.api.gate import require_key
from meterbook.api.routes import checks, ingestion
from meterbook.api.uploads import read_body
from meterbook.core import codec
from meterbook.operations.checks import CheckRequest

_decode_check = msgspec.json.Decoder(CheckRequest).decode
_JSON = b"content-type", b"application/json"


async def _deliver(request: Call) -> object:
    return await ingestion.deliver.fn(request)


async def _check(request: Call) -> object:
    with ExitStack() as held:
        body = await read_body(request, request.service.committer.bytes, held)
    try:
        asked = _decode_check(body)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise ValidationException(f"body: {error}") from None
    return await checks.check.fn(request, asked)


_ROUTES: dict[str, tuple[HTTPRouteHandler, Callable[[Call], Awaitable[object]]]] = {
    "/v1/events": (ingestion.deliver, _deliver),
    "/v1/checks": (checks.check, _check),
}


class Shortcuts:
    def __init__(self, app: Litestar) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if not ((route := _ROUTES.get(scope.get("path"))) and _is_plain(scope)):
            return await self._app(scope, receive, send)
        handler, work = route
        app = self._app
        scope.update(app=app, litestar_app=app, route_handler=handler, path_template=scope["path"])
        request = Call(scope, receive, send)
        try:
            await require_key(request, handler)
            answer = await work(request)
        except Exception as error:
            answer = strays.answer(request, error)
        if isinstance(answer, Response):
            return await answer.to_asgi_response(None, request)(scope, receive, send)
        body = codec.encode(answer).encode()
        headers = [_JSON, (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})
        return None


def _is_plain(scope: Any) -> bool:
    has_producer = any(name.startswith(b"meterbook-") for name, _ in scope["headers"])
    return scope["method"] == "POST" and not (scope["query_string"] or has_producer)
