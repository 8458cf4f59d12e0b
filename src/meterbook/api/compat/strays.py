"""Errors outside the vendors' own routes, in a shape that the SDK which asked takes as one."""

from typing import Any

from litestar import Request, Response
from msgspec import to_builtins

from meterbook.api.compat import lago, metronome, stripe
from meterbook.api.problems import PROBLEM_JSON, answering, as_problem

_BY_PATH = {"/compat/lago/": lago.errors, "/compat/metronome/": metronome.errors}
# Stripe's Node SDK goes by the `error` key alone: without it, any status is a success.
_with_error_key = answering(
    lambda problem_details: to_builtins(problem_details) | stripe.error_of(problem_details),
    PROBLEM_JSON,
)


def answer(request: Request[Any, Any, Any], error: Exception) -> Response[str]:
    for prefix, errors in _BY_PATH.items():
        if request.scope["path"].startswith(prefix):
            return errors(request, error)
    is_stripe = request.headers.get("user-agent", "").startswith("Stripe/")
    is_unknown = "route_handler" not in request.scope
    return (_with_error_key if is_stripe or is_unknown else as_problem)(request, error)
