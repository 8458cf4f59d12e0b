"""Plays docs/gateway.md with each of the example gateways."""

import shutil
import subprocess
import sys

import pytest

from doc_pages import blocks, in_a_shell
from meterbook import Books
from scenario import ROOT, lines, long
from served import free_port

PAGE = "docs/gateway.md"


def gateway_in(language, folder):
    if language == "go":
        build = ["go", "build", "-C", ROOT / "examples/gateway/go", "-o", folder / "gateway"]
        subprocess.run(build, check=True)
        return folder / "gateway"
    if language == "javascript":
        return f"node {ROOT}/examples/gateway/gateway.mjs"
    return f"{sys.executable} examples/gateway/gateway.py"


@pytest.mark.parametrize(
    "language",
    [
        long("python"),
        *(pytest.param(name, marks=pytest.mark.sdks) for name in ("javascript", "go")),
    ],
)
def test_a_customer_runs_out_is_topped_up_and_is_billed_exactly(language, tmp_path):
    shutil.copytree(ROOT / "examples/gateway", tmp_path / "examples/gateway")
    script = f"GATEWAY='{gateway_in(language, tmp_path)}'\n" + "".join(blocks(PAGE, "sh"))
    for port in ("8080", "8081"):
        script = script.replace(port, f"${{port{port}}}")
    ports = f"port8080={free_port()} port8081={free_port()}\n"

    assert in_a_shell(ports + script, tmp_path) == "".join(blocks(PAGE, "text"))

    with Books(tmp_path / "gateway.db") as books:
        assert [lines(invoice) for invoice in books.invoices.list()] == [
            [("prepaid", "3.00")],
            [("prepaid", "10.00")],
            [("usage", "5.73"), ("prepaid", "-3.00"), ("prepaid", "-2.73")],
        ]
        assert (books.verify().mismatches, books.reconcile().diffs) == ([], [])


def test_the_page_quotes_the_python_gateway():
    (quoted,) = blocks(PAGE, "python")
    assert "".join(quoted.split()) in "".join(
        (ROOT / "examples/gateway/gateway.py").read_text().split()
    )
