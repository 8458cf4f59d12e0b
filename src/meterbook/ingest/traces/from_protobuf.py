"""Spans from OTLP's binary encoding."""

from collections.abc import Iterable
from decimal import Decimal

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import KeyValue

from meterbook.core.errors import InvalidFile
from meterbook.ingest.traces import spans
from meterbook.ingest.traces.spans import Span, Value


def read(body: bytes) -> list[Span]:
    try:
        request = ExportTraceServiceRequest.FromString(body)
    except DecodeError as error:
        raise InvalidFile(f"the body is not OTLP's protobuf for traces: {error}") from None
    found = list[Span]()
    for group in request.resource_spans:
        resource = _attributes(group.resource.attributes)
        found += (
            Span(
                span.trace_id.hex(),
                span.span_id.hex(),
                span.parent_span_id.hex(),
                span.trace_state,
                span.end_time_unix_nano,
                span.kind == spans.CLIENT_KIND,
                span.status.code == spans.ERROR_STATUS,
                span.dropped_attributes_count,
                spans.facts_of(_attributes(span.attributes), resource),
            )
            for scope in group.scope_spans
            for span in scope.spans
        )
    return found


def _attributes(pairs: Iterable[KeyValue]) -> dict[str, Value]:
    found = dict[str, Value]()
    for pair in pairs:
        if pair.key in spans.READ and (kind := pair.value.WhichOneof("value")):
            value = getattr(pair.value, kind)
            if isinstance(value, float):
                value = Decimal(repr(value))
            found[pair.key] = value if isinstance(value, Value) else spans.NOT_SCALAR
    return found
