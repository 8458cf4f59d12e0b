"""The real `meterbook serve`, through crashes and beside others."""

import json
import random
import signal
import socket
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from time import sleep

import httpx
import pytest
from sqlalchemy import delete
from standardwebhooks import Webhook

import postgres_server
from meterbook.storage import schema
from scenario import Shop, catalog, use
from served import Process, eventually, free_port, stub

EVERYONE = '[default_subscription]\nplan = "basic"\nstart = 2026-03-01'


@pytest.mark.long
def test_every_acknowledged_event_is_billed_once_through_kill_9_and_a_database_crash(
    postgres, tmp_path
):
    port, acknowledged, statuses, done = free_port(), [], set(), threading.Event()

    def send(name, key):
        chance, number = random.Random(name), 0
        with httpx.Client(headers={"Authorization": f"Bearer {key}"}, timeout=60) as http:
            while not done.is_set():
                number += 1
                batch = [use(chance.randint(1, 99), "03-10", f"{name}-{number}-{n}") for n in "abc"]
                answers = []
                while len(answers) < 2:  # each batch is sent again after it is acknowledged
                    with suppress(httpx.TransportError):
                        answer = http.post(f"http://127.0.0.1:{port}/v1/events", json=batch)
                        statuses.add(answer.status_code)
                        answers += [answer.json()] * answer.is_success
                    sleep(0.005)
                assert answers[1]["duplicate"] == 3  # so the first answer told the truth
                acknowledged.append(sum(one["data"]["units"] for one in batch))

    def progress():
        goal = len(acknowledged) + 25
        eventually(lambda: len(acknowledged) >= goal or any(sender.done() for sender in senders))

    with (
        postgres_server.running(postgres.binaries, synchronous_commit="off") as database,
        Shop(database.url()) as shop,
        ThreadPoolExecutor(6) as pool,
    ):
        shop.terms(catalog())
        shop.at("03-20")
        senders = [pool.submit(send, n, shop.keys.create(n, "ingest").key) for n in "uvwxyz"]
        try:
            for _ in range(2):
                with Process(shop, tmp_path, "--no-scheduler", port=port):  # ends in kill -9
                    progress()
            with Process(shop, tmp_path, port=port) as server:
                progress()
                database.crash()
                probe = server.site.with_key(None)
                assert [probe.get(one).status_code for one in ("/healthz", "/readyz")] == [200, 503]
                eventually(lambda: 503 in statuses)
                database.start()
                progress()
                done.set()
                for sender in senders:
                    sender.result(60)
                assert probe.get("/readyz").status_code == 200
                assert database.url().split(":")[2].split("@")[0] not in server.log
        finally:
            done.set()
        assert statuses == {200, 503}
        (invoice,) = shop.at("04-02").close("2026-04-01", force=True, reason="a test").issued
        assert (invoice.total, shop.reconcile().diffs) == (sum(acknowledged), [])


@pytest.mark.long
def test_two_servers_issue_and_announce_each_invoice_once(shop, tmp_path):
    names, heard = [f"c{n}" for n in range(60)], []
    shop.terms(catalog(more=EVERYONE))
    shop.at("05-02")

    def listen(method, path, headers, body):
        heard.append(Webhook(secret).verify(body, dict(headers))["data"]["number"])
        return 204, b""

    with stub(listen) as url, ExitStack() as stack:
        secret = shop.webhooks.add(url, ["invoice.issued"]).secret
        starting = [Process(shop, tmp_path), Process(shop, tmp_path)]
        sites = [stack.enter_context(one).site for one in starting]
        ingest, approve = shop.keys.create("api", "ingest").key, sites[0].key("approve")
        for site in sites:
            events = [use(3, "03-10", name, customer=name) for name in names]
            site.with_key(ingest).post("/v1/events", json=events).raise_for_status()
        shop.sources.heartbeat("api", "2026-04-02")
        with shop.log.database.write() as tx:
            tx.execute(delete(schema.tasks).where(schema.tasks.c.name == "close"))  # due now
        eventually(lambda: len(shop.invoices.list()) == 61)
        # And with no lease between them, when people ask both at once.
        shop.sources.heartbeat("api")
        clients = [site.with_key(approve) for site in sites]
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(lambda one: one.post("/v1/close").is_success, clients * 2))
        eventually(lambda: len(heard) >= 122 and not shop.webhooks.list()[0].waiting)
    issued = shop.invoices.list()
    assert len({(invoice.customer, invoice.period) for invoice in issued}) == len(issued) == 122
    assert (
        [invoice.number for invoice in issued]
        == sorted(heard)
        == [f"INV-{n:06}" for n in range(1, 123)]
    )
    assert sum(int(invoice.total) for invoice in issued) == 180


def children_of(process):
    listed = Path(f"/proc/{process.pid}/task").glob("*/children")
    return [Path("/proc", pid) for one in listed for pid in one.read_text().split()]


def is_running(folder):
    with suppress(OSError):
        return "zombie" not in (folder / "status").read_text()


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="it reads Linux's /proc")
def test_it_listens_on_loopback_and_leaves_no_helper_behind_when_killed(lite, tmp_path):
    with Process(lite, tmp_path) as server:
        eventually(lambda: server.logged("task done"))
        assert server.site.url.startswith("http://127.0.0.1:")
        children = children_of(server.process)
    assert len(children) >= 2
    eventually(lambda: not any(map(is_running, children)))


def test_sigterm_answers_what_has_come_and_then_stops(lite, tmp_path):
    lite.terms(catalog())
    with Process(lite.at("03-20"), tmp_path) as server, ThreadPoolExecutor(1) as pool:
        site, client = server.site, server.site.ingest
        site.send(use(1, "03-10"))
        client.get("/v1/invoices?token=a-secret")
        body, address = (
            json.dumps(use(2, "03-10")).encode(),
            ("127.0.0.1", httpx.URL(site.url).port),
        )
        begun = threading.Event()

        def slowly():
            yield body[:10]
            begun.set()
            yield body[10:]

        def refuses_connections():
            with socket.socket() as probe:
                return probe.connect_ex(address)

        with closing(sqlite3.connect(lite.location, timeout=60, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            waiting = pool.submit(site.ingest.post, "/v1/events", content=slowly())
            begun.wait()
            site.with_key(None).get("/healthz")  # so the server has read the other request
            server.process.send_signal(signal.SIGTERM)
            eventually(refuses_connections)
            assert not waiting.done()
        assert waiting.result().json()["accepted"] == 1
        assert server.process.wait(30) == 0
    logged = [json.loads(line) for line in server.log.splitlines()]
    assert logged[-1]["event"] == "stopped"
    (refused,) = server.logged("request")
    assert (refused["route"], refused["status"], refused["key"]) == (
        "GET /v1/invoices",
        403,
        "ingest",
    )
    assert not any(one in server.log for one in ("a-secret", client.headers["Authorization"][-64:]))
    assert len(lite.events.list()) == 2


def test_a_port_that_is_taken_is_a_clear_refusal(cli):
    cli("init")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in cli(f"serve --port {taken.getsockname()[1]}", 2).stderr
