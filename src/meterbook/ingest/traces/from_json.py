"""Spans from OTLP's JSON encoding. Protobuf's own parser would misread its ids, which are hex."""

import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from meterbook.core.errors import InvalidFile
from meterbook.ingest.deliveries import bodies
from meterbook.ingest.traces import spans
from meterbook.ingest.traces.spans import Span, Value

_SCALARS = ("stringValue", "intValue", "doubleValue", "boolValue")
_IS_INTEGER = re.compile(r"-?[0-9]{1,19}").fullmatch


class _Message(Struct, rename="camel"):
    """Any field may be null or absent, and unknown fields are ignored."""


class _Pair(_Message):
    key: str | None = None
    value: dict[str, Any] | None = None


class _Status(_Message):
    code: int | str | None = None


class _Resource(_Message):
    attributes: list[_Pair] | None = None


class _Span(_Resource):
    trace_id: str | None = None
    span_id: str | None = None
    parent_span_id: str | None = None
    trace_state: str | None = None
    kind: int | str | None = None
    end: Annotated[int, Meta(ge=0, le=(1 << 63) - 1)] | None = field(
        default=None, name="endTimeUnixNano"
    )
    dropped_attributes_count: int | None = None
    status: _Status | None = None


class _Scope(_Message):
    spans: list[_Span] | None = None


class _Group(_Message):
    resource: _Resource | None = None
    scope_spans: list[_Scope] | None = None


class _Request(_Message):
    resource_spans: list[_Group] | None = None


def read(body: bytes) -> list[Span]:
    value = bodies.json_of(bodies.text_of(body))
    try:
        # Not strict, since 64-bit numbers come in quotes.
        request = msgspec.convert(value, _Request, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidFile(f"the body is not OTLP's JSON for traces: {error}") from None
    if value and "resourceSpans" not in value:  # a success would lose whatever it does hold
        raise InvalidFile("the body is not OTLP's JSON for traces: it has no `resourceSpans`")
    found = list[Span]()
    for group in request.resource_spans or ():
        resource = _attributes(group.resource or _Resource())
        found += (
            _span(span, resource) for scope in group.scope_spans or () for span in scope.spans or ()
        )
    return found


def _span(span: _Span, resource: dict[str, Value]) -> Span:
    return Span(
        (span.trace_id or "").lower(),
        (span.span_id or "").lower(),
        (span.parent_span_id or "").lower(),
        span.trace_state or "",
        span.end or 0,
        span.kind in (spans.CLIENT_KIND, "SPAN_KIND_CLIENT"),
        (span.status or _Status()).code in (spans.ERROR_STATUS, "STATUS_CODE_ERROR"),
        span.dropped_attributes_count or 0,
        spans.facts_of(_attributes(span), resource),
    )


def _attributes(owner: _Resource) -> dict[str, Value]:
    found = dict[str, Value]()
    for pair in owner.attributes or ():
        if pair.key and pair.key in spans.READ:
            for kind, value in (pair.value or {}).items():
                if kind == "intValue" and isinstance(value, str) and _IS_INTEGER(value):
                    found[pair.key] = int(value)
                elif kind in _SCALARS and isinstance(value, Value):
                    found[pair.key] = value
                elif value is not None:
                    found.setdefault(pair.key, spans.NOT_SCALAR)
    return found
