import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from datetime import UTC, datetime
from fractions import Fraction
from pathlib import Path

import pytest

import brokers
import fake_stripe
from doc_pages import blocks, in_a_shell, parsed
from scenario import ROOT, time, use, write
from served import free_port


@pytest.fixture
def checkout(cli):
    shutil.copytree(ROOT / "examples", "examples")
    return cli


def test_the_readmes_commands_run(checkout):
    (commands,) = blocks("README.md", "sh")
    for line in commands.splitlines():
        checkout(line.removeprefix("meterbook ").partition("#")[0])
    assert {one["period"] for one in checkout.json("invoices list")} == {
        "January 2026",
        "February 2026",
    }


# It waits for two scheduled closes, and the scheduler rests longer on a busy machine.
@pytest.mark.timeout(600)
@pytest.mark.long
def test_the_tutorial_prints_what_it_shows(cli, tmp_path):
    if not (shutil.which("bash") and shutil.which("curl")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("bash or curl is not installed")
    (catalog,) = blocks("docs/tutorial.md", "toml")
    write("billing.toml", catalog)
    script = "".join(blocks("docs/tutorial.md", "sh")).replace("8080", str(free_port()))

    printed = in_a_shell(script, tmp_path)

    shown = "".join(blocks("docs/tutorial.md", "text"))
    assert [line.rstrip() for line in printed.splitlines()] == shown.splitlines()
    march, april = cli.at("05-02").json("invoices list")
    assert (march["total"], april["total"]) == ("110.00", "85.00")
    lines = cli.json("invoices show INV-000002")["lines"]
    assert [(line["amount"], line["adjusted_period"]) for line in lines] == [
        ("20.00", None),
        ("50.00", None),
        ("15.00", "March 2026"),
    ]


def test_the_python_example_runs(checkout):
    (example,) = blocks("docs/python.md", "python")
    exec(example, {})
    assert len(checkout.json("invoices list --books shop.db")) == 2


def test_the_catalog_pages_examples_make_one_catalog(lite):
    lite.terms("\n".join(blocks("docs/catalog.md", "toml")))
    assert [
        invoice.number
        for invoice in lite.at("02-02").close("2026-02-02", force=True, reason="test").issued
    ] == ["INV-004120"]


@pytest.mark.parametrize(
    ("tool", "made"),
    [
        ("command_reference.py", "docs/commands.md"),
        ("catalog_reference.py", "docs/catalog-keys.md"),
        ("demo_usage.py", "examples/ai-api/usage.jsonl"),
    ],
)
def test_generated_files_are_current(tool, made):
    printed = subprocess.check_output([sys.executable, ROOT / "tools" / tool], encoding="utf-8")
    assert printed == (ROOT / made).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "page", ["contracts.md", "disputes.md", "grace.md", "month-end.md", "your-data.md"]
)
def test_the_guides_commands_run(checkout, page):
    follow(checkout, page)


def test_the_month_end_from_invoice_to_cash_adds_up(checkout):
    follow(checkout, "invoice-to-cash.md")
    debits = Counter()
    for posting in checkout.json("ledger journal"):
        debits[posting["account_code"]] += Fraction(posting["amount"])
    assert debits == {"1200": 433, "1800": 1638, "3806": -171, "4400": -2000, "6930": 100}
    owed = [(its["customer"], its["open"]) for its in checkout.json("receivables")]
    assert owed == [("alder", "195.00"), ("birch", "238.00")]
    assert sum(Fraction(its["amount"]) for its in checkout.json("payments list")) == 1638
    report = [(row["name"], row["taxable"], row["tax"]) for row in checkout.json("tax")]
    assert report == [("de", "900.00", "171.00"), ("reverse_charge", "1000.00", "0.00")]
    assert checkout.json("reconcile")["diffs"] == []


def test_the_data_pages_examples_make_one_catalog(lite):
    lite.terms("\n".join(blocks("docs/your-data.md", "toml")))
    lite.send(use(1, "03-10", type="llm.call", prompt="hello"))
    assert [event.data for event in lite.events.list()] == [{"units": 1}]
    assert lite.prune(dry_run=True).before == time("2025-02-01")


def test_the_tax_pages_examples_make_one_catalog(lite):
    lite.terms("\n".join(blocks("docs/tax.md", "toml")))
    lite.at("03-01").subscriptions.add("bolt", "library")
    lite.send(*(use(None, "03-10", customer="bolt", type="download") for _ in range(100)))
    assert [str(tax.amount) for tax in lite.invoice_on("04-02").taxes] == ["57.00", "7.00"]
    exec(*blocks("docs/tax.md", "python"), service := {})
    assert [rate.description for rate in service["Rates"]().rates(None)] == [
        "State tax",
        "City tax",
    ]


def test_a_company_moves_in_through_one_shadow_month(checkout):
    printed = follow(checkout, "moving-in.md")
    assert blocks("docs/moving-in.md", "text")[0] in printed
    issued = [
        (its["number"], its["period"], its["total"]) for its in checkout.json("invoices list")
    ]
    assert issued == [
        ("EX-4121", "May 2026", "249.00"),
        ("EX-4122", "May 2026", "79.00"),
        ("EX-4123", "May 2026", "139.00"),
        ("EX-4124", "May 2026", "49.00"),
    ]


def follow(checkout, page):
    """Gives what each command printed."""
    checkout.at("04-05")
    printed = []
    for line in "".join(blocks(f"docs/{page}", "sh")).replace("\\\n", " ").splitlines():
        command, _, comment = line.removeprefix("meterbook ").partition("#")
        if line.startswith("export METERBOOK_NOW="):
            checkout.at(line.partition("=")[2])
        else:
            printed.append(checkout(command, 1 if "exits with 1" in comment else 0).stdout)
    return printed


# These wait to be stopped; their own tests run them.
ONLY_PARSED = ("serve", "sources retire api --producer", "consume --brokers pulsar", "flink")


def commands_of(page):
    return re.findall(r"(?m)^meterbook ([^#\n]*)", "".join(blocks(f"docs/{page}", "")))


@pytest.mark.parametrize(
    "page",
    [
        path.name
        for path in sorted(ROOT.glob("docs/*.md"))
        if commands_of(path.name) and path.name != "commands.md"
    ],
)
def test_every_other_command_in_the_docs(checkout, page):
    kafka = brokers.Kafka() if page == "kafka.md" else None
    example = Path("examples/ai-api/billing.toml").read_text(encoding="utf-8") + "\n[sync.stripe]"
    checkout.at("04-05")("init --sandbox")
    checkout(f"apply {write('billing.toml', example)}")
    checkout("charge --customer acme --amount 1 --reason postage --now")
    with fake_stripe.running() as stripe:
        checkout.env |= {"METERBOOK_STRIPE_KEY": "sk_test_1", "METERBOOK_STRIPE_URL": stripe.url}
        for line in commands_of(page):
            line = line.replace("INV-000042", "INV-000001").replace("init", "init --sandbox")
            if line.startswith(ONLY_PARSED):
                parsed(line)
            elif line.startswith("consume"):
                checkout(f"{line.replace('kafka:9092', kafka.topic.brokers)} --until-end")
            else:
                checkout(line)


def test_links_between_pages_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
                known = {
                    re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
                }
                assert anchor in known, (page.name, anchor)


def test_the_check_example_runs(site, checkout):
    (example,) = blocks("docs/sdks.md", "python")
    site.at(f"{datetime.now(UTC):%Y-%m-%dT%H:%M}")
    site.service.checker.start().result()  # as `serve` does
    exec(example, {"url": site.url, "key": site.key("gateway", "api")})
    assert [event.request_id for event in site.shop.events.list()] == ["req-81"]


def test_the_sdk_example_runs(site, checkout):
    (example,) = blocks("docs/producers.md", "python")
    site.at(f"{datetime.now(UTC):%Y-%m-%dT%H:%M}")
    exec(example, {"url": site.url, "key": site.key("ingest")})
    assert [event.id for event in site.shop.events.list()] == ["req-81"]


def test_each_commands_own_example_parses():
    examples = commands_of("commands.md")
    for line in examples:
        parsed(line.partition(" > ")[0])
    assert len(examples) > 20


def test_the_limits_pages_examples_make_one_catalog(lite):
    meter = '[meters.units]\nevent = "use"\naggregation = "sum"\nvalue = "units"\n'
    lite.terms(meter + "\n".join(blocks("docs/limits.md", "toml")))
    lite.at("03-01").subscriptions.add("acme", "starter")
    assert lite.act_on_spend().issued == ["INV-000001"]
    assert str(lite.checks.check("acme", feature="batch").remaining) == "20.00"
