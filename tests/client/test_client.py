import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from uuid import UUID

import pytest

from meterbook import Refused
from meterbook.client import Client, SpoolFull
from scenario import time, totals
from served import eventually, free_port, passing_on


@pytest.fixture
def connect(site, tmp_path):
    key, made = site.key("ingest", "api"), []

    def client(spool="spool", url=site.url, **more):
        settings = {"heartbeat_seconds": 0.05, "flush_seconds": 0.02, **more}
        folder = spool and tmp_path / spool
        made.append(Client(url, key, spool=folder, clock=lambda: site.shop.now, **settings))
        return made[-1]

    yield client
    for one in made:
        one.close(0)


def watermark(site):
    return site.shop.sources.list().watermark


def spend(site):
    return str(site.shop.usage("acme")[0].spend)


def test_it_imports_none_of_the_engine():
    program = "import sys, meterbook.client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"duckdb", "pyarrow", "sqlalchemy", "litestar", "meterbook.books"}.isdisjoint(loaded)


def test_ids_are_settled_when_the_event_happens(site, connect):
    client = connect()
    twins = [client.track("acme", "use", {"units": 1}) for _ in range(2)]
    requests = [client.track("acme", "use", {"units": 2}, request_id="r") for _ in range(2)]
    assert (len(set(twins)), len(set(requests)), UUID(twins[0]).version) == (2, 1, 7)
    assert connect("other").track("acme", "use", {"units": 2}, request_id="r") == requests[0]
    client.track("acme", "use", {"units": Decimal("0.005")}, id="own", occurred_at=time("03-02"))
    assert client.flush()
    assert {event.occurred_at for event in site.shop.events.list()} == {
        time("03-02"),
        time("03-20"),
    }
    assert spend(site) == "4.01"


def test_what_cannot_be_an_event_raises_and_what_the_server_rejects_is_reported(site, connect):
    problems = []
    client = connect(on_problem=problems.append)
    deep = json.loads('{"a":' * 33 + "1" + "}" * 33)
    for data in ({"units": float("nan")}, {"units": Decimal("inf")}, {"x": "y" * (1 << 20)}, deep):
        with pytest.raises(Refused):
            client.track("acme", "use", data)
    with pytest.raises(Refused, match="time zone"):
        client.track("acme", "use", occurred_at=time("03-01").replace(tzinfo=None))
    client.track("acme", "use", {"units": 1}, id="a")
    client.track("acme", "use", {"units": 2}, id="a")
    client.track("acme", "use", {"units": 4}, id="b", occurred_at=time("09-01"))
    assert client.close()
    assert [(problem.outcome, problem.event["id"]) for problem in problems] == [
        ("conflict", "a"),
        ("rejected", "b"),
    ]
    assert (spend(site), site.shop.reconcile().diffs) == ("1.00", [])


def test_a_key_is_not_sent_in_the_clear(tmp_path):
    with pytest.raises(Refused, match="use https"):
        Client("http://billing.invalid", "key", spool=tmp_path)


def test_a_full_spool_raises_and_keeps_what_it_had(site, connect):
    offline, taken = connect(url=f"http://127.0.0.1:{free_port()}", max_spool_bytes=64 << 10), []
    with pytest.raises(SpoolFull):
        taken.extend(offline.track("acme", "use", {"units": 1}) for _ in range(1_000))
    assert (offline.pending, offline.close(0)) == (len(taken), False)
    online = connect(max_spool_bytes=64 << 10)
    assert online.flush()
    online.track("acme", "use", {"units": 1})
    assert (online.close(), spend(site)) == (True, f"{len(taken) + 1}.00")
    assert len(taken) > 100


def test_only_a_receipt_empties_the_spool(site, connect, monkeypatch):
    monkeypatch.setattr("meterbook.client.sender._LONGEST_WAIT_SECONDS", 0.01)
    mishaps = [
        lambda forward: (200, b"<html>Welcome</html>"),
        lambda forward: (200, b'{"accepted": 0, "duplicate": 0, "conflict": 0, "rejected": 0}'),
        lambda forward: (401, b"{}"),
        lambda forward: (429, b"{}", ("Retry-After", 0)),
        lambda forward: forward() and None,  # stored, but the answer is lost
    ]

    def meddle(path, events, forward):
        return mishaps.pop(0)(forward) if events and mishaps else forward()

    with passing_on(site, meddle) as url:
        client = connect(url=url)
        client.track("acme", "use", {"units": 3})
        assert client.close()
    assert (mishaps, spend(site), site.shop.reconcile().diffs) == ([], "3.00", [])
    assert site.shop.events.imports()[0].counts.duplicate == 1


def test_a_proxys_limit_splits_a_batch_and_one_event_over_it_holds_up_no_other(
    site, connect, tmp_path
):
    def meddle(path, events, forward):
        return (413, b"") if len(json.dumps(events)) > 1_000 else forward()

    problems = []
    with passing_on(site, meddle) as url:
        client = connect(url=url, on_problem=problems.append, flush_seconds=5)
        for n in range(20):
            client.track("acme", "use", {"units": 1, "note": "x" * 2_000 * (n == 7)}, id=str(n))
        assert client.close()
    assert ([problem.event["id"] for problem in problems], spend(site)) == (["7"], "19.00")
    assert [
        difference.stored - difference.recomputed for difference in site.shop.reconcile().diffs
    ] == [1]
    assert site.shop.ingest(tmp_path / "spool/too-large.jsonl").accepted == 1


@pytest.mark.parametrize("spool", ["backlogged", None])
def test_a_quiet_producer_does_not_stall_the_close_and_a_backlogged_one_does(
    site, connect, monkeypatch, spool
):
    monkeypatch.setattr("meterbook.client.sender._LONGEST_WAIT_SECONDS", 0.01)
    taken = 1

    def meddle(path, events, forward):
        return (503, b"") if events and events[0]["data"]["units"] > taken else forward()

    with passing_on(site, meddle) as url:
        quiet, backlogged = connect("quiet"), connect(spool, url, batch_size=1)
        backlogged.track("acme", "use", {"units": 0})
        eventually(lambda: len(site.shop.sources.producers()) == 2)
        site.at("03-31")
        for units in (1, 2, 4):
            backlogged.track("acme", "use", {"units": units})
        site.at("04-02")
        quiet.track("acme", "use", {"units": 100})
        assert quiet.flush()
        eventually(lambda: time("04-02") in {p.reached for p in site.shop.sources.producers()})
        eventually(lambda: "503" in (backlogged.last_error or ""))
        assert site.shop.close().waiting_for == ["api"]
        taken = 4
        eventually(lambda: watermark(site) == time("04-02"))
    assert totals(site.shop.close()) == ["7.00"]


def test_the_last_client_on_a_spool_signs_the_producer_off(site, connect):
    first, second = connect(), connect()
    assert first.producer == second.producer
    first.close()
    assert [one.running for one in site.shop.sources.producers()] == [True]
    second.close()
    assert site.shop.sources.producers() == []
    with pytest.raises(Refused, match="closed"):
        second.track("acme", "use")


PRODUCER = """
import os, sys, threading
from datetime import UTC, datetime
from meterbook.client import Client

url, key, spool = sys.argv[1:]
client = Client(url, key, spool=spool or None, clock=lambda: datetime(2026, 3, 20, tzinfo=UTC))

def track(count):
    for _ in range(count):
        client.track("acme", "use", {"units": 1})
"""


def producer(program, *arguments):
    command = [sys.executable, "-c", PRODUCER + program, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def test_threads_and_forks_lose_and_double_nothing(site, tmp_path):
    program = """
threads = [threading.Thread(target=track, args=[500]) for _ in range(4)]
for one in threads:
    one.start()
for n in range(6):
    if not os.fork():
        track(100)
        os._exit(0) if n % 2 else (client.close(), os._exit(0))
for one in threads:
    one.join()
assert [os.wait()[1] for _ in range(6)] == [0] * 6
"""
    with producer(program, site.url, site.key("ingest"), tmp_path / "spool") as process:
        assert process.wait(60) == 0
    assert (spend(site), site.shop.reconcile().diffs) == ("2600.00", [])
    assert site.shop.sources.producers() == []  # it signed off as it exited


def test_a_producer_that_is_killed_during_an_outage_loses_nothing(site, connect, tmp_path):
    program = "for n in range(1, 10**6):\n    track(1)\n    print(n, flush=True)"
    down = f"http://127.0.0.1:{free_port()}"
    with producer(program, down, "key", tmp_path / "spool") as process:
        for _ in range(2_500):
            process.stdout.readline()
        process.kill()
        tracked = 2_500 + process.stdout.read().count("\n")
    assert connect().close()
    # It may have been killed between a `track` and its word of it.
    assert spend(site) in (f"{tracked}.00", f"{tracked + 1}.00")
    assert site.shop.reconcile().diffs == []


def test_clients_that_stop_together_sign_off(site, connect):
    clients = [connect() for _ in range(6)]
    eventually(site.shop.sources.producers)
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(Client.close, clients))
    assert site.shop.sources.producers() == []
    connect().close(sign_off=False)
    assert len(site.shop.sources.producers()) == 1


def test_a_heartbeat_that_fails_is_seen_and_holds_up_no_event(site, connect):
    with passing_on(site, lambda _, events, forward: forward() if events else (403, b"")) as url:
        client = connect(url=url, heartbeat_seconds=60)
        for _ in range(2):
            client.track("acme", "use", {"units": 1})
            assert client.flush()
        assert "403" in client.last_error
        client.close()


def test_closing_from_a_signal_handler_inside_track_does_not_wait_for_itself(site, tmp_path):
    def clock():
        if threading.current_thread() is threading.main_thread() and not closes:
            closes.append(client.close())
        return site.shop.now

    closes = []
    with Client(site.url, site.key("ingest"), spool=tmp_path / "spool", clock=clock) as client:
        client.track("acme", "use", {"units": 1})
    assert (closes, spend(site)) == ([False], "1.00")


def test_a_closed_client_says_what_is_pending_and_keeps_no_file_open(connect, tmp_path):
    client = connect()
    client.track("acme", "use", {"units": 1})
    assert client.close()
    assert client.pending == 0
    assert not list((tmp_path / "spool").glob("*-wal"))  # which the last connection removes


# Each id is the one that was derived before the SDKs shared a derivation.
@pytest.mark.parametrize(
    ("request_id", "earlier_id"),
    [
        ("r", "019d088a-b000-7118-b75e-02599f4e4bc2"),
        ("None", "019d088a-b000-7063-87a6-f4a668c9794d"),
    ],
)
def test_an_event_that_an_earlier_release_sent_is_not_billed_again(
    site, connect, request_id, earlier_id
):
    event = {"customer": "acme", "type": "use", "request_id": request_id, "data": {"units": 3}}
    site.send(event | {"id": earlier_id, "occurred_at": "2026-03-20T00:00:00Z"})
    problems = []
    client = connect(on_problem=problems.append)
    client.track(**event)
    assert (client.close(), problems, spend(site)) == (True, [], "3.00")
    assert [event.id for event in site.shop.events.list()] == [earlier_id]


@pytest.mark.parametrize("spool", ["spool", None])
def test_an_event_with_a_request_id_does_not_wait_for_the_flush(site, connect, spool):
    client = connect(spool, flush_seconds=3_600, heartbeat_seconds=3_600)
    for request_id in "abc":
        client.track("acme", "use", {"units": 1}, request_id=request_id)
        eventually(lambda: client.pending == 0)
    assert spend(site) == "3.00"


def test_with_no_disk_it_is_no_producer_until_its_first_event(site, connect):
    paths = []
    with passing_on(site, lambda path, _, forward: paths.append(path) or forward()) as url:
        idle = connect(None, url)
        with pytest.raises(Refused):
            idle.track("acme", "use", {"units": float("nan")})
        assert (idle.flush(), idle.close(), paths) == (True, True, [])
    client = connect(None)
    client.track("acme", "use", {"units": 2})
    assert client.flush()
    assert [producer.id for producer in site.shop.sources.producers()] == [client.producer]
    assert client.close(sign_off=False)
    assert (site.shop.sources.producers(), spend(site)) == ([], "2.00")


def test_with_no_disk_the_queue_is_bounded_and_what_is_left_is_handed_back(site, connect):
    problems, taken = [], []
    down = f"http://127.0.0.1:{free_port()}"
    client = connect(None, down, max_spool_bytes=2_000, on_problem=problems.append)
    with pytest.raises(SpoolFull):
        taken.extend(client.track("acme", "use", {"units": 1}) for _ in range(100))
    assert not client.close(0)
    assert [(problem.outcome, problem.event["id"]) for problem in problems] == [
        ("undelivered", event_id) for event_id in taken
    ]
    assert site.send(*(problem.event for problem in problems)) == {"accepted": len(taken)}


def test_with_no_disk_delivery_makes_room(site, connect):
    client = connect(None, max_spool_bytes=200)
    for _ in range(5):
        client.track("acme", "use", {"units": 1})
        assert client.flush()
    assert spend(site) == "5.00"


def test_with_no_disk_a_fork_sends_only_its_own_events(site):
    program = """
track(300)
for n in range(3):
    if not os.fork():
        track(100)
        os._exit(not client.close())
assert [os.wait()[1] for _ in range(3)] == [0] * 3
track(1)
"""
    with producer(program, site.url, site.key("ingest"), "") as process:
        assert process.wait(60) == 0
    assert (spend(site), site.shop.reconcile().diffs) == ("601.00", [])
    assert sum(done.counts.duplicate for done in site.shop.events.imports()) == 0
    assert site.shop.sources.producers() == []
