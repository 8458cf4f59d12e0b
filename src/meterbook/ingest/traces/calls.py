"""Which spans are calls to a model, and the event that each one gives."""

import re

from msgspec import Struct

from meterbook.core import llm_calls, names
from meterbook.core.errors import quoted
from meterbook.core.instants import from_micros, rfc3339
from meterbook.ingest.shapes import Record
from meterbook.ingest.traces.spans import Span, Value

_EMBEDDINGS = ("embeddings", "embedding")
_CALLS = ("chat", "text_completion", "generate_content", "completion", *_EMBEDDINGS)
# Whatever tokens these report are those of calls that have spans of their own.
_NOT_CALLS = (
    *("invoke_agent", "create_agent", "invoke_workflow"),
    *("execute_tool", "retrieval", "fetch_response"),
)
_COUNTS = (
    *("input_tokens", "output_tokens", "total_tokens"),
    *("cache_read_tokens", "cache_write_tokens", "reasoning_tokens"),
)
# Some servers number their responses from a small range, as in chatcmpl-417.
_IS_UNIQUE = re.compile(r"[0-9A-Za-z_][0-9A-Za-z_.:=/-]{19,999}").fullmatch
_IS_SPAN_ID = re.compile(r"(?!0+-)[0-9a-f]{32}-(?!0+$)[0-9a-f]{16}").fullmatch


class Call(Struct):
    span: Span
    event: Record
    by_response: bool  # its id is the provider's, which any other report of the call has too
    fault: str | None  # why it is rejected


def call_of(span: Span) -> Call | None:
    """None for a span that is passed over."""
    if not _is_for_billing(span):
        return None
    facts = span.facts
    response_id, span_id = _text(facts.get("response_id")), f"{span.trace_id}-{span.span_id}"
    by_response = bool(_IS_UNIQUE(response_id))
    data, bad_counts = _data(span)
    event = {
        "id": response_id if by_response else span_id if _IS_SPAN_ID(span_id) else "",
        "customer": _text(facts.get("customer")),
        "type": llm_calls.LLM_CALL,
        # A span is sent when it ends, so its end is nearer to the order of arrival than its start.
        "occurred_at": rfc3339(from_micros(span.end_nanos // 1_000)),
        "data": data,
    }
    if request_id := _text(facts.get("request_id")):
        event["request_id"] = request_id
    return Call(span, event, by_response, _doubt(span) or bad_counts or _lack(event))


def _operation(span: Span) -> str:
    return _text(span.facts.get("operation")).lower()


def _has_usage(span: Span) -> bool:
    return any(span.facts.get(name, 0) not in (0, "0") for name in _COUNTS)


def _is_for_billing(span: Span) -> bool:
    if str(span.facts.get("billable")).lower() == "false":
        return False
    operation = _operation(span)
    if _has_usage(span):
        return operation not in _NOT_CALLS or (operation == "invoke_agent" and span.is_client)
    # A customer's call that went well and tells no usage was not free.
    return operation in _CALLS and "customer" in span.facts and not span.failed


def _data(span: Span) -> tuple[Record, str | None]:
    """With what is wrong with the counts, if anything is. They then stay as they were reported."""
    facts = span.facts
    provider = _text(facts.get("real_provider")) or llm_calls.provider_id(
        _text(facts.get("provider"))
    )
    data: Record = {"provider": provider, "model": _text(facts.get("model"))}
    if tier := _text(facts.get("service_tier")):
        data["service_tier"] = tier
    if span.failed:
        data["failed"] = True
    reported: Record = {name: facts[name] for name in _COUNTS if name in facts}
    if span.failed or _operation(span) in _EMBEDDINGS:
        reported.setdefault("output_tokens", 0)
    try:
        return data | llm_calls.token_counts(reported), None
    except llm_calls.BadCounts as error:
        return data | {name: str(value)[:40] for name, value in reported.items()}, str(error)


def _doubt(span: Span) -> str | None:
    """Why billing this span might be wrong, however well it is formed."""
    if span.is_sampled:
        return "its trace is sampled, so other calls are missing; never bill from sampled traces"
    if span.dropped_attributes:
        return "the span has lost attributes; raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT"
    if not _has_usage(span):
        return "the call reports no usage; a stream may need `include_usage`"
    operation = _operation(span)
    if operation == "invoke_agent" or (not operation and "agent" in span.facts):
        return "an agent's tokens are not billed, since its calls may have spans of their own"
    if operation and operation not in _CALLS:
        return f"gen_ai.operation.name: {quoted(operation)} is not known to be a call to a model"
    return None


def _lack(event: Record) -> str | None:
    if not event["customer"]:
        return "customer: is blank; set meterbook.customer on the span or on its resource"
    if not event["data"]["provider"]:
        return "provider: is blank; set gen_ai.provider.name"
    if not event["data"]["model"]:
        return "model: is blank; set gen_ai.response.model or gen_ai.request.model"
    if not event["id"]:
        return "id: the span's trace id or span id is not valid"
    return None


def _text(value: Value | None) -> str:
    """Cut just past the longest id, so that what is too long is still refused as that."""
    is_name = isinstance(value, str) or type(value) is int
    return str(value).strip()[: names.LONGEST_ID + 1] if is_name else ""
