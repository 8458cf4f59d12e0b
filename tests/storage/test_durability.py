"""Crashes, races and tampering, on both databases."""

import json
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import select, text

from meterbook import Books, Damaged, Refused, Unavailable
from meterbook.events.corrections import current_view
from meterbook.events.store import recent, segment_files, segments
from meterbook.events.store.scope import Scope
from meterbook.invoicing.close import planning
from meterbook.storage import schema
from scenario import (
    catalog,
    drop_guard,
    first_on,
    killed_after,
    lines,
    rewrite_last_segment,
    start,
    totals,
    use,
    write,
)


def finish(process):
    output, _ = process.communicate(timeout=120)
    return process.returncode, json.loads(output) if output else None


@pytest.mark.parametrize("ids", [["--id", "n"], ["--id-from-content"]])
@first_on("sqlite")
def test_kill_in_mid_import_then_the_same_command(shop, tmp_path, ids):
    shop.terms(catalog())
    rows = "".join(
        f"acme,use,2026-{'04' if n == 1 else '03'}-10T00:00:00Z,{n},{n}\n" for n in range(1, 451)
    )
    file = write(tmp_path / "usage.csv", f"customer,type,occurred_at,n,units\n{rows}")
    command = ["ingest", file, "--source", "feed", *ids, "--json"]
    shop.at("04-11")

    doomed = start(
        shop, *command, prelude=killed_after("meterbook.events.store.chain", "record_batch", 3)
    )

    assert finish(doomed) == (-signal.SIGKILL, None)
    assert len(shop.events.list()) == 200
    assert shop.close().issued == []  # half a file moves no source
    assert len(shop.status().unfinished_imports) == 1
    status, counts = finish(
        start(
            shop, *command, prelude=killed_after("meterbook.events.store.chain", "record_batch", 99)
        )
    )
    assert (status, counts["import"], counts["accepted"]) == (0, 1, 450)
    assert totals(shop.close()) == ["101474.00"]
    assert shop.verify().mismatches == []


def test_kill_in_mid_close_then_the_same_command(shop):
    shop.terms(catalog())
    shop.send(use(100, "03-10"))
    shop.close_on("04-02")
    shop.send(use(7, "03-11"), use(50, "04-11"), use(1, "05-02"), source="api")

    doomed = start(
        shop,
        "close",
        "--json",
        prelude=killed_after("meterbook.invoicing.closed_periods", "save", 1),
    )

    assert finish(doomed) == (-signal.SIGKILL, None)
    assert len(shop.invoices.list()) == 1
    assert finish(start(shop, "close", "--json"))[0] == 0
    assert [(invoice.number, lines(invoice)) for invoice in shop.invoices.list()] == [
        ("INV-000001", [("usage", "100.00")]),
        ("INV-000002", [("usage", "50.00"), ("usage", "7.00", "Mar")]),
    ]
    assert shop.close().issued == []


@first_on("postgresql")
def test_four_closes_at_once_issue_one_invoice(shop, tmp_path):
    shop.terms(catalog())
    shop.send(use(100, "03-10"), use(1, "04-02"), source="api")
    (ready := tmp_path / "ready").mkdir()
    # Each plans the same invoice before any of them commits it.
    together = f"""
import os, time, meterbook.invoicing.close.planning as planning
real = planning.plan
def plan(*arguments):
    planned = real(*arguments)
    open(os.path.join({str(ready)!r}, str(os.getpid())), "w").close()
    for _ in range(6000):
        if len(os.listdir({str(ready)!r})) == 4:
            return planned
        time.sleep(0.01)
planning.plan = plan
"""
    results = [
        finish(one) for one in [start(shop, "close", "--json", prelude=together) for _ in range(4)]
    ]

    assert [status for status, _ in results] == [0] * 4
    assert [invoice["total"] for _, result in results for invoice in result["issued"]] == ["100.00"]
    assert [(invoice.number, invoice.period) for invoice in shop.invoices.list()] == [
        ("INV-000001", "March 2026")
    ]


def test_an_event_that_lands_while_a_close_computes_becomes_an_adjustment(shop, monkeypatch):
    shop.terms(catalog())
    shop.send(use(100, "03-10"))
    plan = planning.plan

    def plan_slowly(*arguments):
        monkeypatch.undo()
        planned = plan(*arguments)
        shop.send(use(7, "03-11"))
        shop.close()  # it finds nothing to do, at a later cut
        return planned

    monkeypatch.setattr(planning, "plan", plan_slowly)
    assert totals(shop.at("04-02").close("2026-04-01")) == ["100.00"]
    assert lines(shop.invoice_on("05-02"))[-1] == ("usage", "7.00", "Mar")


@pytest.fixture
def invoiced(shop):
    shop.terms(catalog())
    shop.send(use(1, "03-09", "first"))
    shop.send(use(2, "03-10", "a", note="x"), use(4, "03-11", "b"))
    shop.close_on("04-02")
    assert shop.verify().mismatches == []
    return shop


def found(shop, number=None):
    return [f"{mismatch.where}: {mismatch.problem}" for mismatch in shop.verify(number).mismatches]


def test_a_tampered_event_fails_verify_and_is_named(invoiced):
    rewrite_last_segment(invoiced, lambda rows: [rows[0], {**rows[1], "data": '{"units":40}'}])
    problems = found(invoiced)
    assert "event b of acme (seq 4): it is not the event that was accepted" in problems
    assert "INV-000001, total: issued as 7.00, recomputed as 43.00" in problems
    assert finish(start(invoiced, "verify", "--json"))[0] == 1


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda rows: [{**rows[0], "data": '{"note":"y","units":2}'}, rows[1]], "event a of acme"),
        (lambda rows: [{**rows[0], "ingested_at": 0}, rows[1]], "do not match its checksum"),
        (lambda rows: rows[:1], "had 2 events and now has 1"),
        (lambda rows: [*rows, {**rows[1], "seq": 99}], "belong to no batch"),
    ],
)
def test_any_change_to_stored_events_is_found_even_after_compaction(invoiced, change, problem):
    invoiced.compact()
    rewrite_last_segment(invoiced, lambda rows: [rows[0], *change(rows[1:])])
    assert any(problem in one for one in found(invoiced, "INV-000001"))


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE segment_files SET parquet = :junk WHERE id = 2",
        "DELETE FROM segment_files WHERE id = 2",
        "DELETE FROM segments WHERE id = 2",
        "UPDATE recent_batches SET body = :junk",
        "DELETE FROM recent_batches",
    ],
)
def test_a_damaged_log_is_never_billed_from(invoiced, damage):
    with invoiced.log.database.write() as tx:
        segments.seal(tx, invoiced.now)
    invoiced.send(use(5, "04-10"))
    with invoiced.log.database.write() as tx:
        if "segment" in damage:
            segments.seal(tx, invoiced.now)
        tx.execute(text(damage), {"junk": b"junk"})
    with pytest.raises(Damaged, match="verify"):
        invoiced.close_on("05-02")
    assert any("seq 5 to 5" in one for one in found(invoiced))


@pytest.mark.parametrize(
    ("table", "column"), [("documents", "body"), ("decisions", "actor"), ("batches", "digest")]
)
def test_the_database_refuses_to_rewrite_history(invoiced, table, column):
    on_sqlite = invoiced.log.database.path
    wholesale = f"REPLACE INTO {table} SELECT * FROM {table}" if on_sqlite else f"TRUNCATE {table}"
    for statement in (f"UPDATE {table} SET {column} = 'x'", f"DELETE FROM {table}", wholesale):
        with pytest.raises(Unavailable, match="append-only"), invoiced.log.database.write() as tx:
            tx.execute(text(statement))

    drop_guard(invoiced, table)
    with invoiced.log.database.write() as tx:
        tx.execute(text(f"UPDATE {table} SET {column} = {column} || ' '"))
    assert found(invoiced)


def test_compaction_changes_no_bill_and_loses_no_reader(shop, monkeypatch):
    monkeypatch.setattr(recent, "SEALED_AT", 2)
    shop.terms(catalog(policy="review_floor = 99"))
    for day in range(1, 10):
        shop.send(use(day, f"03-0{day}", f"m{day}"), use(1, f"04-0{day}", customer=f"c{day}"))
    assert totals(shop.close_on("04-10")) == ["45.00"]
    reader = current_view(shop.log).standing(Scope(), [])
    read = next(reader).num_rows

    done = shop.compact()

    assert (done.events, done.segments_before, done.segments_after) == (18, 9, 2)
    assert read + sum(part.num_rows for part in reader) == 18
    assert shop.send(use("2.0", "03-02", "m2"), use(5, "03-20")) == {"duplicate": 1, "accepted": 1}
    shop.send(use(4, "03-03", "m3"), correct=True, reason="recount")
    assert shop.at("04-11").compact().deleted == 9
    assert lines(shop.invoice_on("05-02"))[-1] == ("usage", "6.00", "Mar")
    assert shop.verify().mismatches == []


def test_small_batches_are_sealed_and_every_reader_sees_each_event_once(shop, monkeypatch):
    monkeypatch.setattr(recent, "SEALED_AT", 4)
    shop.terms(catalog())
    for number in range(1, 11):
        reader = current_view(shop.log).standing(Scope(), [])
        read = next(reader).num_rows if number > 1 else 0
        shop.send(use(number, "03-10", f"é{number}", request_id=f"r{number}" * (number % 2)))
        assert read + sum(part.num_rows for part in reader) == number - 1
        assert shop.send(use(0, "03-10", f"é{number}")) == {"conflict": 1}
    with shop.log.database.read() as tx:
        assert [segment.events for segment in segments.pin(tx, Scope())] == [4, 4]
    assert totals(shop.close_on("04-02")) == ["55.00"]
    assert shop.verify().mismatches == []


def test_the_migrations_build_the_schema_that_the_code_uses(shop):
    with shop.log.database.read() as tx:
        assert compare_metadata(MigrationContext.configure(tx), schema.metadata) == []
    config = Config()
    config.set_main_option("script_location", "meterbook.storage:migrations")
    revisions = [
        revision.revision for revision in ScriptDirectory.from_config(config).walk_revisions()
    ]
    assert tuple(reversed(revisions)) == schema.FORMATS


def test_books_from_a_newer_version_are_refused_untouched(invoiced):
    database = invoiced.log.database

    def everything():
        with database.read() as tx:
            return [tx.execute(select(table)).all() for table in schema.metadata.sorted_tables]

    with database.write() as tx:
        tx.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    before = everything()
    with pytest.raises(Refused, match="newer version"):
        Books(invoiced.location)
    assert everything() == before


def test_a_file_that_is_not_books_is_refused_untouched(tmp_path):
    with closing(sqlite3.connect(tmp_path / "other.db")) as other:
        other.execute("CREATE TABLE theirs (x)")
    for path in (tmp_path / "other.db", Path(write(tmp_path / "notes.txt", "notes " * 100))):
        before = path.read_bytes()
        with pytest.raises(Refused, match="Meterbook books"):
            Books(path)
        assert path.read_bytes() == before


def test_a_password_never_reaches_a_message(postgres):
    url = postgres.url("absent")
    with pytest.raises(Unavailable, match="absent") as raised:
        Books(url)
    assert url.split(":")[2].split("@")[0] not in str(raised.value)


def test_ingestion_goes_on_during_a_compaction(shop, monkeypatch):
    shop.terms(catalog())
    shop.send(use(1, "03-10", "a"))
    pack = segment_files.pack

    def pack_while_others_write(events):
        monkeypatch.undo()
        assert shop.send(use(2, "03-10"), use("1.0", "03-10", "a")) == {
            "accepted": 1,
            "duplicate": 1,
        }
        return pack(events)

    monkeypatch.setattr(segment_files, "pack", pack_while_others_write)
    assert shop.compact().events == 1
    assert totals(shop.close_on("04-02")) == ["3.00"]
