"""The TypeScript and Go SDKs, in processes of their own, against `meterbook serve`."""

import json
import signal
import subprocess
from contextlib import ExitStack

import pytest

from scenario import ROOT, catalog, time, totals
from served import Process, eventually, free_port, passing_on

pytestmark = pytest.mark.sdks

either_spool = pytest.mark.parametrize("spool", ["spool", None])


class Driver:
    """A client in another process. `node("flush")` runs a command of its driver."""

    def __init__(self, program, options):
        command = [*program, json.dumps(options)]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)

    def __call__(self, name, argument=None):
        print(json.dumps([name, argument]), file=self.process.stdin, flush=True)
        return self.read()

    def read(self):
        return json.loads(self.process.stdout.readline())

    def track(self, *units, **more):
        return self("track", [usage(amount, **more) for amount in units])

    def kill(self):
        self.process.kill()
        self.process.wait()


def usage(units, note=None, **more):
    return {"customer": "acme", "type": "use", "data": {"units": units, "note": note}, **more}


def spend(shop):
    return str(shop.usage("acme")[0].spend)


def running(shop):
    return {producer.id for producer in shop.sources.producers()}


@pytest.fixture(scope="module", params=["typescript", "go"])
def program(request, tmp_path_factory):
    if request.param == "typescript":
        return ["node", ROOT / "sdks/typescript/test/driver.js"]
    built = tmp_path_factory.mktemp("go") / "driver"
    build = ["go", "build", "-o", built, "./internal/driver"]
    subprocess.run(build, cwd=ROOT / "sdks/go", check=True)
    return [built]


@pytest.fixture
def shop(lite):
    lite.terms(catalog(plan="spend_limit = 10"))
    return lite.at("03-20")


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def serve(shop, tmp_path, port):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(Process(shop, tmp_path, "--no-scheduler", port=port))


@pytest.fixture
def connect(program, shop, tmp_path, port):
    key = shop.keys.create("gateway", "gateway", "api").key
    with ExitStack() as stack:

        def start(spool="spool", **more):
            options = {"url": f"http://127.0.0.1:{port}", "key": key, "flushMs": 20}
            options |= {"heartbeatMs": 100, "spool": spool and str(tmp_path / spool)}
            stack.enter_context((node := Driver(program, options | more)).process)
            stack.callback(node.kill)
            return node

        yield start


@either_spool
def test_usage_that_is_tracked_in_an_outage_is_billed_exactly(shop, serve, connect, spool):
    node = connect(spool)
    node.track(*["0.1"] * 2_500, "9007199254740993.005")
    eventually(lambda: "refused" in (node("lastError") or "").lower())
    serve()
    assert node("close") is True
    assert spend(shop) == "9007199254741243.01"
    assert (shop.reconcile().diffs, running(shop)) == ([], set())


@pytest.mark.parametrize("is_up", [False, True])
def test_producers_that_are_killed_on_one_spool_lose_and_double_nothing(
    shop, serve, connect, tmp_path, is_up
):
    if is_up:
        serve()
    tracked, victims = 0, [connect(batchSize=100) for _ in range(3)]
    for node in victims:
        node("trackForEver", usage(1))
    for node in victims:
        while node.read() < 2_500:
            pass
        node.kill()
        tracked += 2_500 + node.process.stdout.read().count("\n")
    if not is_up:
        serve()
    heirs = [connect(), connect()]
    assert [node("close") for node in heirs] == [True, True]
    # Each may have been killed between a `track` and its word of it.
    assert spend(shop) in [f"{tracked + unsaid}.00" for unsaid in range(4)]
    assert (shop.reconcile().diffs, running(shop)) == ([], set())
    # Go keeps its subfolders for the next clients.
    assert [left for left in (tmp_path / "spool").iterdir() if not left.match("go-*")] == []


def test_a_suspended_producer_keeps_its_queue(shop, serve, connect):
    sleeper = connect()
    sleeper.track(1)
    sleeper.process.send_signal(signal.SIGSTOP)
    serve()
    assert (connect()("close"), shop.events.list()) == (True, [])
    sleeper.process.send_signal(signal.SIGCONT)
    sleeper.track(2)
    assert (sleeper("close"), spend(shop)) == (True, "3.00")


def test_a_server_that_is_killed_midway_bills_each_event_once(shop, serve, connect):
    server, node = serve(), connect(batchSize=10)
    node.track(*["0.01"] * 3_000)
    eventually(shop.events.list)
    server.kill()
    node.track("0.5")
    eventually(lambda: node("lastError"))
    serve()
    assert node("close") is True
    assert (spend(shop), shop.reconcile().diffs, node("problems")) == ("30.50", [], [])


@either_spool
def test_a_backlog_holds_the_close_until_it_is_delivered(shop, serve, connect, spool):
    shop.at("04-02")
    taken = 1

    def meddle(path, events, forward):
        return (503, b"") if events and events[0]["data"]["units"] > taken else forward()

    with passing_on(serve().site, meddle) as url:
        backlogged = connect(spool, url=url, batchSize=1)
        backlogged.track(1, 2, 4)
        eventually(lambda: "503" in (backlogged("lastError") or ""))
        quiet = connect("quiet")
        for node in (backlogged, quiet):
            node("at", time("04-02").isoformat())
        eventually(lambda: time("04-02") in {p.reached for p in shop.sources.producers()})
        assert shop.close().waiting_for == ["api"]
        taken = 4
        eventually(lambda: shop.sources.list().watermark == time("04-02"))
    assert totals(shop.close()) == ["7.00"]


def test_a_crashed_producer_holds_the_close_until_its_spool_is_adopted(shop, serve, connect):
    shop.at("04-02")
    serve()
    crashed = connect(flushMs=3_600_000)
    assert eventually(lambda: running(shop)) == {crashed("producer")}
    crashed.track(5)
    crashed.kill()
    elsewhere = connect("elsewhere")
    elsewhere("at", time("04-02").isoformat())
    eventually(lambda: time("04-02") in {p.reached for p in shop.sources.producers()})
    assert shop.close().waiting_for == ["api"]
    connect()("at", time("04-02").isoformat())
    eventually(lambda: shop.sources.list().watermark == time("04-02"))
    assert totals(shop.close()) == ["5.00"]


def test_what_the_server_will_not_bill_is_reported(shop, serve, connect):
    serve()
    node = connect()
    node.track(1, 2, id="a")
    node.track(4, id="b", occurredAt="2026-09-01T00:00:00Z")
    node.track(8, 8, requestId="r")
    assert node("close") is True
    assert node("problems") == [["conflict", "a"], ["rejected", "b"]]
    assert (spend(shop), shop.reconcile().diffs) == ("9.00", [])


def test_a_proxys_limit_splits_a_batch_and_the_event_over_it_is_kept(
    shop, serve, connect, tmp_path
):
    def meddle(path, events, forward):
        return (413, b"") if len(json.dumps(events)) > 1_000 else forward()

    with passing_on(serve().site, meddle) as url:
        node = connect(url=url)
        node("track", [usage(1, "x" * 2_000 * (n == 7), id=str(n)) for n in range(20)])
        assert node("close") is True
    assert (node("problems"), spend(shop)) == ([["rejected", "7"]], "19.00")
    assert [producer.missing for producer in shop.sources.producers()] == [1]
    assert shop.ingest(tmp_path / "spool/too-large.jsonl").accepted == 1


def test_a_reservation_ends_with_its_event_or_its_release(shop, serve, connect):
    server, node = serve(), connect(None, flushMs=3_600_000)

    def check(choice="throw", by=node, **more):
        asked = {"customer": "acme", "whenUnreachable": choice, "timeoutMs": 60_000}
        return by("check", asked | more)

    first = check(reserve="6.00", requestId="a", expiresInMs=90_000)
    assert (first["allowed"], first["currency"]) == (True, "USD")
    assert time(first["reservedUntil"]) == time("03-20T00:01:30")
    second = check(reserve="6.00", requestId="b")
    assert (second["allowed"], second["reason"]) == (False, "spend_limit")
    assert (second["remaining"], running(shop)) == ("4.00", set())

    node.track("2.5", requestId="a")
    eventually(lambda: check()["remaining"] == "7.50")
    assert check(reserve="6.00", requestId="b")["allowed"]
    released = [node("release", {"customer": "acme", "requestId": "b"}) for _ in range(2)]
    assert (released, check()["remaining"]) == ([True, False], "7.50")

    assert check("allow", connect(None, key="mb_unknown")) == {"threw": "Refused"}
    server.kill()
    assert [check(choice)["allowed"] for choice in ("allow", "deny")] == [True, False]
    assert check() == {"threw": "Unreachable"}
