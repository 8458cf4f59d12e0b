"""One stuck process, slow sender or full disk stops nothing that can go on, and is never hidden."""

import errno
import json
import os
import resource
import signal
import socket
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from contextvars import copy_context
from operator import attrgetter, methodcaller

import httpx
import psycopg
import pytest
from sqlalchemy import event, text

import forked_workers
from meterbook import Books, InvalidTerms, Refused, RetroactiveEdit, Unavailable
from meterbook.accounts.editing import edits
from meterbook.api.helpers import Helpers, Whereabouts
from meterbook.api.limits import writing
from meterbook.client.spool import Spool
from meterbook.core.errors import Locked
from meterbook.core.instants import StoppedClock
from meterbook.core.runtime import checkpoints
from meterbook.events import producers
from meterbook.events.producers import Producer
from meterbook.events.sources import ProducersWord
from meterbook.ingest.files import spool
from meterbook.storage import write_lock
from meterbook.storage.database import Database, Writer
from scenario import Shop, catalog, first_on, start, time, totals, use, write
from served import Process, eventually, frozen_with_the_lock

ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="it sets another process's limits")


@pytest.mark.long
def test_a_frozen_ingest_gives_503s_and_is_named_while_reads_go_on(shop, tmp_path):
    shop.terms(catalog())
    with Process(shop.at("03-20"), tmp_path) as server, ThreadPoolExecutor(60) as pool:
        site, probe = server.site, server.site.with_key(None)
        ingest, admin, read = site.ingest, site.admin, site.read
        for client in (ingest, admin, read):
            client.timeout = 30  # the stated limit
        site.send(use(10, "03-10"))
        assert probe.get("/readyz").status_code == 200
        reads = ("/v1/invoices", "/v1/usage", "/v1/events", "/metrics")
        for path in reads:  # on a busy machine, starting a helper outlasts the writers' wait
            read.get(path)
        with frozen_with_the_lock(shop, tmp_path) as frozen:
            writes = [
                *(pool.submit(ingest.post, "/v1/heartbeats") for _ in range(40)),
                *(pool.submit(admin.post, "/v1/reconciliations") for _ in range(5)),
                pool.submit(admin.post, "/v1/customers", json={"id": "new"}),
                pool.submit(ingest.post, "/v1/events", json=use(100, "03-10", "again")),
            ]
            assert [probe.get(one).status_code for one in ("/healthz", "/readyz")] == [200, 503]
            writes.append(pool.submit(ingest.post, "/v1/events", json=use(100, "03-10", "again")))
            for path in reads:
                assert read.get(path).status_code == 200
            assert not any(one.done() for one in writes)
            holder = f"meterbook ingest, process {frozen.pid} on"
            assert holder in read.get("/v1/status").json()["cannot_write"]
            assert {one.result().status_code for one in writes} == {503}
        assert holder in server.log
        assert probe.get("/readyz").status_code == 200
        assert site.send(use(100, "03-10", "again")) == {"accepted": 1}
    assert totals(shop.close_on("04-02")) == ["110.00"]


@first_on("sqlite")
def test_status_names_who_holds_the_lock(shop, tmp_path):
    shop.terms(catalog())
    with frozen_with_the_lock(shop.at("03-20"), tmp_path) as frozen:
        said, _ = start(shop, "status").communicate()
    needs = said.partition("Needs a person:")[2]
    assert f"held by meterbook ingest, process {frozen.pid} on" in needs
    assert shop.status().cannot_write is None


def test_writes_that_wait_for_a_helper_fail_with_the_one_before_them(lite):
    where = Whereabouts(lite.location, StoppedClock(lite.now), patience=0.2)
    with forked_workers.instead():
        helpers = Helpers(where, 1)

    def write(work):
        (context := copy_context()).run(writing.set, True)
        return context.run(helpers.start, "admin", work)

    harmless = attrgetter("log.actor")  # it would succeed, if it were started
    with closing(helpers), closing(sqlite3.connect(lite.location, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        queued = [write(methodcaller("reconcile")), write(harmless), helpers.start("ann", harmless)]
        assert [type(work.exception()) for work in queued[:2]] == [Locked, Locked]
        assert [queued[2].result(), write(harmless).result()] == ["ann", "admin"]


def test_writers_in_a_queue_share_one_wait(lite, monkeypatch):
    holder = rf".*, process {os.getpid()}$" if sys.platform == "linux" else "another program"
    tries = []
    take = write_lock.SqliteLock.take
    monkeypatch.setattr(
        write_lock.SqliteLock, "take", lambda *given: tries.append(given[2]) or take(*given)
    )
    with (
        closing(sqlite3.connect(lite.location, isolation_level=None)) as stranger,
        closing(Database(lite.location, Writer(patience=0.5))) as database,
    ):
        stranger.execute("BEGIN IMMEDIATE")
        for _ in range(3):
            with pytest.raises(Unavailable, match=f"held by {holder}"), database.write():
                pass
    assert tries == [pytest.approx(0.5), 0.05, 0.05]


@pytest.mark.parametrize("shop", ["postgresql"], indirect=True)
def test_postgresql_ends_a_session_that_idles_with_the_lock(shop, monkeypatch):
    monkeypatch.setattr(write_lock, "LONGEST_IDLE_SECONDS", 1)

    def idle():
        with shop.log.database.write() as tx, psycopg.connect(shop.location) as other:
            other.execute("SELECT 1 FROM head FOR UPDATE")  # returns once the session has ended
            tx.execute(text("SELECT 1"))

    with pytest.raises(Unavailable, match=r"idle-in-transaction|closed the connection"):
        idle()


@pytest.mark.parametrize("shop", ["postgresql"], indirect=True)
def test_a_writer_ends_a_session_that_stopped_in_mid_statement(shop, monkeypatch):
    monkeypatch.setattr(write_lock, "LONGEST_IDLE_SECONDS", 1)
    monkeypatch.setattr("meterbook.storage.database._LONGEST_TRY_SECONDS", 0.2)

    def stop_in_a_copy():
        with shop.log.database.write() as tx, tx.connection.cursor().copy("COPY probes FROM STDIN"):
            assert shop.send(use(1, "03-10")) == {"accepted": 1}

    with pytest.raises(Unavailable):
        stop_in_a_copy()
    assert len(shop.events.list()) == 1


@ON_LINUX
def test_readyz_fails_while_the_disk_is_full_and_recovers_alone(lite, tmp_path):
    lite.terms(catalog())
    with Process(lite.at("03-20"), tmp_path, "--no-scheduler") as server:
        site, probe, billed = server.site, server.site.with_key(None), 0
        site.send(use(0, "03-10"))
        unlimited = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (2 << 20, unlimited[1]))
        for _ in range(20):
            event = use(1, "03-10", note=os.urandom(400_000).hex())
            if (status := site.ingest.post("/v1/events", json=event).status_code) != 200:
                break
            billed += 1
        assert (status, probe.get("/readyz").status_code) == (503, 503)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, unlimited)
        assert probe.get("/readyz").status_code == 200
        assert site.send(event) == {"accepted": 1}
    assert totals(lite.close_on("04-02")) == [f"{billed + 1}.00"]


def test_no_room_for_temporary_files_is_blamed_on_neither_file_nor_books(
    lite, tmp_path, monkeypatch
):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(spool.ImportSpool, "write", full)
    with pytest.raises(Unavailable, match=r"no room for temporary files in .*set TMPDIR"):
        lite.at("03-20").ingest(write(tmp_path / "usage.jsonl", [use(1, "03-10")]))


@contextmanager
def unfinished(client, path, size):
    """A request whose body lacks its last byte, and whose connection is then cut."""
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as line:
        head = (
            f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {size + 1}\r\n"
            f"Authorization: {client.headers['Authorization']}\r\n\r\n"
        )
        line.sendall(head.encode() + b" " * size)
        yield


@pytest.mark.parametrize("path", ["/v1/events", "/v1/heartbeats"])
def test_one_keys_unfinished_uploads_leave_room_for_the_others(site, path):
    room, other = site.service.committer.bytes, site.with_key(site.key("ingest"))
    with ExitStack() as uploads:
        for _ in range(14):
            uploads.enter_context(unfinished(site.ingest, path, (10 << 20) - 1))
        eventually(lambda: room.used > 80 << 20)
        large = json.dumps(use(1, "03-10")).ljust(10 << 20)
        assert other.post("/v1/events", content=large).json()["accepted"] == 1
    eventually(lambda: not room.used)


@pytest.mark.parametrize("path", ["/v1/heartbeats", "/v1/customers", "/console/sign-in"])
def test_a_cut_connection_is_no_fault_of_the_servers(site, path):
    def answered(status):
        labels = {"route": f"POST {path}", "status": str(status)}
        return site.service.metrics.registry.get_sample_value(
            "meterbook_request_seconds_count", labels
        )

    with socket.create_connection(("127.0.0.1", httpx.URL(site.url).port)) as line:
        line.sendall(
            f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n"
            "Content-Type: application/x-www-form-urlencoded\r\n"
            f"Authorization: Bearer {site.key('admin')}\r\n\r\n{{".encode()
        )
        eventually(lambda: site.service.committer.bytes.used)
    eventually(lambda: answered(400) or answered(500))
    assert not answered(500)


SECOND_PLAN = '[plans.pro]\ncurrency = "USD"\nfee = 5'


@pytest.fixture
def sign_ups(shop, monkeypatch):
    """Has a customer sign up on a plan each time that a catalog has been checked."""

    def on(plan, **more):
        def sign_up(*_):
            with monkeypatch.context() as patch:
                patch.setattr(edits, "refuse_earlier_default", lambda *_: None)
                shop.customers.add(name := f"new{len(shop.customers.list())}")
                shop.subscriptions.add(name, plan, **more)

        monkeypatch.setattr(edits, "refuse_earlier_default", sign_up)

    shop.terms(catalog(more=SECOND_PLAN))
    shop.send(use(1, "03-10"))
    shop.close_on("04-02")
    return on


def test_a_catalog_is_applied_while_customers_sign_up(shop, sign_ups):
    sign_ups("pro")
    assert shop.terms(catalog(more=f'{SECOND_PLAN}\n[plans.max]\ncurrency = "USD"')).version == 2
    assert len(shop.customers.list()) == 2


def test_a_catalog_is_checked_against_a_customer_who_has_just_signed_up(shop, sign_ups):
    sign_ups("pro")
    with pytest.raises(InvalidTerms, match="new1"):
        shop.terms(catalog())


def test_a_catalog_does_not_reprice_a_customer_who_has_just_signed_up(shop, sign_ups):
    sign_ups("pro", start="2026-04-01")
    with pytest.raises(RetroactiveEdit, match="new1"):
        shop.terms(catalog(more=SECOND_PLAN.replace("5", "500")))


@pytest.mark.parametrize("rule", ["", 'idle_after = "1h"'])
def test_vanished_producers_add_no_work_to_a_heartbeat(lite, rule):
    lite.terms(catalog(more=f"[sources.api]\n{rule}"))
    steps = []

    @event.listens_for(lite.log.database._engine, "checkout")
    def count_steps(connection, *_):
        connection.set_progress_handler(lambda: steps.append(1), 1)

    def work_with(vanished):
        then = time("03-10")
        with lite.log.database.write() as tx:
            producers.save(tx, *(Producer("api", f"p{n}", then, then) for n in range(vanished)))
        lite.at("03-20").sources.heartbeat("api", word=ProducersWord("alive"))
        steps.clear()
        watermark = lite.sources.heartbeat("api", word=ProducersWord("alive")).watermark
        return watermark, len(steps)

    few, many = work_with(2), work_with(2_000)
    assert few == many
    assert few[0] == time("03-19T23:00" if rule else "03-10")


def test_a_killed_process_leaves_no_folder_behind(lite, tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    lite.terms(catalog())
    lite.send(use(1, "03-10"))

    def close_and_die_after(module, function):
        dying = f"import os, {module} as it; it.{function} = lambda *_: os.kill(os.getpid(), 9)"
        with start(lite.at("04-02"), "close", "--through", "2026-04-01", prelude=dying) as process:
            assert process.wait() == -signal.SIGKILL
        return len(list(folder.iterdir()))

    assert close_and_die_after("meterbook.invoicing.documents.invoices", "issue") == 0
    assert close_and_die_after("meterbook.metering.measure", "_Scan._tally") == 1
    start(lite, "usage").communicate()
    assert list(folder.iterdir()) == []


def test_work_spills_to_disk_more_than_once(tmp_path):
    program = """
from meterbook.core.runtime.duckdb_sessions import duckdb_session
for _ in range(2):
    with duckdb_session() as session:
        session.execute("SET memory_limit = '20MB'; SET threads = 1")
        session.execute("CREATE TEMP TABLE t AS SELECT md5(range::TEXT) FROM range(1000000)")
        print(session.execute("SELECT count(*) > 0 FROM duckdb_temporary_files()").fetchall())
"""
    env = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[(True,)]\n" * 2, "")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("kind", ["books", "spool"])
def test_sqlite_checkpoints_only_while_no_other_writer_can_commit(kind, tmp_path, monkeypatch):
    path, locked, sizes, connect = tmp_path / "events.db", [], [], sqlite3.connect

    def note(statement):
        if "wal_checkpoint" in statement:
            with closing(connect(path, timeout=0)) as rival:
                try:
                    rival.execute("BEGIN IMMEDIATE")
                    locked.append(False)
                except sqlite3.OperationalError:
                    locked.append(True)

    def traced(*given, **named):
        (connection := connect(*given, **named)).set_trace_callback(note)
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    monkeypatch.setattr(sqlite3.dbapi2, "connect", traced)
    with Shop(str(path)) if kind == "books" else closing(Spool(tmp_path, 1 << 30)) as store:
        for _ in range(30):
            if kind == "books":
                store.send(use(1, "03-10", note=os.urandom(400_000).hex()))
            else:
                store.add(lambda _: (0, bytes(400_000)))
                store.sync()
            sizes.append(checkpoints.log_of(path).stat().st_size)
    assert len(locked) >= 2  # so SQLite's own checkpoint did not get there first
    assert all(locked)
    assert max(sizes) < 6 << 20


def test_a_database_in_sql_ascii_holds_any_name(postgres, tmp_path):
    with postgres.database("template0", "SQL_ASCII") as url, Shop(url) as shop:
        shop.terms(catalog(more='[default_subscription]\nplan = "basic"\nstart = 2026-03-01'))
        shop.at("03-20").ingest(write(tmp_path / "a.jsonl", [use(7, "03-10", customer="Ünï会社")]))
        issued = shop.close_on("04-02").issued
        assert {invoice.customer: str(invoice.total) for invoice in issued}["Ünï会社"] == "7.00"
        assert shop.verify().mismatches == []


def test_new_books_are_refused_in_an_encoding_that_cannot_hold_every_name(postgres):
    with postgres.database("template0", "LATIN1") as url, pytest.raises(Refused, match="LATIN1"):
        Books(url)
