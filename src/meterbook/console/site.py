"""Puts the pages together."""

from functools import cache
from importlib import import_module
from importlib.resources import files
from pkgutil import iter_modules
from typing import Any

from litestar import Response, Router, get
from litestar.types import ControllerRouterHandler

from meterbook.api.problems import problem_of
from meterbook.console import portal, sessions, staff
from meterbook.console.pages import finish_download, go_to, render
from meterbook.console.remedies import on_a_form
from meterbook.console.sessions import HOME

_DOCUMENTS = "meterbook.invoicing.documents.rendering"
_BRIEFLY = {"Cache-Control": "max-age=300"}


@get("/")
async def root() -> Response[str]:
    return go_to(HOME)


@cache
def _style() -> str:
    folders = (files(name) / "templates" for name in (_DOCUMENTS, __package__))
    sheets = (sheet for folder in folders for sheet in sorted(folder.iterdir(), key=str))
    return "".join(sheet.read_text("utf-8") for sheet in sheets if sheet.name.endswith(".css"))


@get("/static/style.css")
async def style() -> Response[str]:
    return Response(_style(), media_type="text/css", headers=_BRIEFLY)


@get("/static/icon.svg")
async def icon() -> Response[bytes]:
    drawing = (files(__package__) / "templates/icon.svg").read_bytes()
    return Response(drawing, media_type="image/svg+xml", headers=_BRIEFLY)


def _explain(request: Any, error: Exception) -> Response[str]:
    problem = problem_of(error, on_a_form)
    if problem.status == 401:
        return sessions.sign_in_first(request)
    if "user" in request.scope:
        told = {"problem": problem, "only_asked": request.method == "GET"}
        return sessions.page(request, "problem.html", problem.status, **told)
    return render("sign_in.html", problem.status, problem=f"Sorry: {problem.detail}.", then=None)


def not_found(request: Any) -> Response[str]:
    return render("not_found.html", 404, is_staff=not request.scope["path"].startswith("/portal"))


def _for_staff() -> list[ControllerRouterHandler]:
    found = iter_modules(staff.__path__)
    modules = (import_module(f"{staff.__name__}.{module.name}") for module in found)
    return [route for module in modules for route in getattr(module, "ROUTES", ())]


def routes() -> list[ControllerRouterHandler]:
    inside = Router(
        HOME,
        route_handlers=[sessions.sign_out, *_for_staff()],
        guards=[sessions.require_session],
        after_request=finish_download,
    )
    console = Router(
        "/",
        route_handlers=[inside, sessions.sign_in_form, sessions.sign_in],
        exception_handlers={Exception: _explain},
    )
    return [root, style, icon, console, portal.router()]
