"""Puts the routes together."""

import asyncio
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from litestar import Litestar, Request, Response, Router, get
from litestar.datastructures import State
from litestar.types import ControllerRouterHandler

from meterbook.api import described, otlp
from meterbook.api.calls import Call, Service
from meterbook.api.compat import lago, metronome, openmeter, orb, strays, stripe
from meterbook.api.front import decode_path
from meterbook.api.gate import refuse_unknown_parameters, require_key
from meterbook.api.limits import Threads, writing
from meterbook.api.routes import (
    audit,
    billing,
    checks,
    commitments,
    contracts,
    events,
    ingestion,
    keys,
    ledger,
    payments,
    portal_links,
    probes,
    processor_webhooks,
    terms,
    webhooks,
)
from meterbook.api.uploads import LARGEST_BODY
from meterbook.core import codec


class ExactResponse(Response[Any]):
    """JSON as the commands print it."""

    def render(self, content: Any, media_type: str, enc_hook: Any = None) -> bytes:
        if isinstance(content, bytes | str) or content is None:
            return super().render(content or b"", media_type)
        return codec.encode(content).encode()


def version_one() -> Router:
    parts = (
        ingestion,
        checks,
        terms,
        billing,
        commitments,
        contracts,
        events,
        audit,
        ledger,
        payments,
        portal_links,
        keys,
        webhooks,
    )
    return Router(
        "/v1",
        route_handlers=[
            Router("/", route_handlers=module.ROUTES, tags=[module.__name__.rpartition(".")[2]])
            for module in parts
        ],
        guards=[require_key, refuse_unknown_parameters],
    )


def openapi_document() -> dict[str, Any]:
    """From an app of its own, whose pages, which load scripts from elsewhere, are never served."""
    app = Litestar(
        [version_one()],
        openapi_config=described.config(),
        request_class=Call,
        plugins=[described.DecimalsAreText()],
        logging_config=None,
    )
    return described.finished(app.openapi_schema.to_schema())


@get("/openapi.json", sync_to_thread=True)
def openapi() -> dict[str, Any]:
    return _described()


_described = cache(openapi_document)


async def _use_own_threads() -> None:
    asyncio.get_running_loop().set_default_executor(Threads())


async def _note_if_writing(request: Request[Any, Any, Any]) -> None:
    """This runs after the guards, so that checking a key never queues behind writers."""
    writing.set(request.method not in ("GET", "HEAD"))


def build(
    service: Service,
    more: Sequence[ControllerRouterHandler] = (),
    for_browsers: Callable[[Request[Any, Any, Any]], Response[str]] | None = None,
) -> Litestar:
    """`for_browsers` gives the page for an address that nothing serves."""

    def answer(request: Request[Any, Any, Any], error: Exception) -> Response[str]:
        is_lost = "route_handler" not in request.scope and request.method == "GET"
        if for_browsers and is_lost and request.headers.get("accept", "").startswith("text/html"):
            return for_browsers(request)
        return strays.answer(request, error)

    vendors = [module.router() for module in (stripe, openmeter, lago, orb, metronome)]
    compat = Router("/compat", route_handlers=vendors, guards=[require_key])
    # Stripe's Node SDK can be given a host and a port, but no path.
    at_the_root = Router("/", route_handlers=[stripe.router("/")], guards=[require_key])
    unversioned = [openapi, *probes.ROUTES, *processor_webhooks.ROUTES]
    return Litestar(
        [version_one(), compat, at_the_root, otlp.router(), *unversioned, *more],
        guards=[decode_path],
        on_startup=[_use_own_threads],
        before_request=_note_if_writing,
        state=State({"service": service}),
        request_class=Call,
        response_class=ExactResponse,
        request_max_body_size=LARGEST_BODY,
        exception_handlers={Exception: answer},
        openapi_config=None,
        logging_config=None,
    )
