"""Addresses that keys and invoices may be sent to."""

from ipaddress import ip_address

import httpx

from meterbook.core.errors import Refused


def private_url(url: str, *, allow_http: bool = False) -> httpx.URL:
    """The address, if nobody on the way could read what is sent to it."""
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise Refused(f"the address is not a URL: {error}") from None
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise Refused("the address must start with https://")
    if parsed.port is not None and not 0 < parsed.port < 65_536:
        raise Refused(f"the address has the port {parsed.port}, which cannot exist")
    if parsed.scheme == "http" and not (allow_http or is_loopback(parsed.host)):
        raise Refused(f"plain http is only for this machine; use https for {parsed.host}")
    return parsed


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
