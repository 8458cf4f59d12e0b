"""The address at which the browser sees the console, which a proxy hides from the server."""

from contextlib import suppress
from urllib.parse import urlsplit

from meterbook.api.calls import Call
from meterbook.core.addresses import is_loopback


def origin_of(request: Call) -> str:
    """On any other machine the console works only over TLS, whatever the proxy says."""
    if stated := _stated(request):
        return stated
    return f"{'http' if _seems_plain_and_local(request) else 'https'}://{request.url.netloc}"


def is_plain_and_local(request: Call) -> bool:
    """Only `Origin` is the browser's word, so live books go by nothing else."""
    if stated := _stated(request):
        address = urlsplit(stated)
        return address.scheme == "http" and is_loopback(address.hostname or "")
    return request.service.books.sandbox and _seems_plain_and_local(request)


def _stated(request: Call) -> str | None:
    """A browser sends "null" if a proxy has added `Referrer-Policy: no-referrer`."""
    origin = request.headers.get("origin", "")
    with suppress(ValueError):
        if urlsplit(origin).scheme in ("http", "https"):
            return origin
    return None


def _seems_plain_and_local(request: Call) -> bool:
    # Believed from any address, since it can only make an answer stricter.
    behind_tls = "https" in request.headers.get("x-forwarded-proto", "")
    return not behind_tls and is_loopback(request.url.hostname or "")
