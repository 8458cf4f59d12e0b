import re
from decimal import Decimal

import duckdb
import pyarrow as pa
import pytest

from doc_pages import blocks
from exports import export, files_of, query, stamps, units
from meterbook.core.decimals import trimmed
from meterbook.warehouse import daily_usage, event_days, finance
from model_stream import ModelStream, streaming
from scenario import ANY_SIZE, ROOT, Shop, catalog, outcomes, totals, use

BOTH = {"events": 1, "daily_usage": 1}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "warehouse"


def test_sums_stay_right_through_late_events_corrections_and_voids(shop, any_folder):
    shop.terms(catalog())
    shop.send(use("0.1", "03-10", "a"), use("0.2", "03-10T23:59:59.999999"), use(20, "03-11", "b"))
    export(shop, any_folder)
    assert units(any_folder) == {"03-10": "0.3", "03-11": "20"}

    shop.at("04-05").send(use(300, "03-10"), use(20, "03-11", "b"))
    assert export(shop, any_folder) == BOTH
    assert units(any_folder) == {"03-10": "300.3", "03-11": "20"}

    shop.send(use(25, "04-01", "b"), correct=True, reason="wrong month")
    export(shop, any_folder)
    assert units(any_folder) == {"03-10": "300.3", "04-01": "25"}

    shop.events.void("acme", "use", "a", "a test")
    shop.events.void_import(3, "it was right after all")
    export(shop, any_folder)
    assert units(any_folder) == {"03-10": "300.2", "03-11": "20"}

    shop.events.void_import(2, "a test")
    assert export(shop, any_folder) == BOTH
    assert units(any_folder) == {"03-10": "0.2", "03-11": "20"}
    assert export(shop, any_folder) == {}


def test_a_run_with_nothing_new_touches_nothing(lite, out):
    lite.terms(catalog())
    lite.prepaid.add("acme", 100, "a deal")
    lite.send(event := use(5, "03-10"))
    lite.close_on("04-02")
    export(lite, out)
    before = stamps(out)
    lite.at("04-09").send(event)
    lite.compact()
    lite.terms(catalog(customer='name = "Acme Ltd"'))
    assert (export(lite, out), stamps(out)) == ({}, before)


def test_a_late_event_costs_only_its_own_day(lite, out, monkeypatch):
    lite.terms(catalog())
    for day in ("02-10", "03-10", "03-11"):
        lite.send(use(1, day))
    lite.compact()
    export(lite, out)
    lite.send(use(20, "02-10"))
    standing, read = event_days._standing, []
    monkeypatch.setattr(
        event_days, "_standing", lambda *how: read.extend(parts := [*standing(*how)]) or parts
    )
    assert export(lite, out) == BOTH
    assert sum(map(len, read)) == 2
    assert units(out) == {"02-10": "21", "03-10": "1", "03-11": "1"}


def test_lines_and_entries_add_up_through_every_kind_of_correction(shop, out, monkeypatch):
    monkeypatch.setattr(finance, "DOCUMENTS_IN_A_FILE", 2)
    monkeypatch.setattr(finance, "ENTRIES_IN_A_FILE", 5)

    def sums():
        export(shop, out)
        ((billed,),) = query(out, "SELECT sum(amount) FROM invoice_lines")
        by_account = "SELECT account_code, sum(amount) FROM ledger_entries GROUP BY 1"
        return billed, {name: its for name, its in query(out, by_account) if its != "0"}

    shop.terms(terms := catalog('price = "0.10"', policy=ANY_SIZE, customer='tax = "10%"'))
    shop.send(use(1000, "03-10"))
    march = shop.invoice_on("04-02").number
    assert sums() == ("110", {"receivable": "110", "revenue": "-100", "tax": "-10"})
    shop.send(use(100, "03-11"), use(2000, "04-10"))
    april = shop.invoice_on("05-02").number
    assert sums()[0] == "341"
    full = stamps(out)["invoice_lines/000001.parquet"]

    shop.terms(terms := terms.replace("[customers.acme]", '[customers.acme]\nname = "Acme Ltd"'))
    shop.reissue(april, "a new name")
    assert sums()[0] == "341"
    assert query(out, "SELECT sum(quantity) FROM invoice_lines WHERE meter = 'units'") == [
        ("3100",)
    ]
    shop.one_offs.credit(None, 10, "goodwill", invoice=march)
    shop.payments.add(march, 99, "transfer")
    assert sums() == ("330", {"receivable": "231", "cash": "99", "revenue": "-300", "tax": "-30"})
    shop.void(next(its.number for its in shop.invoices.list() if its.replaces), "our mistake")
    assert sums() == ("99", {"cash": "99", "revenue": "-90", "tax": "-9"})
    shop.terms(terms + '[ledger.account_codes]\ncash = "1800"')
    assert sums() == ("99", {"1800": "99", "revenue": "-90", "tax": "-9"})

    assert stamps(out)["invoice_lines/000001.parquet"] == full
    by_document = query(out, "SELECT document, sum(amount) FROM invoice_lines GROUP BY 1")
    assert dict(by_document) == {
        its.number: str(trimmed(its.total)) for its in shop.invoices.list()
    }
    ids = query(out, "SELECT id FROM ledger_entries ORDER BY id")
    assert ids == [(number + 1,) for number in range(len(shop.ledger.journal()))]


def test_balances_follow_usage_and_the_close(lite, out):
    def balances():
        export(lite, out)
        return query(out, "SELECT unit, state, amount, balance, unbilled, available FROM balances")

    lite.terms(catalog())
    assert balances() == []
    lite.at("03-01").prepaid.add("acme", 100, "a deal")
    lite.send(use("30.25", "03-10"))
    assert balances() == [("USD", "valid", "100", "100", "30.25", "69.75")]
    lite.close_on("04-02")
    assert balances() == [("USD", "valid", "100", "69.75", "0", "69.75")]


AGGREGATIONS = "sum max min avg latest unique_count time_weighted running_level"


def test_each_days_value_is_what_usage_gives(lite, out, monkeypatch):
    monkeypatch.setattr(daily_usage, "_CUSTOMERS_AT_ONCE", 1)
    monkeypatch.setattr(event_days, "_ROWS_IN_A_GROUP", 2)
    kinds = {name: f'aggregation = "{name}"\nvalue = "units"' for name in AGGREGATIONS.split()}
    kinds["count"] = 'aggregation = "count"'
    kinds["p50"] = 'aggregation = "percentile"\npercentile = 50\nvalue = "units"'
    kinds["thirds"] = 'aggregation = "sum"\nformula = "units / 3"'
    meters = (
        f'[meters.m_{name}]\nevent = "use"\ndimensions = ["zone"]\n{its}\n'
        for name, its in kinds.items()
    )
    lite.terms(catalog(more="".join(meters)))

    def check():
        export(lite, out)
        series = lite.usage(start="2026-03-01", end=f"{lite.now:%F}", interval="day")
        expected = {
            (f"{day.period_start:%m-%d}", day.customer, its.meter, *row.dimensions.values(), str(n))
            for day in series
            for its in day.meters
            for row in its.breakdown
            if (n := row.quantity)
        }
        found = query(
            out,
            "SELECT day, customer, meter, dimensions->>'zone', day_value FROM daily_usage"
            f" WHERE meter != 'units' AND day_value != 0 AND day < '{lite.now:%F}'",
        )
        assert sorted(found, key=str) == sorted(expected, key=str)

    lite.send(
        *(use(n, f"03-10T0{n}:00", zone="eu") for n in (7, 2, 2, 5)),
        use("0.5", "03-10T18:00"),
        use("n/a", "03-11", zone="eu"),
        use(4, "03-10T12:00", customer="bolt", zone="us"),
        use(0, "03-12T06:00", customer="bolt", zone="us"),
        use(9, "03-13T08:00", "last", zone="eu"),
    )
    lite.at("03-15")
    check()
    lite.at("03-17").send(use(3, "03-08T20:00", zone="eu"), use(1, "03-11T01:00"))
    lite.events.void("acme", "use", "last", "a test")
    check()
    summed = "SELECT DISTINCT aggregation FROM daily_usage WHERE quantity IS NOT NULL ORDER BY 1"
    assert query(out, summed) == [("count",), ("sum",)]


def test_a_late_level_changes_the_days_up_to_the_next_report(lite, out):
    lite.terms(catalog(meter='aggregation = "time_weighted"\nvalue = "units"'))
    lite.send(use(10, "03-10"), use(40, "03-13T12:00"))
    export(lite.at("03-15T09:00"), out)
    lite.send(use(20, "03-11T06:00"))
    assert export(lite, out) == {"events": 1, "daily_usage": 3}
    assert export(lite.at("03-16"), out) == {"daily_usage": 1}
    values = query(out, "SELECT day_value FROM daily_usage ORDER BY day")
    assert [value for (value,) in values] == ["10", "17.5", "20", "30", "40", "40", "40"]


def test_a_new_meter_is_applied_to_the_days_already_exported(lite, any_folder):
    lite.terms(catalog())
    lite.send(use(5, "03-10"), use(7, "03-11"), use(1, "03-12", type="other"))
    export(lite, any_folder)
    lite.terms(catalog(more='[meters.calls]\nevent = "use"\naggregation = "count"'))
    assert export(lite, any_folder) == {"daily_usage": 2}
    by_meter = "SELECT meter, sum(quantity) FROM daily_usage GROUP BY 1 ORDER BY 1"
    assert query(any_folder, by_meter) == [("calls", "2"), ("units", "12")]


def test_streamed_events_are_exported_too(lite, out, tmp_path):
    lite.at("04-02").terms(catalog(more=streaming(tmp_path / "archive", "use")))
    stream = ModelStream(lite, tmp_path / "archive")
    for messages in [first := use(1, "03-05"), use(20, "03-06")], [first, use(300, "03-05")]:
        stream.produce(0, *messages)
        stream.settle()
        export(lite, out)
    assert units(out) == {"03-05": "301", "03-06": "20"}


def test_large_and_small_numbers_are_exact_and_events_can_be_read_back(lite, out, tmp_path):
    lite.terms(catalog())
    lite.send(use("999999999999999999.000000000001", "03-10", note="x" * 3000), use(1, "03-10"))
    export(lite, out)
    assert units(out) == {"03-10": "1000000000000000000.000000000001"}
    assert outcomes(lite.ingest(out / "events")) == {"duplicate": 2}
    with Shop(str(tmp_path / "other.db")) as other:
        assert outcomes(other.at("04-01").ingest(out / "events")) == {"accepted": 2}


TYPES = {
    "text": pa.string(),
    "integer": pa.int64(),
    "boolean": pa.bool_(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us", "UTC"),
    "decimal": pa.decimal128(38, 12),
}


def test_the_page_has_the_schema_that_is_written_and_its_queries_run(lite, out, monkeypatch):
    lite.terms(catalog())
    lite.send(use(5, "03-10"))
    assert totals(lite.close_on("04-02")) == ["5.00"]
    export(lite, out)
    page = (ROOT / "docs/warehouse.md").read_text("utf-8")
    documented = {
        name: [
            (column, TYPES[kind]) for column, kind in re.findall(r"(?m)^\| `(\w+)` \| (\w+)", text)
        ]
        for name, text in re.findall(r"### `(\w+)`([^#]*(?:#(?!#)[^#]*)*)", page)
    }
    assert documented == {
        folder.name: [(its.name, its.type) for its in files_of(out, folder.name)[0].schema]
        for folder in out.iterdir()
        if folder.is_dir()
    }
    monkeypatch.chdir(out)
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as session:
        queries = blocks("docs/warehouse.md", "sql")[0].split(";")[:-1]
        assert [session.sql(its).fetchall() for its in queries] == [
            [("acme", what, Decimal(5))] for what in ("units", "USD", "USD")
        ]
