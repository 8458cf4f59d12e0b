"""Puts the pages together."""

from functools import cache
from importlib.resources import files
from typing import Any

from litestar import Response, Router, get
from litestar.types import ControllerRouterHandler

from meterbook.api.problems import problem_of
from meterbook.console import (
    contracts,
    customers,
    events,
    history,
    invoices,
    portal,
    reports,
    reviews,
    sessions,
)
from meterbook.console.pages import go_to, render
from meterbook.console.sessions import HOME
from meterbook.core.errors import Fields

_BRIEFLY = {"Cache-Control": "max-age=300"}


@get("/")
async def root() -> Response[str]:
    return go_to(HOME)


@cache
def _style() -> str:
    sheets = (("meterbook.invoicing.documents.rendering", "sheet.css"), (__package__, "pages.css"))
    return "".join(
        (files(package) / "templates" / name).read_text("utf-8") for package, name in sheets
    )


@get("/static/style.css")
async def style() -> Response[str]:
    return Response(_style(), media_type="text/css", headers=_BRIEFLY)


@get("/static/icon.svg")
async def icon() -> Response[bytes]:
    drawing = (files(__package__) / "templates/icon.svg").read_bytes()
    return Response(drawing, media_type="image/svg+xml", headers=_BRIEFLY)


def _on_a_form(fields: Fields) -> str:
    return " and ".join(f"“{name.replace('_', ' ').capitalize()}”" for name in fields.values)


def _explain(request: Any, error: Exception) -> Response[str]:
    problem = problem_of(error, _on_a_form)
    if problem.status == 401:
        return sessions.sign_in_first(request)
    if "user" in request.scope:
        return sessions.page(request, "problem.html", problem.status, problem=problem)
    return render("sign_in.html", problem.status, problem=f"Sorry: {problem.detail}.", then=None)


def not_found(request: Any) -> Response[str]:
    return render("not_found.html", 404, is_staff=not request.scope["path"].startswith("/portal"))


def routes() -> list[ControllerRouterHandler]:
    parts = (reports, invoices, reviews, customers, contracts, events, history)
    inside = Router(
        HOME,
        route_handlers=[sessions.sign_out, *(route for module in parts for route in module.ROUTES)],
        guards=[sessions.require_session],
    )
    console = Router(
        "/",
        route_handlers=[inside, sessions.sign_in_form, sessions.sign_in],
        exception_handlers={Exception: _explain},
    )
    return [root, style, icon, console, portal.router()]
