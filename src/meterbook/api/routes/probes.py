"""The routes for whatever watches the server."""

from litestar import Response, get
from prometheus_client import generate_latest

from meterbook.api.calls import Call
from meterbook.api.gate import require_key


@get("/healthz")
async def healthz() -> dict[str, str]:
    return {"status": "ok"}


@get("/readyz")
async def readyz(request: Call) -> dict[str, str]:
    await request.service.readiness.check()
    return {"status": "ready"}


@get("/metrics", sync_to_thread=True, guards=[require_key], needs="read")
def metrics(request: Call) -> Response[bytes]:
    text = generate_latest(request.service.metrics.registry)
    return Response(text, media_type="text/plain; version=0.0.4")


ROUTES = [healthz, readyz, metrics]
