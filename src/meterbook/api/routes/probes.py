"""The routes for whatever watches the server."""

from litestar import Response, get

from meterbook.api.calls import Call
from meterbook.api.gate import require_scraping_key


@get("/healthz")
async def healthz() -> dict[str, str]:
    return {"status": "ok"}


@get("/readyz")
async def readyz(request: Call) -> dict[str, str]:
    await request.service.readiness.check()
    return {"status": "ready"}


@get("/metrics", sync_to_thread=True, guards=[require_scraping_key], needs="read")
def metrics(request: Call) -> Response[bytes]:
    text = request.service.metrics.text(with_books="user" in request.scope)
    return Response(text, media_type="text/plain; version=0.0.4")


ROUTES = [healthz, readyz, metrics]
