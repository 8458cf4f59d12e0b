"""Errors as problem details (RFC 9457)."""

from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import Any

import structlog
from litestar import Request, Response
from litestar.exceptions import HTTPException
from msgspec import Struct

from meterbook.api.limits import Busy
from meterbook.core import codec, errors

PROBLEM_JSON = "application/problem+json"

_STATUSES: dict[type[errors.MeterbookError], int] = {
    errors.Unauthorized: 401,
    errors.NotFound: 404,
    errors.TooLarge: 413,
    errors.InvalidFile: 400,
    errors.RetroactiveEdit: 409,
    errors.Refused: 422,
    Busy: 429,
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "2"},
}
_logger = structlog.get_logger()


class ProblemDetails(Struct, frozen=True, omit_defaults=True):
    status: int
    title: str
    detail: str
    errors: Sequence[str] = ()

    @classmethod
    def of(cls, status: int, detail: str, errors: Sequence[str] = ()) -> "ProblemDetails":
        return cls(status, HTTPStatus(status).phrase, detail, errors)


def _in_a_request(fields: errors.Fields) -> str:
    return " and ".join(
        f"`{name}` set to {value}" if value.islower() else f"`{name}`"
        for name, value in fields.values.items()
    )


def problem_of(
    error: Exception, word: Callable[[errors.Fields], str] = _in_a_request
) -> ProblemDetails:
    """What may be said to the sender. The cause of a failure on this side goes to the log."""
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return ProblemDetails.of(status, error.worded(word), getattr(error, "problems", ()))
    if isinstance(error, HTTPException) and error.status_code < 500:
        listed = error.extra if isinstance(error.extra, list) else []
        mistakes = [f"{error.get('key') or 'body'}: {error['message']}" for error in listed]
        return ProblemDetails.of(error.status_code, "; ".join(mistakes) or error.detail, mistakes)
    if isinstance(error, errors.Unavailable):
        _logger.error("books unavailable", cause=str(error))
        return ProblemDetails.of(
            503, "the books or their stream cannot be used just now; it is safe to send this again"
        )
    _logger.error("request failed", exc_info=error)
    return ProblemDetails.of(500, "the server failed, and its log says why")


def answering(
    shape: Callable[[ProblemDetails], object], media_type: str = "application/json", **on_retry: str
) -> Callable[[Request[Any, Any, Any], Exception], Response[str]]:
    """An exception handler that gives each problem a shape."""

    def handle(_: Request[Any, Any, Any], error: Exception) -> Response[str]:
        problem = problem_of(error)
        headers = {**_HEADERS.get(problem.status, {}), **(getattr(error, "headers", None) or {})}
        if "Retry-After" in headers:
            headers |= {name.replace("_", "-"): value for name, value in on_retry.items()}
        body = codec.encode(shape(problem))
        return Response(body, status_code=problem.status, media_type=media_type, headers=headers)

    return handle


as_problem = answering(lambda problem: problem, PROBLEM_JSON)
