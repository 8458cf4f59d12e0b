"""The LiteLLM callback: its rules alone, and then inside the real SDK and the real proxy."""

import json
import re
import shutil
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest

import llm_provider
from llm_provider import SECRET, billing_site, everything_kept, invoiced
from meterbook.client.litellm_calls import CUSTOMERS, usage_of
from scenario import ROOT, time
from served import eventually, free_port

BIN, PROGRAMS = ROOT / ".venv/litellm/bin", ROOT / "tests/sdks/litellm"
# Without these, LiteLLM fetches its lists from the web.
_LISTS = "MODEL_COST_MAP ANTHROPIC_BETA_HEADERS AUTOROUTER_PRESETS BLOG_POSTS POLICY_TEMPLATES"
OFFLINE = {f"LITELLM_LOCAL_{name}": "True" for name in _LISTS.split()}
OFFLINE |= {"HF_HUB_OFFLINE": "1", "LITELLM_MODE": "PRODUCTION"}
NO_TOKENS = {"prompt_tokens": 0, "completion_tokens": 0}


def usage(customer=CUSTOMERS["metadata"], bill_cache_hits=False, request_id="req-1", **changes):
    call = {
        "id": "chatcmpl-1",
        "litellm_call_id": "c1",
        "call_type": "acompletion",
        "status": "success",
        "startTime": 1773100800.123457,
        "messages": SECRET,
        "custom_llm_provider": "bedrock",
        "prompt_tokens": 100,
        "completion_tokens": 10,
        "model_map_information": {"model_map_key": "bedrock/eu-west-1/nova"},
    }
    given = {"meterbook_customer": "acme", "meterbook_request_id": request_id}
    logged = {"model": "nova", "litellm_params": {"metadata": given}}
    return usage_of(logged | {"standard_logging_object": call | changes}, customer, bill_cache_hits)


def test_a_call_gives_an_event():
    older = {"cache_read_input_tokens": 30, "cache_creation_input_tokens": 20}
    made = usage(metadata={"usage_object": older}, response={"service_tier": "flex"})
    assert (made.customer, made.type, made.request_id) == ("acme", "llm.call", "req-1")
    assert made.occurred_at == time("03-10T00:00:00.123457")
    assert made.data == {
        "provider": "aws",
        "model": "nova",
        "service_tier": "flex",
        "reasoning_tokens": 0,
        "input_tokens": 100,
        "output_tokens": 10,
        "cache_read_tokens": 30,
        "cache_write_tokens": 20,
    }


def test_only_the_same_attempt_has_the_same_id():
    assert usage() == usage(endTime=1773100900.0)
    others = {"id": ""}, {"litellm_call_id": None}, {"startTime": 1773100800.2}, {"status": "x"}
    assert len({usage(**other).id for other in ({}, *others)}) == 5


def test_what_is_free():
    assert usage(status="failure", **NO_TOKENS) is None
    assert usage(call_type="afile_list", **NO_TOKENS) is None
    assert usage(cache_hit=True) is None
    assert usage(cache_hit=True, bill_cache_hits=True).data["cache_hit"] is True


def test_a_request_is_named_only_by_a_success_with_a_plain_id():
    broken = usage(status="failure")
    assert (broken.type, broken.data["failed"], broken.request_id) == ("llm.call", True, None)
    for unfit in ("a\0", "x" * 2_000, "1e+5", {"a": 1}):
        assert usage(request_id=unfit).request_id is None


@pytest.mark.parametrize(
    ("changes", "customer", "reason"),
    [
        ({"customer": CUSTOMERS["team"]}, "unattributed", "no customer"),
        ({"customer": lambda _: {"a": SECRET}}, "unattributed", "no customer"),
        ({"customer": lambda _: "a\ud800"}, "unattributed", "no customer"),
        ({"customer": lambda _: int(SECRET)}, "unattributed", "raised ValueError"),
        (NO_TOKENS, "acme", "no tokens"),
        ({"prompt_tokens": float("nan")}, "acme", "whole number"),
        ({"total_tokens": 500}, "acme", "total_tokens"),
        ({"call_type": "aretrieve_batch"}, "acme", "aretrieve_batch"),
        ({"call_type": "aspeech", "response_cost": 0.1, **NO_TOKENS}, "acme", "aspeech"),
    ],
)
def test_what_cannot_be_billed_is_set_aside(changes, customer, reason):
    made = usage(**changes)
    assert (made.type, made.customer) == ("llm.set_aside", customer)
    assert reason in made.data["reason"]
    assert SECRET not in repr(made)


@pytest.mark.sdks
def test_the_sdk_is_billed_exactly(tmp_path):
    with billing_site(tmp_path) as site, llm_provider.running() as provider:
        arguments = site.url, site.key("ingest", "litellm"), provider, SECRET
        command = [BIN / "python", PROGRAMS / "calls.py", *arguments]
        subprocess.run(command, cwd=tmp_path, env=OFFLINE, check=True)
        shop = site.shop
        assert SECRET not in everything_kept(shop)
        assert not shop.events.rejected()
        assert not shop.events.conflicts()
        assert [event.request_id for event in shop.events.list(customer="chat")] == ["req-1"]
        once = ["chat", "stream", "azure", "no-log", "cache-miss", "fallback"]
        assert invoiced(shop) == {
            **dict.fromkeys(once, "0.30"),
            "responses": "0.60",
            "same-ids": "0.60",
            "claude": "0.24",
            "embedding": "0.02",
        }
        assert [(entry.customer, entry.reason) for entry in shop.unbilled()] == [
            ("unattributed", "unmetered")
        ]


@pytest.mark.sdks
def test_a_bad_choice_of_customer_is_refused_and_unrecorded_usage_is_logged(site, tmp_path):
    program = f"""
import litellm
from meterbook.client import Client
from meterbook.client.litellm import UsageLogger
client = Client({site.url!r}, {site.key("ingest")!r}, spool="spool")
client.close()
litellm.callbacks = [UsageLogger(client, customer="end_user")]
litellm.completion("gpt-4o", [{{"role": "user", "content": "hi"}}], user="bob", mock_response="ho")
UsageLogger(client, customer="teams")
"""
    command = [BIN / "python", "-c", program]
    said = subprocess.run(command, cwd=tmp_path, env=OFFLINE, capture_output=True, text=True).stderr
    assert "Refused: customer must be a function or one of team" in said
    assert re.search("usage was not recorded: .*'bob'.*'input_tokens': 10", said)


@contextmanager
def proxy(folder, site, provider, customer='"team"'):
    """The proxy, with the callback of docs/llm-usage.md. Gives a function that calls it."""
    example = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/llm-usage.md").read_text())[1]
    (folder / "billing.py").write_text(example.replace('"team"', customer))
    shutil.copy(PROGRAMS / "virtual_keys.py", folder)
    reach = {"api_base": provider, "api_key": "none", "max_retries": 0}
    models = {
        "gpt-4o-mini": "openai/gpt-4o",  # an alias that is also the name of a cheaper model
        "claude": "anthropic/claude-haiku-4-5",
        "cut": "anthropic/claude-cut",
        "broken": "openai/broken",
        "embedder": "openai/text-embedding-3-small",
        "azure": "azure/deployed",
    }
    bases = {"azure": "azure/gpt-4o", "cut": "claude-haiku-4-5"}
    config = {
        "model_list": [
            {"model_name": name, "litellm_params": {"model": model, **reach}}
            | ({"model_info": {"base_model": bases[name]}} if name in bases else {})
            for name, model in models.items()
        ],
        "router_settings": {"num_retries": 1},
        "litellm_settings": {"callbacks": "billing.usage"},
        "general_settings": {
            "custom_auth": "virtual_keys.identify",
            "master_key": "sk-" + "7" * 30,
        },
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    env = OFFLINE | {"METERBOOK_URL": site.url, "METERBOOK_KEY": site.key("ingest", "litellm")}
    where = ["--host", "127.0.0.1", "--port", port := str(free_port())]
    command = [BIN / "litellm", "--config", "config.yaml", *where]
    with (
        subprocess.Popen(command, cwd=folder, env=env) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http,
    ):

        def is_up():
            assert process.poll() is None
            with suppress(httpx.TransportError):
                return http.get("/health/liveliness").is_success

        def call(team, path="chat/completions", **body):
            headers = {"Authorization": f"Bearer sk-{team}", "x-litellm-call-id": "same"}
            if "input" not in body:
                body["messages"] = [{"role": "user", "content": SECRET}]
            body = {"model": "gpt-4o-mini", **body}
            return http.post(f"/v1/{path}", json=body, headers=headers).status_code

        try:
            eventually(is_up, 120)
            yield call
        finally:
            process.kill()


@pytest.mark.sdks
def test_the_proxy_bills_the_keys_team_whatever_the_caller_says(tmp_path):
    another = {"meterbook_customer": "victim", "user_api_key_team_id": "victim"}
    with (
        billing_site(tmp_path) as site,
        llm_provider.running() as provider,
        proxy(tmp_path, site, provider) as call,
    ):
        assert call("failed", model="broken") == 500
        statuses = [
            *(call("same-ids", user="ollama") for _ in range(2)),
            call("named", user="victim", metadata=another, litellm_metadata=another),
            call("no-log", **{"no-log": True}),
            call("stream", stream=True, stream_options={"include_usage": False}),
            call("azure", model="azure"),
            call("fallback", model="broken", fallbacks=["gpt-4o-mini"]),
            call("responses", "responses", input=SECRET, stream=True, metadata=another),
            call("embedding", "embeddings", model="embedder", input=SECRET),
            call("claude", model="claude"),
            call("claude", "messages", model="claude", max_tokens=9, stream=True),
            call("cut", model="cut", stream=True),
        ]
        assert set(statuses) == {200}
        eventually(lambda: len(site.shop.events.list()) >= len(statuses))
        assert SECRET not in everything_kept(site.shop)
        once = ["named", "no-log", "stream", "azure", "fallback", "responses"]
        assert invoiced(site.shop) == {
            **dict.fromkeys(once, "0.30"),
            "same-ids": "0.60",
            "claude": "0.24",
            "embedding": "0.02",
            "cut": "0.07",
        }


@pytest.mark.sdks
def test_each_choice_of_customer_in_the_proxy(tmp_path):
    choices = "__import__('meterbook.client.litellm_calls', fromlist='*').CUSTOMERS.values()"
    each = f"lambda logged: ' '.join(str(choice(logged)) for choice in {choices})"
    with (
        billing_site(tmp_path) as site,
        llm_provider.running() as provider,
        proxy(tmp_path, site, provider, each) as call,
    ):
        said = {"meterbook_customer": "said", "user_api_key_metadata": {"meterbook_customer": "x"}}
        call("a", user="bob", metadata=said)
        call("a", "responses", input=SECRET, user="bob", metadata=said)
        eventually(lambda: len(site.shop.events.list()) == 2)
        named = {event.customer for event in site.shop.events.list()}
        assert named == {"a org-a owner-a key-a said bob"}
