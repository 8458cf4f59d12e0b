"""OTLP/HTTP: the route that OpenTelemetry's exporters send spans to."""

from typing import Any

from google.protobuf import json_format
from google.rpc.status_pb2 import Status
from litestar import Request, Response, Router, post
from litestar.exceptions import HTTPException
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from meterbook.api.calls import Call
from meterbook.api.gate import refuse_unknown_parameters, require_key
from meterbook.api.problems import problem_of
from meterbook.api.receiving import DELIVERS, receive, sender_of
from meterbook.ingest.deliveries.from_http import Delivery
from meterbook.ingest.traces import batches, from_json, from_protobuf

_PROTOBUF, _JSON = "application/x-protobuf", "application/json"
_READERS = {_PROTOBUF: from_protobuf.read, _JSON: from_json.read}
_MOST_REASONS = 5
# An exporter would drop its batch on these, though sending it again is safe and may well work.
_WORTH_A_RETRY = (408, 500)
_RETRY = {"Retry-After": "1"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}


class _NoCalls(Exception):
    """An empty delivery would keep the source from going idle, and yet not move it."""


@post("/v1/traces", status_code=200, opt=DELIVERS)
async def export(request: Call) -> Response[bytes]:
    if not (read := _READERS.get(_media_type(request))):
        raise HTTPException(f"the Content-Type must be {_PROTOBUF} or {_JSON}", status_code=415)

    def delivery(body: bytes) -> Delivery:
        if not (made := batches.delivery_of(sender_of(request), read(body))).records:
            raise _NoCalls
        return made

    answer = ExportTraceServiceResponse()
    try:
        _, receipt = await receive(request, delivery)
    except _NoCalls:
        return _encoded(request, answer)
    if receipt.problems:  # a conflict is only a warning, since its call is billed
        reasons = dict.fromkeys(problem.reason for problem in receipt.problems)
        answer.partial_success.rejected_spans = receipt.rejected
        answer.partial_success.error_message = "; ".join(list(reasons)[:_MOST_REASONS])
    return _encoded(request, answer)


def _failure(request: Request[Any, Any, Any], error: Exception) -> Response[bytes]:
    problem = problem_of(error)
    status = 503 if problem.status in _WORTH_A_RETRY else problem.status
    return _encoded(request, Status(message=problem.detail), status)


def _media_type(request: Request[Any, Any, Any]) -> str:
    return request.content_type[0].lower()


def _encoded(request: Request[Any, Any, Any], message: Any, status: int = 200) -> Response[bytes]:
    """In the encoding of the request."""
    if _media_type(request) == _PROTOBUF:
        body, media_type = message.SerializeToString(), _PROTOBUF
    else:
        body, media_type = json_format.MessageToJson(message, indent=None).encode(), _JSON
    return Response(body, status_code=status, media_type=media_type, headers=_HEADERS.get(status))


def router() -> Router:
    return Router(
        "/",
        route_handlers=[export],
        guards=[require_key, refuse_unknown_parameters],
        exception_handlers={Exception: _failure},
    )
