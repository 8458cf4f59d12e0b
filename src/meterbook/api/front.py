"""What every request passes on its way in and out."""

import time
from typing import Any
from urllib.parse import unquote

import structlog
from litestar.connection import ASGIConnection
from litestar.exceptions import ValidationException
from litestar.handlers import BaseRouteHandler
from litestar.types import ASGIApp

from meterbook.api.calls import Service
from meterbook.api.limits import writing

_HEADERS = [(b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")]
_UNLOGGED = ("/healthz", "/readyz", "/metrics")
_logger = structlog.get_logger()


class Front:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service, self._metrics = app, service, service.metrics

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        # Routed as it was sent, so that an id may hold a slash. `decode_path` finishes the job.
        scope["path"] = scope["raw_path"].decode("latin-1")
        writing.set(False)  # a request may inherit the context of the last on its connection
        started, status = time.perf_counter(), 0

        async def marking(message: Any) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, given = message["status"], dict(message["headers"])
                added = (header for header in _HEADERS if header[0] not in given)
                message["headers"] = [*message["headers"], *added]
                if status < 400 and scope["method"] != "GET" and not _is_for_senders(scope):
                    self._service.checker.note_change()
            await send(message)

        try:
            return await self._app(scope, receive, marking)
        finally:
            self._note(scope, status, time.perf_counter() - started)

    def _note(self, scope: Any, status: int, seconds: float) -> None:
        # The route and not the address, which may hold a secret or a customer's name.
        handler, path = scope.get("route_handler"), scope.get("path_template")
        route = f"{scope['method']} {path}" if handler else "none"
        self._metrics.requests.labels(route, status).observe(seconds)
        if status >= 400 or not (_is_for_senders(scope) or (handler and path in _UNLOGGED)):
            key = getattr(scope.get("user"), "name", None)
            _logger.info("request", route=route, status=status, ms=round(seconds * 1000), key=key)


def _is_for_senders(scope: Any) -> bool:
    handler = scope.get("route_handler")
    return bool(handler) and handler.opt.get("needs") in ("ingest", "gateway")


async def decode_path(connection: ASGIConnection[Any, Any, Any, Any], _: BaseRouteHandler) -> None:
    scope = connection.scope
    if b"%00" in scope["raw_path"] + scope["query_string"]:
        raise ValidationException("the address holds a NUL character")
    scope["path_params"] = {
        name: unquote(value) if isinstance(value, str) else value
        for name, value in scope["path_params"].items()
    }
