import gzip
import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from meterbook.api import committer
from meterbook.ingest.deliveries.from_http import Caller, Delivery, commit
from scenario import catalog, time, totals, use
from served import counted, eventually

CLOUD = {"specversion": "1.0", "id": "c1", "source": "/gate way", "type": "use", "subject": "acme"}


def march(site):
    return totals(site.shop.close_on("04-02"))


@contextmanager
def writers_kept_waiting(site):
    with closing(sqlite3.connect(site.shop.location, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


def test_each_event_gets_its_outcome_and_a_retry_is_a_success(any_site):
    first, second = use(2, "03-10", "a"), use(3, "03-11", "b")
    assert counted(any_site.ingest.post("/v1/events", json=first)) == {"accepted": 1}
    batch = [first, use(5, "03-12", ""), second, use(9, "03-10", "a"), 7, second]
    answer = any_site.ingest.post("/v1/events", json=batch)
    assert counted(answer) == {"accepted": 1, "duplicate": 2, "conflict": 1, "rejected": 2}
    problems = answer.json()["problems"]
    assert [(problem["index"], problem["outcome"]) for problem in problems] == [
        (1, "rejected"),
        (3, "conflict"),
        (4, "rejected"),
    ]
    assert "id: is blank" in problems[0]["reason"]
    assert "2" not in problems[1]["reason"]  # nothing of the stored event
    assert any_site.send(first, second) == {"duplicate": 2}
    assert any_site.shop.sources.list().watermark == time("03-11")
    assert [reject.row for reject in any_site.shop.events.rejected()] == [3, 6]
    assert march(any_site) == ["5.00"]
    assert any_site.shop.reconcile().diffs == []


def test_all_rejected_is_422_and_they_are_kept(site):
    answer = site.ingest.post("/v1/events", json=[{"id": "a", "customer": "acme", "type": "use"}])
    assert (answer.status_code, answer.headers["content-type"]) == (422, "application/problem+json")
    assert answer.json()["problems"] == [
        {"index": 0, "outcome": "rejected", "reason": "there is no occurred_at"}
    ]
    assert len(site.shop.events.rejected()) == 1
    assert site.send() == {}


def test_every_spelling_of_a_body_is_the_same_events(site):
    events = [use("0.1", "03-10", "a"), use(2, "03-11", "b")]
    array = json.dumps(events).replace('"0.1"', "0.1000000000000000000001").encode()
    assert counted(site.ingest.post("/v1/events", content=array)) == {"accepted": 2}
    assert site.shop.events.list()[0].data == {"units": "0.1000000000000000000001"}
    events[0]["data"]["units"] = "0.1000000000000000000001"
    lines = "".join(f"{json.dumps(event)}\r\n\r\n" for event in events).encode()
    for body, headers in [
        (lines, {"Content-Type": "application/x-ndjson"}),
        (b"\xef\xbb\xbf" + lines, {}),
        (json.dumps({"events": events}, indent=2).encode(), {}),
        (gzip.compress(lines[:50]) + gzip.compress(lines[50:]), {"Content-Encoding": "gzip"}),
    ]:
        answer = site.ingest.post("/v1/events", content=body, headers=headers)
        assert counted(answer) == {"duplicate": 2}
    answer = site.ingest.post("/v1/events", content=b'{"id": \n' + lines)
    assert counted(answer) == {"duplicate": 2, "rejected": 1}


def test_a_cloud_event_is_one_event_in_all_three_modes(site):
    event = {**CLOUD, "time": "2026-03-10T00:00:00Z", "data": {"units": 4}}
    structured = {"Content-Type": "application/cloudevents+json"}
    batch = {"Content-Type": "application/cloudevents-batch+json"}
    binary = {f"ce-{name}": value for name, value in event.items() if name != "data"}
    binary["ce-source"] = "/gate%20way"
    post = site.ingest.post
    assert counted(post("/v1/events", json=event["data"], headers=binary)) == {"accepted": 1}
    assert counted(post("/v1/events", json=event, headers=structured)) == {"duplicate": 1}
    both = [event, {**event, "source": "/other"}]
    assert counted(post("/v1/events", json=both, headers=batch)) == {"duplicate": 1, "accepted": 1}
    assert march(site) == ["8.00"]


@pytest.mark.parametrize(
    ("body", "headers", "status", "words"),
    [
        (b"", {}, 400, "not valid JSON"),
        (json.dumps([use(1, "03-10")] * 2, indent=1).encode()[:-30], {}, 400, "not valid JSON"),
        (b'{"customer": "\xe9"}', {}, 400, "not UTF-8"),
        (b"[" * 100_000, {}, 400, "too deep"),
        (gzip.compress(b"[]")[:-4], {"Content-Encoding": "gzip"}, 400, "not whole gzip"),
        (b"[]", {"Content-Encoding": "br"}, 415, "only with gzip"),
        (b" " * (10 << 20) + b"[]", {}, 413, "10 MiB"),
        (gzip.compress(b" " * (64 << 20), 1), {"Content-Encoding": "gzip"}, 413, "decompressed"),
        (b"[" + b"{}," * 10_000 + b"{}]", {}, 413, "10,000 events"),
        (b"{}\n" * 10_001, {}, 413, "10,000 events"),
    ],
    ids=range(10),
)
def test_a_bad_body_is_refused_with_its_cause(site, body, headers, status, words):
    for content in (body, iter([body])):  # with a length, and in chunks
        answer = site.ingest.post("/v1/events", content=content, headers=headers)
        assert (answer.status_code, answer.json()["status"]) == (status, status)
        assert words in answer.json()["detail"]
    assert site.shop.events.imports() == []
    assert site.service.committer.bytes.used == 0


def test_requests_that_wait_are_committed_together_and_past_the_limit_get_429(site):
    client, queue = site.ingest, site.service.committer.events
    site.send(use(1, "03-01"))
    queue.most = 27  # of which one key may have 20
    with ThreadPoolExecutor(20) as pool:
        with writers_kept_waiting(site):
            waiting = [pool.submit(site.send, use(1, "03-10", f"w{n % 10}")) for n in range(20)]
            eventually(lambda: queue.used == 20)
            refused = client.post("/v1/events", json=use(100, "03-10"))
            assert not any(one.done() for one in waiting)
        answers = sorted(name for one in waiting for name in one.result())
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert answers == ["accepted"] * 10 + ["duplicate"] * 10
    assert site.service.metrics.registry.get_sample_value("meterbook_commits_total") <= 3
    assert march(site) == ["11.00"]


def test_deliveries_in_one_commit_do_not_touch_one_another(shop):
    shop.terms(catalog())
    shop.at("03-20").record([use(1, "03-01")], backfill="ended")
    shop.backfills.reject("ended", "a test")
    web, app, gone = (shop.keys.identify(shop.keys.create(n, "ingest").key) for n in "abc")
    shop.keys.revoke("c")
    unclear = {**use(50, "03-01"), "occurred_at": "03/04/2026 10:00Z"}
    settles = {**use(50, "03-01"), "occurred_at": "13/03/2026 10:00Z"}
    answers = commit(
        shop.log,
        [
            Delivery(Caller(app), [use(1, "03-10", "x"), unclear]),
            Delivery(Caller(gone), [use(100, "03-19")]),
            Delivery(Caller(web, "old"), [use(200, "03-19"), {}]),
            Delivery(Caller(web), []),
            Delivery(Caller(web, "ended"), [use(300, "03-19")]),
            Delivery(Caller(web), [settles, use(2, "03-05", "y")]),
            Delivery(Caller(app), [use(1, "03-10", "x"), use(4, "03-12")]),
        ],
    ).answers
    assert [type(answers[at]).__name__ for at in (1, 4)] == ["Unauthorized", "Refused"]
    assert [
        (one.accepted, one.duplicate, one.staged, [problem.index for problem in one.problems])
        for one in (answers[at] for at in (0, 2, 3, 5, 6))
    ] == [(1, 0, 0, [1]), (0, 0, 1, [1]), (0, 0, 0, []), (1, 0, 0, [0]), (1, 1, 0, [])]
    assert {source.name: source.position for source in shop.sources.list().sources} == {
        "a": time("03-05"),
        "b": time("03-12"),
    }
    assert [str(period_use.spend) for period_use in shop.usage()] == ["7.00"]
    assert shop.reconcile().diffs == []


def test_a_delivery_that_breaks_the_commit_fails_alone(site, monkeypatch):
    def breaking(log, deliveries, relay):
        if any(delivery.records[0]["id"] == "poison" for delivery in deliveries):
            raise RuntimeError("a secret detail")
        return commit(log, deliveries, relay)

    site.send(use(1, "03-01"))
    monkeypatch.setattr(committer, "commit", breaking)
    with ThreadPoolExecutor(3) as pool, writers_kept_waiting(site):
        sent = []
        for name in ("first", "poison", "last"):
            sent.append(pool.submit(site.ingest.post, "/v1/events", json=use(1, "03-10", name)))
            eventually(lambda: site.service.committer.events.used == len(sent))
    assert [one.result().status_code for one in sent] == [200, 500, 200]
    assert "secret" not in sent[1].result().text


def test_a_backfill_is_staged_and_moves_nothing_until_it_is_approved(any_site):
    site, event = any_site, use(7, "03-10")
    for _ in range(2):
        assert site.send(event, params={"backfill": "old/logs"}) == {"staged": 1}
    assert (site.shop.events.list(), site.shop.sources.list().watermark) == ([], None)
    worth = site.read.get("/v1/backfills/old%2Flogs").json()["worth"]
    assert [(one["amount"], one["events"]) for one in worth] == [("7.00", 1)]
    approved = site.approve.post("/v1/backfills/old%2Flogs/approve", json={"reason": "checked"})
    assert counted(approved) == {"accepted": 1, "duplicate": 1}
    late = site.ingest.post("/v1/events?backfill=old/logs", json=use(1, "03-10"))
    assert (late.status_code, "already approved" in late.text) == (422, True)
    assert (march(site), site.shop.reconcile().diffs) == (["7.00"], [])


def test_a_keys_hour_is_one_import_and_voiding_it_spares_what_comes_after(site):
    site.send(use(1, "03-10"))
    site.send(use(2, "03-10"))
    site.at("03-20T01:00").send(use(4, "03-10"))
    assert site.admin.post("/v1/imports/2/void", json={"reason": "a bad deploy"}).json()["voided"]
    site.send(use(8, "03-10"))
    assert [record.counts.accepted for record in site.shop.events.imports()] == [2, 1, 1]
    assert march(site) == ["11.00"]


def beat(site, producer, at, **more):
    said = {"producer": producer, "at": time(at).isoformat(), **more}
    position = site.ingest.post("/v1/heartbeats", json=said).json()["position"]
    return position and position[5:10]


def as_producer(name, first):
    return {"headers": {"Meterbook-Producer": name, "Meterbook-First": str(first)}}


def test_a_source_stands_where_its_slowest_producer_does(any_site):
    site = any_site
    site.send(use(1, "03-19"), **as_producer("slow", 1))
    assert beat(site, "quick", "03-18") is None
    assert beat(site, "slow", "03-05") == "03-05"
    site.send(use(1, "03-19"))  # nor can a plain sender speak for it
    assert beat(site, None, "03-19") == "03-05"
    assert beat(site, "slow", "03-19") == "03-18"
    assert beat(site, "new", "03-01") == "03-18"  # it never moves back, but it waits
    assert beat(site, "quick", "03-20") == "03-18"
    assert beat(site, "new", "03-20", last=True) == "03-19"
    positions = site.shop.sources.retire("api", "its disk is gone", producer="slow")
    assert positions.watermark == time("03-20")


def test_a_producer_that_is_only_known_holds_the_watermark(site):
    site.shop.sources.heartbeat("other")
    site.send(use(1, "03-19"), **as_producer("p", 1))
    assert site.shop.sources.list().watermark is None


def test_idle_after_passes_a_silent_producer(site):
    site.shop.terms(catalog(more='[sources.api]\nidle_after = "2d"'))
    beat(site, "dead", "03-20")
    assert beat(site.at("03-21"), "alive", "03-21") == "03-20"
    assert beat(site.at("03-25"), "alive", "03-25") == "03-23"


def test_reconcile_finds_events_that_a_producer_sent_and_never_arrived(site):
    batch = [use(1, "03-10"), use(1, "03-10", "")]
    for _ in range(2):
        site.send(*batch, **as_producer("p", 1))
    beat(site, "p", "03-10", sent=2)
    assert site.shop.reconcile().diffs == []
    site.send(use(1, "03-11"), **as_producer("p", 6))
    beat(site, "p", "03-11", sent=7)
    (found,) = site.shop.reconcile().diffs
    assert (found.kind, found.stored, found.recomputed) == ("producer", 7, 3)
    assert [alert.kind for alert in site.shop.alerts()] == ["events_missing"]
    site.shop.sources.retire("api", "ingested from its log", producer="p")
    assert (site.shop.reconcile().diffs, site.shop.alerts()) == ([], [])


def test_an_ingest_key_speaks_only_for_its_own_source(site):
    site.shop.sources.heartbeat("other", "2026-03-01")
    assert site.ingest.post("/v1/heartbeats", json={"source": "other"}).status_code == 403
    assert site.ingest.post("/v1/events?source=other", json=use(1, "03-10")).status_code == 400
    site.send({**use(1, "03-10"), "source": "other"})
    heard = site.ingest.post("/v1/heartbeats").json()
    assert heard == {"source": "api", "position": "2026-03-20T00:00:00Z"}
    assert site.shop.sources.list().watermark == time("03-01")
    assert site.admin.post("/v1/heartbeats", json={"source": "other"}).status_code == 200


def test_a_revoked_key_stops_at_once(any_site):
    site = any_site
    site.send(use(1, "03-10"))
    site.read.get("/v1/invoices").raise_for_status()
    for name in ("ingest", "read"):
        site.shop.keys.revoke(name)
    for _ in range(2):
        assert site.ingest.post("/v1/events", json=use(5, "03-10")).status_code == 401
    assert site.read.get("/v1/invoices").status_code == 401
    assert march(site) == ["1.00"]


def test_text_that_postgresql_cannot_hold_is_the_senders_mistake(any_site):
    odd = {**use(1, "03-10"), "a\0": 1, "data": {"a\0": 2}}
    assert any_site.send(odd, use(1, "03-10")) == {"accepted": 1, "rejected": 1}
    retiring = any_site.admin.post("/v1/sources/api/retire", json={"producer": "a\0"})
    assert retiring.status_code in (404, 422)


def test_retiring_the_last_running_producer_lets_the_source_reach_those_that_signed_off(site):
    beat(site, "dead", "03-10")
    beat(site, "fast clock", "03-21", last=True)
    assert site.shop.sources.retire("api", producer="dead").watermark == time("03-20")


CLOUD_EVENT = {"specversion": "1.0", "id": "a", "source": "app", "type": "use", "subject": "acme"}


@pytest.mark.parametrize(
    ("again", "outcome"),
    [
        ({"knativearrivaltime": "later"}, "duplicate"),
        ({"knativearrivaltime": None, "deliverycount": 2}, "duplicate"),
        ({"region": "us"}, "conflict"),  # a meter reads it
        ({"region": None}, "conflict"),
        ({"data": {"units": 1, "note": "other"}}, "conflict"),
        ({"data": {"units": 2, "note": "x"}}, "conflict"),
    ],
)
def test_an_extension_that_no_meter_reads_makes_no_conflict(site, again, outcome):
    site.shop.terms(catalog(meter='aggregation = "sum"\nvalue = "units"\ndimensions = ["region"]'))
    first = CLOUD_EVENT | {"time": "2026-03-10T00:00:00Z", "data": {"units": 1, "note": "x"}}
    first |= {"region": "eu", "knativearrivaltime": "sooner"}
    assert site.send(first, first | again) == {"accepted": 1, outcome: 1}
    assert site.send(first | again) == {outcome: 1}
    assert getattr(site.shop.record([first | again]), outcome) == 1


def test_ce_headers_are_unquoted_and_then_percent_decoded(site):
    def post(**attributes):
        said = CLOUD_EVENT | {"time": '"2026-03-10T00:00:00Z"'} | attributes
        headers = {f"ce-{name}": value for name, value in said.items()}
        return site.ingest.post("/v1/events", json={"units": 1}, headers=headers)

    assert counted(post(subject='"acme"', note=r'"a \"b\" %E2%82%AC %2522"')) == {"accepted": 1}
    assert counted(post(id='"a"')) == {"duplicate": 1}
    (event,) = site.shop.events.list(customer="acme")
    assert event.data["note"] == 'a "b" € %22'
    assert "not UTF-8" in post(subject="%C0%A0").json()["detail"]


@pytest.mark.parametrize(
    "unset", ["0001-01-01T00:00:00Z", "0001-01-01 00:00:00 +0000 UTC", "0026-03-10T00:00:00+14:00"]
)
def test_a_year_of_four_digits_means_what_it_says(site, unset):
    answer = site.ingest.post("/v1/events", json=use(1, "03-10", "a") | {"occurred_at": unset})
    assert "before the year 2000" in answer.json()["detail"]
    assert site.send(use(1, "03-10", "a")) == {"accepted": 1}  # it claimed no key
