"""Other people's files, with answers that were worked out without Meterbook.

They are not in this repository; docs/development.md says where they come from.
"""

import json
import shlex
from collections import Counter
from fractions import Fraction
from pathlib import Path

import pytest
from msgspec.structs import replace

from meterbook import FileOptions, InvalidFile, bill
from scenario import long, outcomes, write

OUTPUT_BY_MONTH = [226_554, 1_253_504, 538_069, 1_115_769, 509_099, 854_001, 498_073]
CURSOR = {"map": {"occurred_at": "Date"}, "set": {"customer": "me", "type": "use"}}


def sums(path, *prices, more=""):
    meters = "".join(
        f'[meters.m{n}]\nevent = "use"\naggregation = "sum"\nvalue = "{field}"\n{more}\n'
        for n, (field, _) in enumerate(prices)
    )
    listed = ", ".join(
        f'{{ meter = "m{n}", price = {price}, per = 1e6 }}' for n, (_, price) in enumerate(prices)
    )
    default = '[default_subscription]\nplan = "p"\nstart = 2014-01-01'
    return write(
        path / "billing.toml",
        f'{meters}[plans.p]\ncurrency = "USD"\nprices = [{listed}]\n{default}',
    )


def test_azure(public_data, tmp_path):
    options = FileOptions(
        map={"occurred_at": "TIMESTAMP"},
        set={"customer": "azure", "type": "use"},
        id_from_content=True,
        timezone="UTC",
    )
    config = sums(tmp_path, ("ContextTokens", 3), ("GeneratedTokens", 15))
    result = bill(public_data / "azure-llm-2023-code.csv", config=config, options=options)
    (invoice,) = result.issued
    assert outcomes(result.events) == {"accepted": 8_819}
    assert [(line.quantity, str(line.amount)) for line in invoice.lines] == [
        (18_059_974, "54.18"),
        (245_896, "3.69"),
    ]
    assert str(invoice.total) == "57.87"


@pytest.mark.parametrize(
    ("files", "revised"), [long("cursor-daily-exports/*.csv", 234), ("cursor-usage-events.csv", 0)]
)
def test_cursor(public_data, tmp_path, files, revised):
    config = sums(tmp_path, ("Output Tokens", 1), ("Total Tokens", 1))
    result = bill(
        *sorted(public_data.glob(files)),
        config=config,
        options=FileOptions(**CURSOR, id_from_content=True),
    )
    assert result.events.accepted == 1_480
    assert [invoice.lines[0].quantity for invoice in result.issued] == OUTPUT_BY_MONTH
    assert sum(int(invoice.lines[1].quantity) for invoice in result.issued) == 421_795_472
    assert sum(entry.events for entry in result.unbilled if entry.reason == "conflict") == revised


@pytest.mark.long
@pytest.mark.parametrize("ids", [{"id": ["Date"]}, {"id_from_content": True}])
def test_cursor_as_corrections(public_data, lite, tmp_path, ids):
    lite.apply(sums(tmp_path, ("Cost", 1), more='unless = { Cost = "Included" }'))
    files = sorted(public_data.glob("cursor-daily-exports/*.csv"))
    result = lite.at("03-01").ingest(
        *files, correct=True, reason="revised", options=FileOptions(**CURSOR, **ids)
    )
    assert result.accepted == 1_480
    costs = [Fraction(invoice.lines[0].quantity) for invoice in lite.close("2026-03-01").issued]
    assert sum(costs) == Fraction("163.155")


def test_umts_lateness(public_data, cli):
    config = sums(Path(), ("S.Http.Content.Length", 1))
    file = shlex.quote(str(public_data / "ooo-umts-d3.csv"))
    options = (
        "--map occurred_at=S.Client.Detection.Time --map ingested_at=S.Message.received.time.ms"
        " --set customer=lab --set type=use --id S.Device.ID,S.Message.ID --null NA"
    )
    cli(f"bill {file} {options} --config {config} --keep meterbook.db")
    for report in (cli.json(f"lateness {file} {options}"), cli.json("lateness")):
        figures = [report[f"{name}_seconds"] for name in ("p50", "p95", "p99", "max")]
        assert figures == ["0.094", "0.244", "0.292", "5.531"]


def test_umts(public_data, tmp_path):
    options = FileOptions(
        map={"occurred_at": "S.Client.Detection.Time", "ingested_at": "S.Message.received.time.ms"},
        set={"customer": "lab", "type": "use"},
        id=["S.Device.ID", "S.Message.ID"],
        null=["NA"],
    )
    result = bill(
        public_data / "ooo-umts-d3.csv",
        config=sums(tmp_path, ("S.Http.Content.Length", 1)),
        options=options,
    )
    assert (outcomes(result.events), result.replayed) == ({"accepted": 9_600}, True)
    assert [invoice.lines[0].quantity for invoice in result.issued] == [13_120_320]


@pytest.mark.parametrize(
    ("name", "events"),
    [
        ("azure-llm-2023-code.csv", 8_819),
        ("cursor-usage-events.csv", 1_480),
        long("ooo-umts-d3.csv", 9_600),
    ],
)
def test_draft(public_data, cli, name, events):
    drafted = cli.json(f"draft {shlex.quote(str(public_data / name))}")
    write("billing.toml", drafted["catalog"])
    issued = cli.json(drafted["command"].removeprefix("meterbook "))["issued"]
    assert sum(int(invoice["lines"][0]["quantity"]) for invoice in issued) == events


def test_csv_spectrum(public_data, lite):
    options = FileOptions(
        set={"customer": "c", "type": "t", "occurred_at": "2026-01-01T00:00:00Z"},
        id_from_content=True,
    )
    files = sorted(public_data.glob("csv-spectrum/*.csv"))
    assert len(files) == 11
    for file in files:
        own = replace(options, set={**options.set, "customer": file.stem})
        lite.ingest(file, options=own)
        rows = json.loads(file.with_suffix(".json").read_text(encoding="utf-8"))
        expected = [{key: value for key, value in row.items() if value} for row in rows]
        assert [event.data for event in lite.events.list(customer=file.stem)] == expected


def test_cloud_events(public_data, lite):
    counts = Counter()
    for file in sorted(public_data.glob("cloudevents/spec-example-[1-57].json")):
        with pytest.raises(InvalidFile, match="no subject"):
            lite.ingest(file)
        counts.update(outcomes(lite.ingest(file, options=FileOptions(set={"customer": file.stem}))))
    assert counts == {"accepted": 7}
    assert lite.events.list(customer="spec-example-4")[0].data["value"] == "1.5"
    assert outcomes(lite.ingest(public_data / "cloudevents/spec-example-8.json")) == {}
