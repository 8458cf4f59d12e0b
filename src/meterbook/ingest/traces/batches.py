"""The records of one export, in which several spans may tell of one call."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from meterbook.core import codec
from meterbook.core.errors import TooLarge
from meterbook.ingest.deliveries.from_http import Caller, Delivery
from meterbook.ingest.faults import BadRow
from meterbook.ingest.shapes import Record
from meterbook.ingest.traces.calls import Call, call_of
from meterbook.ingest.traces.spans import Span

# An exporter drops a batch that is refused, so this is well above a Collector's usual 8,192.
_MOST_CALLS = 50_000
_DEEPEST = 32  # how far above a call another report of it is looked for

_SpanKey = tuple[str, str]


def delivery_of(sender: Caller, spans: Sequence[Span]) -> Delivery:
    calls = [call for span in spans if (call := call_of(span))]
    if len(calls) > _MOST_CALLS:
        raise TooLarge(f"a request may hold at most {_MOST_CALLS:,} calls; send smaller batches")
    _reject_wrappers([call for call in calls if not call.fault], spans)
    _keep_apart([call for call in calls if not call.fault])
    # Two instrumentations see one response at slightly different times, so only data is compared.
    untimed = [place for place, call in enumerate(calls) if call.by_response]
    return Delivery(sender, [_record(call) for call in calls], stamped=untimed)


def _record(call: Call) -> Record | BadRow:
    if not call.fault:
        return call.event
    where = f"span {call.span.span_id[:16]} of trace {call.span.trace_id[:32]}"
    return BadRow(f"{call.fault} ({where})", content=codec.encode(call.event))


def _reject_wrappers(calls: Sequence[Call], spans: Sequence[Span]) -> None:
    """A span with just the tokens of the calls inside it is a second report of them.

    It is rejected and not passed over: in another batch it would be billed, so someone must know.
    """
    parents = {(span.trace_id, span.span_id): span.parent_id for span in spans}
    by_span = {(call.span.trace_id, call.span.span_id): call for call in calls}
    inside: dict[_SpanKey, dict[str, Call]] = defaultdict(dict)
    for call in calls:
        if outer := next((key for key in _ancestors(call.span, parents) if key in by_span), None):
            inside[outer][call.event["id"]] = call
    for call in calls:
        inner = inside.get((call.span.trace_id, call.span.span_id), {})
        if _repeats(call, list(inner.values())):
            call.fault = "it repeats the tokens of the calls inside it; use one instrumentation"


def _repeats(outer: Call, inner: Sequence[Call]) -> bool:
    inner = [call for call in inner if call.event["customer"] == outer.event["customer"]]
    if [call.event["id"] for call in inner] in ([], [outer.event["id"]]):
        return False  # under one id, the log counts them once
    return all(
        outer.event["data"][name] == sum(call.event["data"][name] for call in inner)
        for name in ("input_tokens", "output_tokens")
    )


def _ancestors(span: Span, parents: Mapping[_SpanKey, str]) -> Iterator[_SpanKey]:
    parent_id = span.parent_id
    for _ in range(_DEEPEST):
        if not parent_id or parent_id == span.span_id:
            return
        yield span.trace_id, parent_id
        parent_id = parents.get((span.trace_id, parent_id), "")


def _keep_apart(calls: Sequence[Call]) -> None:
    """Calls of one request that end at one instant would be taken for repeats. One names it."""
    first = dict[tuple[str, str, str], str]()
    for event in (call.event for call in calls if "request_id" in call.event):
        moment = event["customer"], event["request_id"], event["occurred_at"]
        if first.setdefault(moment, event["id"]) != event["id"]:
            del event["request_id"]
