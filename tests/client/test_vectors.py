"""The cases in sdks/vectors.json, which the SDKs for TypeScript and Go run too."""

import gzip
import json
import threading
from contextlib import contextmanager
from dataclasses import asdict
from datetime import datetime, timedelta
from decimal import Decimal

import httpx
import pytest

from meterbook import Refused
from meterbook.client import Client, Unreachable
from meterbook.client.receipts import NotTaken, problems_in
from meterbook.core.addresses import private_url
from scenario import ROOT
from served import free_port, stub

VECTORS = json.loads((ROOT / "sdks/vectors.json").read_text("utf-8"), parse_float=Decimal)
RECEIPT = b'{"accepted": 1, "duplicate": 0, "conflict": 0, "rejected": 0, "problems": []}'
TAGS = {
    "$decimal": Decimal,
    "$integer": int,
    "$float": float,
    "$repeat": lambda count: "x" * count,
    "$nest": lambda depth: json.loads('{"a":' * depth + "1" + "}" * depth),
    "$broken_text": lambda _: "\ud800",
}


def cases(section):
    return pytest.mark.parametrize("case", VECTORS[section], ids=lambda case: case.get("name"))


def native(value):
    if isinstance(value, list):
        return [native(item) for item in value]
    if not isinstance(value, dict):
        return value
    if (tag := next(iter(value), None)) in TAGS:
        return TAGS[tag](value[tag])
    return {key: native(item) for key, item in value.items()}


def track(client, event):
    arguments = native(event)
    if "occurred_at" in arguments:
        arguments["occurred_at"] = datetime.fromisoformat(arguments["occurred_at"])
    return client.track(**arguments)


def check(client, arguments, when_unreachable="raise"):
    arguments = native(arguments)
    if seconds := arguments.pop("expires_in_seconds", None):
        arguments["expires_in"] = timedelta(seconds=float(seconds))
    return client.check(**arguments, when_unreachable=when_unreachable, timeout=60)


def client_of(url):
    return Client(url, "key", spool=None, clock=lambda: datetime.fromisoformat(VECTORS["now"]))


@pytest.fixture
def heard():
    """The path and the body of each request but heartbeats."""
    return []


@pytest.fixture
def client(heard):
    def answer(method, path, headers, body):
        if path != "/v1/heartbeats":
            heard.append((path, gzip.decompress(body) if path == "/v1/events" else body))
        return 200, VECTORS["check_answers"][0]["body"].encode() if "check" in path else RECEIPT

    with stub(answer) as url, client_of(url) as made:
        yield made


@contextmanager
def facing(case):
    """A client whose server does as the case says."""
    over, failure = threading.Event(), case.get("failure")

    def answer(*_):
        if failure == "silence":
            over.wait()
        return None if failure else (case["status"], case["body"].encode(), ("Location", "/moved"))

    with stub(answer) as url:
        closed = f"http://127.0.0.1:{free_port()}"
        with client_of(closed if failure == "closed_port" else url) as client:
            try:
                yield client
            finally:
                over.set()


@cases("refused_events")
def test_a_refused_event_is_not_queued(case, client, heard):
    with pytest.raises(Refused, match=case["why"]):
        track(client, case["event"])
    assert (client.close(), heard) == (True, [])


@cases("written_events")
def test_an_event_on_the_wire(case, client, heard):
    track(client, case["event"])
    assert client.flush()
    ((_, body),) = heard
    assert json.loads(body, parse_float=Decimal) == [native(case["wire"])]
    assert all(text.encode() in body for text in case.get("contains", []))


@cases("derived_ids")
def test_a_derived_id(case, client):
    assert track(client, case["event"]) == case["id"]


@cases("receipts")
def test_what_counts_as_a_receipt(case):
    response, events = httpx.Response(case["status"], text=case["body"]), [b"first", b"second"]
    if case["receipt"]:
        reported = [event for *_, event in problems_in(response, events)]
        assert reported == [events[problem["index"]] for problem in response.json()["problems"]]
    else:
        with pytest.raises(NotTaken):
            problems_in(response, events)


@cases("retry_after")
def test_retry_after(case):
    response = httpx.Response(429, headers={"Retry-After": case["header"]})
    assert NotTaken(response).wait_seconds == case["seconds"]


@cases("check_requests")
def test_a_check_on_the_wire(case, client, heard):
    check(client, case["check"])
    assert [(path, json.loads(body)) for path, body in heard] == [("/v1/checks", case["body"])]


@cases("refused_checks")
def test_a_refused_check_is_not_sent(case, client, heard):
    with pytest.raises(Refused):
        check(client, case["check"], "allow")
    assert heard == []


def spelled(value):
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%dT%H:%M:%S}Z"
    return str(value) if isinstance(value, Decimal) else value


@cases("check_answers")
def test_what_a_check_gives_under_each_choice(case):
    timeout = 0.05 if case.get("failure") == "silence" else 60
    with facing(case) as client:
        for choice, expected in VECTORS["check_outcomes"][case["outcome"]].items():
            if expected in ("refused_error", "unreachable_error"):
                error = Refused if expected == "refused_error" else Unreachable
                with pytest.raises(error, match=case.get("why")):
                    client.check("acme", when_unreachable=choice, timeout=timeout)
                continue
            result = client.check("acme", when_unreachable=choice, timeout=timeout)
            fields = case["answer"] if expected == "answer" else expected
            assert {name: spelled(asdict(result)[name]) for name in fields} == fields
            assert bool(result) is fields["allowed"]


@cases("release_answers")
def test_what_a_release_gives(case):
    with facing(case) as client:
        if case["outcome"] == "answer":
            assert client.release("acme", "r", timeout=60) is case["released"]
        else:
            error = Refused if case["outcome"] == "mistake" else Unreachable
            with pytest.raises(error, match=case.get("why")):
                client.release("acme", "r", timeout=60)


@cases("urls")
def test_an_address(case):
    allow_http = case.get("allow_http", False)
    if case["ok"]:
        with httpx.Client(base_url=private_url(case["url"], allow_http=allow_http)) as http:
            assert http.build_request("POST", "v1/events").url == case["events"]
    else:
        with pytest.raises(Refused):
            Client(case["url"], "key", spool=None, allow_http=allow_http)
