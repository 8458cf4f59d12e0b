import csv
import io
import json
import os
import pty
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from typer.main import get_command

from abroad import march
from meterbook import Refused
from meterbook.cli import app
from meterbook.cli.output import pages
from scenario import ROOT, Shop, catalog, first_on, outcomes, time, totals, use, write


@pytest.fixture
def run(cli, new_location):
    cli.env["METERBOOK_BOOKS"] = new_location()
    cli.at("03-01")("init --sandbox")
    cli(f"apply {write('billing.toml', catalog())}")
    return cli


def test_a_month_by_command(run):
    march = write("march.jsonl", [use(100, "03-10", "m"), use(100, "03-10", "m")])
    counts = run.at("03-31").json(f"ingest {march} --source feed")
    assert (
        counts.items()
        >= {
            "import": 1,
            "accepted": 1,
            "duplicate": 1,
            "conflict": 0,
            "corrected": 0,
            "rejected": 0,
        }.items()
    )
    assert run.at("04-02").json("close")["waiting_for"] == ["feed"]
    assert "Waiting for: feed" in run("status").stdout
    run("close --through 2026-04-01", 2)
    run("sources heartbeat feed")
    assert run.json("sources list")["watermark"] == "2026-04-02T00:00:00Z"

    (invoice,) = run.json("close")["issued"]

    assert (
        invoice.items()
        >= {
            "number": "INV-000001",
            "kind": "invoice",
            "customer": "acme",
            "currency": "USD",
            "period_start": "2026-03-01T00:00:00Z",
            "period_end": "2026-04-01T00:00:00Z",
            "total": "100.00",
        }.items()
    )
    assert (
        invoice["lines"][0].items()
        >= {
            "kind": "usage",
            "meter": "units",
            "quantity": "100",
            "amount": "100.00",
            "adjustment_for_period": None,
        }.items()
    )
    assert (
        run.json("invoices list --customer acme")
        == [run.json("invoices show INV-000001")]
        == [invoice]
    )

    run("ingest -", stdin=json.dumps(use(50, "03-11")))
    run("close")
    (review,) = run.json("reviews list")
    assert (review["customer"], review["amount"]) == ("acme", "50.00")
    run(f"reviews approve {review['id']} --reason 'real usage' --by ana")
    assert [(one["reason"], one["amount"]) for one in run.json("unbilled")] == [
        ("pending", "50.00")
    ]
    assert (
        run.json("history")[-1].items()
        >= {"actor": "ana", "at": "2026-04-02T00:00:00Z", "reason": "real usage"}.items()
    )
    assert run.json("verify").items() >= {"checked": 1, "mismatches": []}.items()


REPORTS = [
    "prepaid list",
    "one-offs list",
    "sync list",
    "status",
    "history",
    "unbilled",
    "verify",
    "compact",
    "close --dry-run --through 2027-01-01",
    "refresh",
    "reconcile",
    "reconcile --runs",
    "explain INV-000001",
    "explain INV-000001 --line 1",
    "usage",
    "usage --from 2026-03-01",
    "revenue",
    "ledger journal",
    "reprice INV-000001",
    "simulate prices --config billing.toml",
    "simulate grace 1h",
    "lateness",
    "alerts",
    "policy",
    "catalog export",
    "customers list",
    "customers show acme",
    "subscriptions list",
    "sources list",
    "invoices list",
    "invoices show INV-000001",
    "reviews list",
    "reviews show 1",
    "backfills list",
    "backfills show old",
    "events list",
    "events imports",
    "events rejected",
    "events conflicts",
    "events void --import 1 --reason no --dry-run",
]


@first_on("sqlite", "new_location")
def test_every_report_is_text_json_and_csv_and_users_text_stays_text(run):
    hostile = "=cmd|' /C calc'!A0"
    run("customers change acme --name '@SUM(1) \x1b[2J[bold]'")
    events = [
        use(100, "03-10", "m"),
        use(1, "03-10", "m"),
        use(1, "03-10", ""),
        use(-5, "03-10", "+1", customer=hostile),
    ]
    run.at("04-02")(f"ingest {write('a.jsonl', events)} --source feed", 1)
    run("close --through 2026-04-01 --force --reason now")
    run(f"ingest {write('b.jsonl', [use(50, '03-11')])} --backfill old")
    run("events void --customer acme --type use --id m --reason=-1+1")
    run("sources heartbeat feed")
    run("close")
    run("prepaid add --customer acme --amount 5 --free --reason =deal")
    run("charge --customer acme --amount 5 --reason @work")
    cells = set()
    for report in REPORTS:
        assert "\x1b" not in run(report).stdout
        assert run.json(report) is not None
        header, *rows = csv.reader(io.StringIO(run(f"{report} --csv").stdout))
        assert {len(row) for row in rows} <= {len(header)}
        cells.update(cell for row in rows for cell in row)
    assert {cell for cell in cells if cell.startswith(tuple("=+-@"))} == {"-100.00", "-100"}
    assert {f"'{hostile}", "'+1", "'-1+1"} <= cells


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("invoices show INV-9", "no document"),
        ("reviews approve 7 --reason x", "no review"),
        ("reviews approve 99999999999999999999 --reason x", "no review"),
        ("backfills approve nope --reason x", "no backfill"),
        ("events void --import 5 --reason x", "no import"),
        ("events void --customer acme --reason x", "--type"),
        ("events dismiss --reason ' '", "reason is required"),
        ("sources retire nope", "no source"),
        ("close --through soon", "not a time"),
        ("close --force --reason x", "--through"),
        ("ingest billing.toml --correct", "reason is required"),
        ("ingest billing.toml --map customer", "NAME=VALUE"),
        ("ingest billing.toml --timezone Mars", "not a time zone"),
        ("ingest billing.toml --encoding rot13", "not a text encoding"),
        ("ingest . --match '*.none'", "has no file"),
        ("apply absent.toml", "No such file"),
        ("subscriptions add acme --plan basik", "did you mean 'basic'"),
        ("export billing.toml", "exists"),
        ("status --books mysql://x", "postgresql://"),
    ],
)
def test_a_mistake_is_a_refusal_that_names_its_cause(cli, line, words):
    cli(f"apply {write('billing.toml', catalog())}")
    result = cli(line, 2)
    assert (words in result.stderr, result.stdout) == (True, "")


def test_live_books_refuse_a_test_clock(cli):
    cli.at("03-01")("init", 2)
    cli(f"apply {write('billing.toml', catalog())}", 2)
    cli.env["METERBOOK_NOW"] = None
    cli("status", 2)
    cli("apply billing.toml --dry-run")
    assert not Path("meterbook.db").exists()
    cli("init")
    assert Path("meterbook.db").stat().st_mode & 0o077 == 0
    cli("init --sandbox", 2)
    assert "METERBOOK_NOW" in cli.at("03-01")("status", 2).stderr


def test_an_export_is_plain_parquet_that_bills_the_same(shop, lite, tmp_path):
    events = [
        use("0.1", "03-10", "a", source="x"),
        use(2, "03-10", "b"),
        use(4, "03-10", "c", request_id="r"),
    ]
    shop.send(*events, source="api")
    shop.events.void("acme", "use", "b", "wrong")

    assert shop.export(tmp_path / "log.parquet") == 2
    assert shop.export(tmp_path / "all.parquet", all=True) == 3
    with pytest.raises(Refused, match=r"\.parquet, not \.CSV"):
        shop.export(tmp_path / "log.CSV")

    first = pq.read_table(tmp_path / "log.parquet").to_pylist()[0]
    assert (first["id"], first["occurred_at"], first["source"]) == ("a", time("03-10"), "api")
    assert outcomes(shop.ingest(tmp_path / "log.parquet")) == {"duplicate": 2}
    trimmed = pq.read_table(tmp_path / "log.parquet").drop_columns(["standing", "seq"])
    pq.write_table(trimmed, tmp_path / "trimmed.parquet")
    assert outcomes(shop.ingest(tmp_path / "trimmed.parquet")) == {"duplicate": 2}
    lite.terms(catalog())
    lite.at("04-01").ingest(tmp_path / "all.parquet")
    assert totals(lite.close("2026-04-01")) == ["4.10"]


def test_a_backup_is_whole_while_the_books_are_being_written(lite, tmp_path):
    lite.at("03-31").record([use(1, "03-10")])
    writer = threading.Thread(
        target=lambda: [lite.record([use(1, "03-10")] * 2) for _ in range(60)]
    )
    writer.start()
    for number in range(5):
        lite.backup(tmp_path / f"copy{number}.db")
    writer.join()
    for number in range(5):
        with Shop(str(tmp_path / f"copy{number}.db")) as copy:
            assert copy.verify().mismatches == []
            assert copy.verify().events == len(copy.events.imports())
    with pytest.raises(Refused, match="exists"):
        lite.backup(lite.location)


def test_postgresql_books_survive_a_dump_and_restore(postgres, tmp_path):
    with postgres.database() as first, postgres.database() as second, Shop(first) as shop:
        shop.terms(catalog())
        shop.send(event := use(5, "03-10"))
        shop.close_on("04-02")
        with pytest.raises(Refused, match="pg_dump"):
            shop.backup(tmp_path / "books.dump")
        subprocess.run(
            [
                postgres.binaries / "pg_dump",
                "--format=custom",
                "--file",
                tmp_path / "books.dump",
                first,
            ],
            check=True,
        )
        subprocess.run(
            [postgres.binaries / "pg_restore", "--dbname", second, tmp_path / "books.dump"],
            check=True,
        )
        with Shop(second) as restored:
            assert (restored.verify().checked, restored.verify().mismatches) == (1, [])
            assert restored.send(event) == {"duplicate": 1}


def test_a_terminal_gets_a_progress_bar(cli):
    main, side = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "meterbook",
        "ingest",
        write("a.jsonl", [use(1, "01-01")]),
        "--json",
    ]
    env = {key: value for key, value in os.environ.items() if not key.startswith("METERBOOK")}
    output = subprocess.check_output(command, stderr=side, env={**env, "TERM": "xterm"})
    assert b"Storing a.jsonl" in os.read(main, 1 << 16)
    assert json.loads(output)["accepted"] == 1
    os.close(main)
    os.close(side)


def test_help_lists_each_command_once_under_a_heading_with_a_whole_sentence(cli):
    commands, page = get_command(app).commands, cli("--help").stdout
    listed = page.partition("Try it on a file:")[2]
    assert sorted(re.findall(r"^  (\S+)", listed, re.MULTILINE)) == sorted(commands)
    assert "what is accrued and what was invoiced. ledger" in " ".join(listed.split())
    for name in (name for name in commands if hasattr(commands[name], "commands")):
        listed += cli(f"{name} --help").stdout.partition("Commands:")[2]
    assert "Take back an end that is still to come." in listed
    assert "..." not in listed


def test_help_loads_none_of_the_engine():
    probe = (
        "import sys, meterbook.cli; print({'duckdb', 'pyarrow', 'sqlalchemy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", probe], text=True) == "set()\n"


def test_a_wheel_holds_all_that_the_command_needs(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
        capture_output=True,
    )
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    shutil.copytree(ROOT / "examples/ai-api", tmp_path, dirs_exist_ok=True)
    program = "import meterbook.cli; print(meterbook.__file__); meterbook.cli.main()"
    arguments = ["bill", "usage.jsonl", "--config", "billing.toml", "--keep", "kept.db"]
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    output = subprocess.check_output(
        [sys.executable, "-c", program, *arguments], cwd=tmp_path, env=env, text=True
    )
    assert output.startswith(str(tmp_path / "site"))
    assert "126.99" in output
    assert (tmp_path / "site/meterbook/drafting/exports.toml").exists()


def test_the_terminal_gives_a_reverse_charge_the_legal_words_of_the_pdf(lite):
    invoice = march(lite, tax="reverse_charge")
    assert invoice.tax == 0
    assert list(pages.invoice(invoice))[-1] == (
        "  Reverse charge: the customer is liable for the VAT, under Article 196 of"
        " Directive 2006/112/EC."
    )
