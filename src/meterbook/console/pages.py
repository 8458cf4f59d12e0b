"""Renders pages, with the headers that keep a browser strict."""

from asyncio import to_thread
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any
from urllib.parse import quote, urlencode

from jinja2 import Environment
from litestar import Response

from meterbook.api.calls import Call
from meterbook.api.downloads import download
from meterbook.console import charts, filters, tables
from meterbook.console.remedies import in_the_console
from meterbook.console.tables import ROWS, Tables, rendering
from meterbook.invoicing.documents.rendering.templating import environment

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


class _Download(Response[str]):
    """It is written later, on a thread, since a long table would hold up other requests."""

    write: Callable[[], Response[bytes]]


def render(name: str, status: int = 200, **values: object) -> Response[str]:
    """A page that has no downloads."""
    return _html(_rendered(name, Tables(), values), status)


def answer(request: Call, name: str, status: int = 200, **values: object) -> Response[str]:
    """A page, or the one table of it that the request asks for."""
    its_tables = Tables.of(request) if status == 200 else Tables()
    if its_tables.wanted is None:
        return _html(_rendered(name, its_tables, values), status)
    later = _Download("")
    later.write = partial(_file, name, its_tables, values | {"ROWS": tables.rows_for(request)})
    return later


async def finish_download(response: Any) -> Any:
    """For a router's `after_request`."""
    return await to_thread(response.write) if isinstance(response, _Download) else response


def _html(html: str, status: int) -> Response[str]:
    return Response(html, status_code=status, media_type="text/html", headers=HEADERS)


def _file(name: str, its_tables: Tables, values: Mapping[str, object]) -> Response[bytes]:
    _rendered(name, its_tables, values)
    return download(its_tables.as_csv(), f"{its_tables.wanted}.csv", "text/csv")


def _rendered(name: str, its_tables: Tables, values: Mapping[str, object]) -> str:
    token = rendering.set(its_tables)
    try:
        return _templates().get_template(name).render(values)
    finally:
        rendering.reset(token)


def go_to(address: str) -> Response[str]:
    return Response("", status_code=303, media_type="text/html", headers={"Location": address})


def under(base: str, *parts: object, **query: object) -> str:
    """An address, in which each part and each value stays one."""
    path = "/".join([base, *(quote(str(part), safe="") for part in parts)])
    given = urlencode({name: value for name, value in query.items() if value})
    return f"{path}?{given}" if given else path


@cache
def _templates() -> Environment:
    templates = environment(__package__)
    templates.filters |= filters.FILTERS | {"in_the_console": in_the_console}
    templates.globals |= {
        "under": under,
        "between": filters.between,
        "money": tables.money,
        "page_tables": rendering.get,
        "columns_on_page": tables.columns_on_page,
        "html_cells": tables.html_cells,
        "charts": charts,
        "ROWS": ROWS,
    }
    return templates
