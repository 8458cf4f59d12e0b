"""OpenTelemetry's own SDK and exporters against the real server, on loopback."""

import os
import subprocess
import sys
from datetime import timedelta
from itertools import count

import pytest
from google.rpc.status_pb2 import Status
from opentelemetry import trace
from opentelemetry.exporter.otlp.json.http.trace_exporter import OTLPSpanExporter as JsonExporter
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

import llm_provider
from llm_provider import GPT, SECRET, billing_site, everything_kept, invoiced
from meterbook.api import committer
from meterbook.core import codec
from meterbook.core.instants import to_micros
from scenario import ROOT, catalog, lines, time

PROTOBUF = {"Content-Type": "application/x-protobuf"}
IN, OUT = "gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens"
TOTAL, CACHED = "gen_ai.usage.total_tokens", "gen_ai.usage.cache_read.input_tokens"
REASONING = "gen_ai.usage.reasoning.output_tokens"
OPERATION, RESPONSE_ID = "gen_ai.operation.name", "gen_ai.response.id"
CUSTOMER, REQUEST_ID = "meterbook.customer", "meterbook.request_id"
CHAT = {
    OPERATION: "chat",
    "gen_ai.provider.name": "openai",
    "gen_ai.request.model": "gpt-4o",
    "gen_ai.response.model": GPT,
    "gen_ai.input.messages": SECRET,
    IN: 100,
    OUT: 10,
    CUSTOMER: "acme",
}
LONG_ID = "chatcmpl-0123456789abcdefghij"
_ticks = count()


def span(changes=(), *, at=None, parent=None, state=None, resource=None, limits=None, **how):
    """A finished span of a call. A change to None leaves that attribute out."""
    attributes = {k: v for k, v in (CHAT | dict(changes)).items() if v is not None}
    provider = TracerProvider(ALWAYS_ON, Resource(resource or {}), False, span_limits=limits)
    if state:
        remote = trace.SpanContext(7, 7, True, trace_state=trace.TraceState.from_header([state]))
        parent = trace.NonRecordingSpan(remote)
    end = to_micros(at) if at else to_micros(time("03-10")) + next(_ticks)
    within = parent and trace.set_span_in_context(parent)
    made = provider.get_tracer("test").start_span(
        SECRET, within, attributes=attributes, start_time=1, **how
    )
    made.add_event("gen_ai.choice", {"content": SECRET})
    if "error.type" in attributes:
        made.set_status(trace.StatusCode.ERROR, SECRET)
    made.end(end * 1_000 + 999)
    return made


@pytest.fixture(params=[OTLPSpanExporter, JsonExporter], ids=["protobuf", "json"])
def exporting(request, monkeypatch):
    """Gives a function that exports to a site, through an exporter that the environment sets up."""

    def to(site):
        key = site.key("ingest", "traces")
        for name in [name for name in os.environ if name.startswith("OTEL_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", site.url)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", f"Authorization=Bearer%20{key}")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip")
        request.addfinalizer((exporter := request.param()).shutdown)

        def export(*spans):
            assert exporter.export(spans) is SpanExportResult.SUCCESS

        return export

    return to


def post(site, *spans):
    body = encode_spans(spans).SerializeToString()
    response = site.ingest.post("/v1/traces", content=body, headers=PROTOBUF)
    assert (response.status_code, response.headers["content-type"]) == (200, *PROTOBUF.values())
    return ExportTraceServiceResponse.FromString(response.content)


def stored(site):
    return sorted(site.shop.events.list(), key=lambda event: event.occurred_at)


def reasons(site):
    return [reject.reason for reject in sorted(site.shop.events.rejected(), key=lambda r: r.row)]


@pytest.mark.long
def test_spans_are_billed_at_list_prices_once(tmp_path, exporting):
    with billing_site(tmp_path) as site:
        now, million = site.shop.now, 1_000_000
        agent = span({OPERATION: "invoke_agent", IN: 3 * million, OUT: million}, at=now)
        claude = {"gen_ai.provider.name": "anthropic", "gen_ai.response.model": llm_provider.CLAUDE}
        written = {"gen_ai.usage.cache_write.input_tokens": million}
        spans = [
            span({IN: 100_000, CACHED: 40_000, OUT: 10_000}, at=now, parent=agent),
            span({**claude, **written, IN: 3 * million, CACHED: million, OUT: million}, at=now),
            agent,
        ]
        export = exporting(site)
        export(*spans)
        export(*reversed(spans))
        assert invoiced(site.shop) == {"acme": "7.65"}  # 0.30, and 1 + 0.10 + 1.25 + 5


OLD_NAMES = {
    **dict.fromkeys([OPERATION, "gen_ai.provider.name", "gen_ai.response.model", IN, OUT]),
    "gen_ai.system": "az.ai.openai",
    "gen_ai.usage.prompt_tokens": 100,
    "gen_ai.usage.completion_tokens": 10,
    "gen_ai.usage.cache_read_input_tokens": 30,
    "gen_ai.usage.cache_creation_input_tokens": 20,
    "gen_ai.openai.response.service_tier": "flex",
}
READ_AS = [
    ({}, {}),
    (
        OLD_NAMES,
        {"provider": "azure", "model": "gpt-4o", "service_tier": "flex"}
        | {"cache_read_tokens": 30, "cache_write_tokens": 20},
    ),
    ({"gen_ai.usage.prompt_tokens": 100, IN: "100", OUT: 10.0, "gen_ai.system": "x"}, {}),
    ({"gen_ai.provider.name": "gcp.vertex_ai"}, {"provider": "google"}),
    ({"meterbook.provider": "groq"}, {"provider": "groq"}),
    ({"openai.request.service_tier": "priority"}, {}),
    ({"gen_ai.response.model": ""}, {"model": "gpt-4o"}),
    ({CACHED: 60, REASONING: 4, TOTAL: 110}, {"cache_read_tokens": 60, "reasoning_tokens": 4}),
    ({CACHED: 60, TOTAL: 170}, {"cache_read_tokens": 60, "input_tokens": 160}),
    ({REASONING: 40, TOTAL: 150}, {"reasoning_tokens": 40, "output_tokens": 50}),
    ({OPERATION: "embeddings", OUT: None}, {"output_tokens": 0}),
    ({"error.type": "timeout", OUT: None}, {"output_tokens": 0, "failed": True}),
]


def test_what_a_span_is_read_as(site, exporting):
    export, spans = exporting(site), [span(changes) for changes, _ in READ_AS]
    export(*spans)
    export(*spans)
    usual = {"provider": "openai", "model": GPT, "input_tokens": 100, "output_tokens": 10}
    usual |= {"cache_read_tokens": 0, "cache_write_tokens": 0, "reasoning_tokens": 0}
    events = stored(site)
    assert [event.data for event in events] == [usual | more for _, more in READ_AS]
    context = spans[0].context
    assert events[0].id == f"{context.trace_id:032x}-{context.span_id:016x}"
    assert to_micros(events[0].occurred_at) == spans[0].end_time // 1_000
    assert not site.shop.events.conflicts()
    assert SECRET not in everything_kept(site.shop)


def test_whose_call_it_is(site, exporting):
    site.shop.customers.add("linked", external_ids=["42"])
    ours = {CUSTOMER: "of-resource", REQUEST_ID: "not-inherited"}
    exporting(site)(
        span({REQUEST_ID: "req-1"}, resource=ours),
        span({CUSTOMER: None}, resource=ours),
        span({CUSTOMER: 42}),
        span({CUSTOMER: ""}, resource=ours),
    )
    assert [(event.customer, event.request_id) for event in stored(site)] == [
        ("acme", "req-1"),
        ("of-resource", None),
        ("linked", None),
    ]
    assert len(reasons(site)) == 1


def test_spans_that_are_passed_over(site, exporting):
    no_usage = {IN: None, OUT: None}
    exporting(site)(
        *(span({OPERATION: name}) for name in ("invoke_agent", "invoke_workflow", "execute_tool")),
        span({OPERATION: None, **no_usage}),
        span({"error.type": "500", **no_usage}),
        span({CUSTOMER: None, **no_usage}),
        span({"meterbook.billable": False}),
        span({CUSTOMER: None}, resource={"meterbook.billable": "false"}),
    )
    assert (stored(site), reasons(site)) == ([], [])


def test_doubtful_spans_are_kept_as_rejects_without_their_content(site, exporting):
    doubtful = [
        (span({CUSTOMER: None}), "customer: is blank; set meterbook.customer"),
        (span({CUSTOMER: [SECRET]}), "customer: is blank"),
        (span({CUSTOMER: "a\0b"}), "control character"),
        (span({"gen_ai.provider.name": None}), "provider: is blank"),
        (span({"gen_ai.request.model": None, "gen_ai.response.model": None}), "model: is blank"),
        (span(state="a=b,ot=rv:0123456789abcd;th:08"), "sampled"),
        (span(state="ot=p:3;r:9"), "sampled"),
        (span(limits=SpanLimits(max_span_attributes=len(CHAT) - 1)), "lost attributes"),
        (span({IN: None, OUT: None}), "reports no usage"),
        (span({IN: 0, OUT: 0}), "reports no usage"),
        (span({OUT: None}), "output_tokens: is missing"),
        *((span({IN: bad}), "whole number") for bad in (-1, 1.5, True, "N/A", [SECRET], 1e300)),
        (span({CACHED: 101}), "must include the cached"),
        (span({REASONING: 11}), "must include the reasoning"),
        (span({TOTAL: 111}), "total_tokens"),
        (span({CACHED: 5, REASONING: 5, TOTAL: 115}), "total_tokens"),
        (span({OPERATION: "summarize"}), "not known to be a call"),
        (span({OPERATION: "invoke_agent"}, kind=trace.SpanKind.CLIENT), "an agent's tokens"),
        (span({OPERATION: None, "gen_ai.agent.name": "planner"}), "an agent's tokens"),
        (span(at=time("04-20")), "in the future"),
    ]
    unsampled = [span(state="ot=th:0"), span(state="not=th:8,ot=rv:1")]
    exporting(site)(*(made for made, _ in doubtful), *unsampled)
    # An exporter may reorder spans by their resources, but these all have the same.
    for reason, (_, expected) in zip(reasons(site), doubtful, strict=True):
        assert expected in reason
    assert len(stored(site)) == len(unsampled)
    assert SECRET not in everything_kept(site.shop)


def test_a_reject_is_counted_in_the_answer_and_can_be_mended(site):
    assert not post(site, span()).HasField("partial_success")
    answer = post(site, span(), span({CUSTOMER: None, IN: 7})).partial_success
    assert answer.rejected_spans == 1
    assert "meterbook.customer" in answer.error_message
    (reject,) = site.shop.events.rejected()
    assert site.send(codec.decode_exact(reject.content) | {"customer": "acme"}) == {"accepted": 1}
    assert [event.data["input_tokens"] for event in stored(site)] == [100, 100, 7]


def test_two_reports_of_one_response_are_billed_once(site):
    outer = span({RESPONSE_ID: LONG_ID})
    assert not post(site, span({RESPONSE_ID: LONG_ID}, parent=outer), outer).ByteSize()
    assert not post(site, span({RESPONSE_ID: LONG_ID})).ByteSize()
    differing = post(site, span({RESPONSE_ID: LONG_ID, OUT: 11})).partial_success
    assert (differing.rejected_spans, bool(differing.error_message)) == (0, True)
    assert [event.id for event in stored(site)] == [LONG_ID]
    assert len(site.shop.events.conflicts()) == 1


def test_calls_that_share_a_short_response_id_or_a_request_are_all_billed(site):
    spans = [
        *(span({RESPONSE_ID: "chatcmpl-7"}) for _ in range(2)),
        *(span({REQUEST_ID: "req-1"}, at=time("03-11")) for _ in range(2)),
    ]
    for batch in (spans, spans[::-1], spans[3:]):
        assert not post(site, *batch).ByteSize()
    assert sorted(event.request_id or "" for event in stored(site)) == ["", "", "", "req-1"]


def test_a_span_that_repeats_the_calls_inside_it_is_not_billed(site):
    wrapper, caller = span({IN: 200, OUT: 20}), span({IN: 7})
    between = span({OPERATION: None, IN: None, OUT: None}, parent=wrapper)
    inner = span(parent=between), span(parent=wrapper), span(parent=caller)
    answer = post(site, *inner, between, wrapper, caller).partial_success
    assert "repeats the tokens" in answer.error_message
    assert [event.data["input_tokens"] for event in stored(site)] == [7, 100, 100, 100]


def test_batches_out_of_order_and_a_source_that_has_no_calls(site):
    meter = '[meters.tokens]\nevent = "llm.call"\naggregation = "sum"\nvalue = "output_tokens"'
    terms = catalog(more=f'{meter}\n[sources.api]\nidle_after = "1h"')
    site.shop.terms(terms.replace('meter = "units"', 'meter = "tokens"'))
    site.at("04-01T05:00")
    post(site, span(at=time("04-01T04:00")))
    post(site, span({OUT: 50}, at=time("03-31T23:59")))
    assert not site.shop.close().issued
    site.at("04-01T07:00")
    post(site, span({OPERATION: "execute_tool"}, at=site.shop.now))
    (march,) = site.shop.close().issued
    assert str(march.total) == "50.00"
    post(site, span({OUT: 2}, at=time("03-31T23:58")))
    april = site.shop.invoice_on("05-02")
    assert lines(april) == [("usage", "10.00"), ("usage", "2.00", "Mar")]


def test_an_exporter_retries_when_the_server_fails(site, exporting, monkeypatch):
    real, failures = committer.commit, [RuntimeError("a passing fault")]

    def commit(*arguments):
        done = real(*arguments)
        if failures:
            raise failures.pop()
        return done

    monkeypatch.setattr(committer, "commit", commit)
    exporting(site)(span())
    assert (failures, len(stored(site))) == ([], 1)


def test_failures_are_statuses_in_the_encoding_of_the_request(site):
    def sent(body, client=site.ingest, path="/v1/traces", **headers):
        response = client.post(path, content=body, headers=PROTOBUF | headers)
        return response.status_code, Status.FromString(response.content).message

    assert sent(b"", site.with_key("mb_x")) == (401, "this key is unknown, or has been revoked")
    assert sent(b"", site.read)[0] == 403
    assert sent(b"") == (200, "")
    assert sent(b"\xff\xff")[0] == sent(b"", path="/v1/traces?backfill=x")[0] == 400
    assert sent(b"x", **{"Content-Encoding": "br"})[0] == 415
    assert sent(bytes(11 << 20))[0] == 413
    response = site.ingest.post("/v1/traces", content="{}", headers={"Content-Type": "text/plain"})
    assert response.status_code == 415
    for body in ([], {"resourceSpans": 1}, {"resource_spans": []}):
        response = site.ingest.post("/v1/traces", json=body)
        assert response.status_code == 400
        assert "not OTLP's JSON" in response.json()["message"]


def test_json_as_other_languages_write_it(site):
    def pairs(**more):
        values = {name: {"stringValue": value} for name, value in CHAT.items()}
        values |= {IN: {"intValue": 100}, OUT: {"intValue": "10"}, "empty": {}, **more}
        return [{"key": name, "value": value} for name, value in values.items()]

    end = to_micros(time("03-10") - timedelta(seconds=1)) * 1_000
    good = {"traceId": "AB" * 16, "spanId": "CD" * 8, "endTimeUnixNano": end, "status": None}
    spans = [
        {**good, "attributes": pairs(), "newField": 1},
        {**good, "spanId": "0" * 16, "attributes": pairs()},
        {**good, "endTimeUnixNano": None, "attributes": pairs()},
    ]
    body = {"resourceSpans": [{"scopeSpans": [{"spans": spans}, {}]}, {}]}
    answer = site.ingest.post("/v1/traces", json=body).json()
    assert answer["partialSuccess"]["rejectedSpans"] == "2"
    assert [event.id for event in stored(site)] == [f"{'ab' * 16}-{'cd' * 8}"]
    assert site.ingest.post("/v1/traces", json={}).json() == {}


@pytest.mark.long
@pytest.mark.parametrize("chosen", ["official", "openllmetry", "official openllmetry"])
def test_real_instrumentations_are_billed_exactly(tmp_path, chosen):
    with billing_site(tmp_path) as site, llm_provider.running() as provider:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": site.url,
            "OTEL_EXPORTER_OTLP_HEADERS": f"Authorization=Bearer%20{site.key('ingest')}",
            "OTEL_TRACES_SAMPLER": "always_on",
            "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "SPAN_ONLY",
        }
        app = [sys.executable, ROOT / "tests/support/traced_app.py", provider, SECRET]
        subprocess.run([*app, *chosen.split()], env=env, check=True)
        assert SECRET not in everything_kept(site.shop)
        # The stream that asks for no usage, from each; and the outer report of the embedding.
        both = " " in chosen
        expected = ["the call reports no usage"] * (1 + both)
        expected += ["it repeats the tokens of the calls inside it"] * both
        assert [reason.partition(";")[0] for reason in reasons(site)] == expected
        assert both or not site.shop.events.conflicts()
        assert invoiced(site.shop) == {
            **dict.fromkeys(["chat", "stream", "responses"], "0.30"),
            "embedding": "0.02",
            "claude": "0.24",
        }
