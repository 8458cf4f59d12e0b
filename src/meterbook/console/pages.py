"""Renders pages, with the headers that keep a browser strict."""

import re
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, date, datetime, tzinfo
from decimal import Decimal
from functools import cache
from itertools import cycle
from typing import Any
from urllib.parse import quote, urlencode
from zoneinfo import ZoneInfo

from jinja2 import Environment
from litestar import Response
from markupsafe import Markup

from meterbook.console import charts
from meterbook.core import codec, display
from meterbook.core.instants import MICROSECOND
from meterbook.invoicing.documents.rendering.templating import environment
from meterbook.monitoring.lateness.spread import in_words, seconds

_POLICY = (
    "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self';"
    " base-uri 'none'; frame-ancestors 'none'"
)
HEADERS = {
    "Content-Security-Policy": _POLICY,
    # No path, since a portal's is its secret and proxies log the referrer.
    "Referrer-Policy": "strict-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "X-Frame-Options": "DENY",
    "X-Robots-Tag": "noindex",
}
ROWS = 50


def render(name: str, status: int = 200, **values: object) -> Response[str]:
    html = _templates().get_template(name).render(values)
    return Response(html, status_code=status, media_type="text/html", headers=HEADERS)


def go_to(address: str) -> Response[str]:
    return Response("", status_code=303, media_type="text/html", headers={"Location": address})


def under(base: str, *parts: object, **query: object) -> str:
    """An address, in which each part and each value stays one."""
    path = "/".join([base, *(quote(str(part), safe="") for part in parts)])
    given = urlencode({name: value for name, value in query.items() if value})
    return f"{path}?{given}" if given else path


def _when(instant: datetime | None, zone: tzinfo = UTC, exact: bool = False) -> Markup:
    if instant is None:
        return Markup("-")
    local = instant.astimezone(zone)
    words = f"{local.day} {local:%b %Y, %H:%M}{f':{local:%S}' * exact} {local:%Z}"
    return Markup('<time datetime="{}">{}</time>').format(instant.isoformat(), words)


def _day(when: date, zone: str = "UTC") -> str:
    return display.day(when.astimezone(ZoneInfo(zone)) if isinstance(when, datetime) else when)


def _between(earlier: datetime, later: datetime) -> str:
    return _long(seconds(max((later - earlier) // MICROSECOND, 0)))


def _long(length: Decimal | None) -> str:
    """A length of time, in its two largest units."""
    words = in_words(length if length is None or length < 10 else Decimal(int(length)))
    return " ".join(re.findall(r"[-0-9.]+[a-z]?", words)[:2])


def _cells(headers: Sequence[str]) -> Callable[[object], Markup]:
    """Gives each cell in turn its column's name, which a narrow screen shows beside it."""
    columns = cycle(headers)

    def cell(value: object) -> Markup:
        header, shown = next(columns), value if isinstance(value, str) else display.shown(value)
        kind = "number" if header.startswith(">") else "text"
        html = Markup('<td class="{}" data-label="{}"><div>{}</div></td>')
        return html.format(kind, header.removeprefix(">"), shown)

    return cell


def _clipped(text: str, longest: int = 400) -> str:
    return text if len(text) <= longest else f"{text[:longest]}…"


def _amounts(amounts: Mapping[str, Any]) -> str:
    return ", ".join(f"{display.shown(amount)} {name}" for name, amount in amounts.items())


@cache
def _templates() -> Environment:
    templates = environment(__package__)
    templates.filters |= {
        "shown": display.shown,
        "counted": display.counted,
        "named": display.named,
        "some": display.some,
        "long": _long,
        "when": _when,
        "day": _day,
        "amounts": _amounts,
        "clipped": _clipped,
        "json": lambda value: value if isinstance(value, str) else codec.encode(value),
    }
    templates.globals |= {
        "under": under,
        "between": _between,
        "cells": _cells,
        "charts": charts,
        "ROWS": ROWS,
    }
    return templates
