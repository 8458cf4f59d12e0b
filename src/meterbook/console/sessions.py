"""Signing in to the console, and checking each request that follows."""

import re
from asyncio import to_thread
from hashlib import sha256
from secrets import compare_digest, token_hex
from typing import Any

from litestar import Response, get, post
from litestar.datastructures import Cookie
from litestar.exceptions import PermissionDeniedException
from litestar.handlers import BaseRouteHandler

from meterbook.access.keys import Key
from meterbook.api.calls import Call
from meterbook.api.paging import Text
from meterbook.console.forms import field
from meterbook.console.origins import is_plain_and_local
from meterbook.console.pages import answer, go_to, render, under
from meterbook.core.errors import Unauthorized

HOME, SIGN_IN = "/console", "/console/sign-in"
_COOKIE = "meterbook_session"
_IS_A_PAGE = re.compile(rf"{HOME}[/?][!-~]*").fullmatch  # and no other site's


async def require_session(request: Any, handler: BaseRouteHandler) -> None:
    secret = request.cookies.get(_COOKIE, "")
    key = secret and await to_thread(request.service.books.pass_holder, secret, "session")
    if not key:
        raise Unauthorized("sign in")
    request.scope["user"] = key
    changes = request.method != "GET"
    if changes:
        _refuse_other_sites(request)
        token = (await field(request, "csrf")).partition("_")[0]
        if not compare_digest(token.encode(), _token(request).encode()):
            raise PermissionDeniedException("that form is out of date; go back and reload it")
    if not key.may(needs := handler.opt.get("needs", "approve" if changes else "read")):
        raise PermissionDeniedException(f"this needs the scope {needs}; your key has {key.scope}")


def _token(request: Call) -> str:
    """Only a page of this session can hold it, and it does not give the session away."""
    return sha256(f"csrf {request.cookies[_COOKIE]}".encode()).hexdigest()


def _refuse_other_sites(request: Call) -> None:
    if request.headers.get("sec-fetch-site", "same-origin") not in ("same-origin", "none"):
        raise PermissionDeniedException("that form was sent from another site")


def page(request: Call, name: str, status: int = 200, **values: object) -> Response[str]:
    """A page of the console, for whoever is signed in."""
    books = request.service.books
    csrf = f"{_token(request)}_{token_hex(8)}"  # its end tells this page's forms from another's
    frame = {"key": request.user, "csrf": csrf, "here": request.scope["path"]}
    frame |= {"sandbox": books.sandbox, "now": books.present()}
    return answer(request, name, status, **frame, **values)


def sign_in_first(request: Any) -> Response[str]:
    """And then come back, unless it was a form that was sent."""
    path, query = request.scope["raw_path"].decode("latin-1"), request.url.query
    asked = f"{path}?{query}" if query else path
    return go_to(under(SIGN_IN, then=asked if request.method == "GET" and asked != HOME else None))


def _signed_in(request: Call, key: Key, then: str = "") -> Response[str]:
    session = request.service.books.issue_pass(key, "session")
    response = go_to(then if _IS_A_PAGE(then) else HOME)
    secure = not is_plain_and_local(request)  # there, Safari drops a Secure cookie
    response.set_cookie(Cookie(_COOKIE, HOME, session.secret, secure=secure, httponly=True))
    return response


@get(SIGN_IN, sync_to_thread=True)
def sign_in_form(request: Call, link: Text = None, then: Text = None) -> Response[str]:
    books = request.service.books
    if link and (key := books.pass_holder(link, "link")) and books.end_pass(link):
        return _signed_in(request, key)
    problem = link and "That link has been used, or has expired."
    return render("sign_in.html", 401 if link else 200, problem=problem, then=then)


@post(SIGN_IN)
async def sign_in(request: Call) -> Response[str]:
    _refuse_other_sites(request)
    key = await to_thread(
        request.service.books.keys.identify, (await field(request, "key")).strip()
    )
    then = await field(request, "then")
    if key and key.may("read"):
        return await to_thread(_signed_in, request, key, then)
    problem = "An ingest key cannot read." if key else "That key is unknown, or has been revoked."
    return render("sign_in.html", 403 if key else 401, problem=problem, then=then)


@post("/sign-out", sync_to_thread=True, needs="read")
def sign_out(request: Call) -> Response[str]:
    request.service.books.end_pass(request.cookies[_COOKIE])
    (response := go_to(SIGN_IN)).delete_cookie(_COOKIE, HOME)
    return response
