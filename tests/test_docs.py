import re
import shutil
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(
        rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL
    )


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


def test_the_python_example_runs(checkout):
    (example,) = blocks("docs/python.md", "python")
    exec(example, {})
    assert len(checkout.json("invoices list --books shop.db")) == 2


def test_the_catalog_pages_examples_make_one_catalog(lite):
    lite.terms("\n".join(blocks("docs/catalog.md", "toml")))
    assert [
        one.number for one in lite.at("02-02").close("2026-02-02", force=True, reason="test").issued
    ] == ["INV-004120"]


@pytest.mark.parametrize(
    ("tool", "made"),
    [
        ("command_reference.py", "docs/commands.md"),
        ("demo_usage.py", "examples/ai-api/usage.jsonl"),
    ],
)
def test_generated_files_are_current(tool, made):
    printed = subprocess.check_output([sys.executable, ROOT / "tools" / tool], encoding="utf-8")
    assert printed == (ROOT / made).read_text(encoding="utf-8")


@pytest.mark.parametrize("page", ["contracts.md", "disputes.md", "grace.md", "month-end.md"])
def test_the_guides_commands_run(checkout, page):
    checkout.at("04-05")
    for line in "".join(blocks(f"docs/{page}", "sh")).replace("\\\n", " ").splitlines():
        command, _, comment = line.removeprefix("meterbook ").partition("#")
        checkout(command, 1 if "exits with 1" in comment else 0)


def test_the_sdk_example_runs(site, checkout):
    (example,) = blocks("docs/producers.md", "python")
    site.at(f"{datetime.now(UTC):%Y-%m-%dT%H:%M}")
    exec(example, {"url": site.url, "key": site.key("ingest")})
    assert [one.id for one in site.shop.events.list()] == ["req-81"]
