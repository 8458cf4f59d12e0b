"""Whole books go to another database."""

import gzip
import json
import signal
import uuid
from pathlib import Path

import psycopg
import pytest
from sqlalchemy import Boolean, LargeBinary, Text, select, text

import served
from meterbook import Damaged, Refused, Unavailable
from meterbook.moving import copying
from meterbook.restoring import restore
from meterbook.storage import schema, whole_tables
from scenario import (
    ROOT,
    Shop,
    catalog,
    drop_guard,
    killed_after,
    long,
    outcomes,
    start,
    totals,
    use,
)
from stripe_shop import march, stripe_fixture, sync, synced  # noqa: F401


@pytest.fixture
def url(postgres):
    """A database that sorts text as people do, and not by its bytes as SQLite does."""
    with postgres.database("template0", more="LOCALE_PROVIDER icu ICU_LOCALE 'en'") as location:
        yield location


@pytest.fixture
def busy(tmp_path):
    """The stored books, which have work left half done, with the kinds of record that they lack."""
    stored = ROOT / "tests/stored" / schema.FORMATS[-1] / "sqlite.db.gz"
    (path := tmp_path / "busy.db").write_bytes(gzip.decompress(stored.read_bytes()))
    with Shop(str(path)) as shop:
        shop.at("05-03").payments.add("INV-000001", 15, "part")
        shop.write_off("INV-000001", "insolvent", amount=11)
        shop.webhooks.add("http://127.0.0.1:1/hooks")
        for name in ("Zoë", "_x", "zed", "Émile", "b"):
            shop.customers.add(name)
        yield shop


def rows(shop):
    """All but those that a move writes."""
    tables = (its for its in copying.TABLES if its is not schema.decisions)
    with shop.log.database.read() as tx:
        return {its.name: set(tx.execute(select(its))) for its in tables}


def next_month(shop):
    assert outcomes(shop.at("05-03").record([use(50, "04-10", "c")])) == {"duplicate": 1}
    shop.reviews.approve(shop.reviews.list()[0].id, reason="real")
    shop.backfills.approve("old logs", "found")
    shop.at("06-02").sources.heartbeat("gateway")
    issued = [(its.number, str(its.total)) for its in shop.close_on("06-02").issued]
    assert [its for its in shop.reconcile().diffs if its.kind != "processor"] == []
    return issued


JUNE = [("INV-000008", "0"), ("INV-000009", "77.00")]


def killed(shop, to, function, calls):
    module, _, name = f"meterbook.storage.{function}".rpartition(".")
    prelude = killed_after(module, name, calls)
    with start(shop, "move", "--to", to, prelude=prelude) as process:
        assert process.wait(120) == -signal.SIGKILL


def takes_writes(location):
    try:
        with Shop(location) as shop:
            shop.log.database.check_writable()
            return bool(shop.history())
    except (Refused, Unavailable):
        return False


@pytest.mark.parametrize(
    ("function", "calls"),
    [
        ("whole_tables.append", 40),
        ("move_mark.write", 4),
        *(long("move_mark.write", calls) for calls in (1, 2, 3)),
        long("whole_tables.append", 1),
        long("whole_tables.are_equal", 5),
    ],
)
def test_there_and_back_through_a_kill(busy, url, tmp_path, function, calls):
    before, history, back = rows(busy), busy.history(), str(tmp_path / "back.db")
    for old, new in ((busy.location, url), (url, back)):
        with Shop(old) as shop:
            killed(shop.at("05-03"), new, function, calls)
            assert not takes_writes(new)
            moved = shop.move(new)
        assert (moved.events, moved.documents, moved.mismatches) == (9, 9, [])
        assert (takes_writes(old), takes_writes(new)) == (False, True)
    with Shop(back) as shop:
        assert (rows(shop), shop.history()[: len(history)]) == (before, history)
        assert next_month(shop) == JUNE


def test_billing_goes_on_with_the_next_number_and_the_old_books_issue_nothing(busy, url, cli):
    said = cli.at("05-03")(f"move --books {busy.location} --to {url}").stdout
    shown = url.replace(url.split(":")[2].partition("@")[0], "***")
    assert said.startswith(f"Moved 9 events and 9 documents to {shown}.")
    with Shop(url) as shop:
        assert next_month(shop) == JUNE
        assert [its.summary for its in shop.history() if its.kind.startswith("books.")] == [
            f"began to move the books to {shown}",
            f"moved the books here from {busy.location}",
        ]
        after = rows(shop)
        assert busy.move(url).documents == 9
        assert rows(shop) == after
    for work in (
        lambda: busy.at("06-02").close("2026-06-01", force=True, reason="by mistake"),
        lambda: busy.one_offs.charge("acme", 1, "more", now=True),
        lambda: busy.send(use(1, "05-03")),
    ):
        with pytest.raises(Unavailable, match="have moved to postgresql://meterbook:"):
            work()
    listed = cli(f"invoices list --books {busy.location} --json")
    assert len(json.loads(listed.stdout)) == 9
    assert f"out of date: the books at {busy.location} have moved to {shown}" in listed.stderr


def test_every_table_keeps_odd_values_and_their_order(lite, url):
    odd = {
        Text: ["b", "Z", "_é\t\\N\n", "😀", "\uffff"],
        LargeBinary: [b"", b"\0", b"\xff\n", b"\\.", b"a"],
        Boolean: [True, False] * 3,
    }
    numbers = [-(2**63), -1, 0, 2**31, 2**63 - 1]
    with Shop(url) as there, lite.log.database.write() as ours, there.log.database.write() as tx:
        for table in copying.TABLES:
            made = [
                tuple(
                    None if its.nullable and n == 2 else odd.get(type(its.type), numbers)[n]
                    for its in table.c
                )
                for n in range(5)
            ]
            whole_tables.append(ours, table, made)
            whole_tables.append(tx, table, list(whole_tables.read(ours, table)))
            assert set(whole_tables.read(tx, table)) == set(made)
            assert list(whole_tables.read(tx, table, 2)) == list(whole_tables.read(ours, table))[2:]


def test_a_repeat_of_any_event_is_still_known(lite, url):
    lite.terms(catalog())
    events = [use(1, "03-10", str(uuid.uuid5(uuid.NAMESPACE_OID, str(n)))) for n in range(5_300)]
    lite.send(*events[:5_000])
    lite.send(*events[5_000:])
    assert rows(lite)["recent_keys"]
    lite.move(url)
    with Shop(url) as shop:
        assert shop.send(*events) == {"duplicate": 5_300}
        assert totals(shop.close_on("04-02")) == ["5300.00"]


def test_the_old_server_takes_no_event_and_the_new_one_has_its_keys(site, lite, url, tmp_path):
    producer, event = site.key("ingest"), use(7, "03-11")
    lite.move(url)
    refused = site.with_key(producer).post("/v1/events", json=[event])
    assert (refused.status_code, site.with_key(producer).get("/readyz").status_code) == (503, 503)
    with Shop(url) as shop, served.on_a_thread(shop.at("03-20"), tmp_path) as new:
        assert new.with_key(producer).post("/v1/events", json=[event]).json()["accepted"] == 1


def test_only_the_new_books_send_what_was_waiting_for_stripe(lite, stripe, url):
    march(lite)
    lite.move(url)
    with pytest.raises(Unavailable, match="have moved"):
        sync(lite)
    assert stripe.asked() == 0
    with Shop(url) as shop:
        synced(shop.at("04-02"))
    assert stripe.asked() == 10000


def test_a_move_that_has_stopped_can_be_cancelled(busy, url, cli, tmp_path):
    killed(busy, url, "whole_tables.append", 40)
    books = f"--books {busy.location}"
    assert "unfinished copy" in cli.at("05-03")(f"revenue --books {url}", 2).stderr
    assert "are being moved" in cli(f"move {books} --to other.db", 2).stderr
    assert "Delete the unfinished copy" in cli(f"move {books} --cancel").stdout
    assert "not being moved" in cli(f"move {books} --cancel", 2).stderr
    assert "copy of another move" in cli(f"move {books} --to {url}", 2).stderr
    assert (next_month(busy), takes_writes(url)) == (JUNE, False)
    busy.move(tmp_path / "other.db")
    assert "too late" in cli(f"move {books} --cancel", 2).stderr
    assert "have moved to" in cli(f"move {books} --to third.db", 2).stderr
    assert not Path("third.db").exists()


def test_a_target_that_will_not_do_changes_nothing(busy, lite, tmp_path):
    lite.terms(catalog())
    (notes := tmp_path / "notes.txt").write_text("not books, and long enough to be looked at")
    before = busy.history(), lite.history()
    for to, words in [
        (lite.location, "already holds books"),
        (busy.location, "already holds books"),
        (notes, "does not hold Meterbook books"),
        (tmp_path / "no/such.db", "cannot make books"),
        ("host=127.0.0.1 dbname=billing password=secret", "address as a URL"),
        ("postgresql://me:se@127.0.0.1:1/cret@127.0.0.1:1/books", "write that one as %40"),
        ("mysql://127.0.0.1/books", "must be a file path or a postgresql"),
    ]:
        with pytest.raises(Refused, match=words):
            busy.move(to)
    assert (busy.history(), lite.history()) == before
    assert all(takes_writes(its.location) for its in (busy, lite))


def test_the_target_may_have_been_made_with_init(busy, url, cli):
    cli(f"init --books {url}")
    busy.move(url)
    with Shop(url) as shop:
        assert next_month(shop) == JUNE


def test_a_copy_that_differs_is_never_opened(busy, url):
    def spoil(step):
        if step.startswith("Checking"):
            with psycopg.connect(url) as db:
                db.execute("UPDATE api_keys SET scope = 'admin'")

    with pytest.raises(Damaged, match=r"differs from the books in the table api_keys.*--cancel"):
        busy.move(url, spoil)
    busy.cancel_move()
    assert (takes_writes(busy.location), takes_writes(url)) == (True, False)


def test_damage_in_the_old_books_is_reported(busy, url, cli):
    drop_guard(busy, "documents")
    with busy.log.database.write() as tx:
        tx.execute(text("UPDATE documents SET body = replace(body, '115.50', '15.50')"))
    said = cli.at("05-03")(f"move --books {busy.location} --to {url}", 1).stdout
    assert "INV-000001: the document is not the one that was issued" in said


@pytest.mark.parametrize("from_a_backup", [False, True])
def test_restoring_the_old_books_needs_the_numbers_since(busy, url, tmp_path, from_a_backup):
    busy.backup(copy := tmp_path / "copy.db")
    busy.move(url)
    busy.disconnect()

    def restored(*issued):
        source = copy if from_a_backup else None
        return restore(busy.location, source, issued, "it is lost", busy.present, "tester")

    with pytest.raises(Refused, match="--issued"):
        restored()
    assert not takes_writes(busy.location)
    assert "INV-000021" in restored("INV-000020", "none").next_numbers
    assert takes_writes(busy.location)


def test_no_move_opens_the_old_books_or_a_backup_of_them(busy, tmp_path):
    busy.move(new := str(tmp_path / "new.db"))
    busy.backup(copy := str(tmp_path / "copy.db"))
    for to in (busy.location, copy):
        with pytest.raises(Refused, match="To come back, move those"):
            busy.move(to)
        assert not takes_writes(to)
    with Shop(new) as shop, pytest.raises(Refused, match="moved away; rename those"):
        shop.move(busy.location)


def test_of_two_moves_at_once_one_finishes(busy, url):
    with start(busy, "move", "--to", url) as one, start(busy, "move", "--to", url) as other:
        one.communicate(timeout=120), other.communicate(timeout=120)
    assert 0 in (one.returncode, other.returncode)
    with Shop(url) as shop:
        assert next_month(shop) == JUNE


def test_only_its_owner_can_read_a_file_that_was_there_and_empty(busy, tmp_path):
    (path := tmp_path / "empty.db").touch(0o644)
    busy.move(path)
    assert path.stat().st_mode & 0o777 == 0o600
