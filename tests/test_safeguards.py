"""Slips that would otherwise bill wrongly or lose something, under the default settings."""

from pathlib import Path

import pytest

from meterbook import Manner, Refused, RetroactiveEdit
from meterbook.events.sources import ProducersWord
from scenario import catalog, time, totals, use, write


def test_a_producer_whose_events_are_missing_holds_its_source(lite):
    lite.terms(catalog())
    lite.at("04-02").sources.heartbeat("api", word=ProducersWord("web", sent=90, last=True))
    assert lite.close().waiting_for == ["api"]
    lite.sources.retire("api", "sent again from the logs", producer="web")
    assert totals(lite.close()) == ["0.00"]


def test_apply_does_not_take_back_what_a_command_changed(lite):
    lite.terms(toml := catalog(customer='po_number = "1"'))
    lite.customers.change("acme", hold=True)
    lite.subscriptions.end("acme", at="2026-08-01")
    with pytest.raises(Refused, match=r"acme.hold, which is now true\n.*\.end, which is now"):
        lite.terms(toml.replace('"1"', '"2"'))
    lite.terms(lite.export_catalog().replace('"1"', '"2"'))
    assert {change.key for change in lite.terms(toml).changes} == {
        "customers.acme.po_number",
        "customers.acme.hold",
        "customers.acme.subscriptions[0].end",
    }
    lite.customers.add("bolt", tax="20%")
    with pytest.raises(Refused, match=r"bolt\.tax"):
        lite.terms(toml := f'{toml}\n[customers.bolt]\nname = "Bolt"')
    lite.terms(toml, overwrite=True)
    assert lite.customers.show("bolt").tax is None


def test_an_import_does_not_bill_history_unasked(lite, tmp_path):
    lite.at("07-10").terms(catalog())
    table = write(
        tmp_path / "a.csv", "customer,plan,start\nold,basic,2025-01-01\nnew,basic,2026-07-01\n"
    )
    with pytest.raises(RetroactiveEdit, match=r"have ended, for old\. Give each a bill_from"):
        lite.customers.import_file(table)
    assert len(lite.customers.import_file(table, Manner(retroactive=True)).changes) == 2


def test_a_balance_from_another_biller_is_deferred_with_no_invoice(lite):
    lite.at("03-01").terms(catalog(customer='tax = "10%"'))
    lite.prepaid.add("acme", 300, "from the old biller", carried_over=True)
    lite.send(use(100, "03-10"))
    lite.close_on("04-02")
    assert [str(invoice.total) for invoice in lite.invoices.list()] == ["0.00"]
    assert [(month.recognized, month.invoiced, month.deferred) for month in lite.revenue()] == [
        (100, 0, 300),
        (0, 0, 200),
    ]
    assert lite.reconcile().diffs == []


def test_a_month_is_not_locked_before_its_close(lite):
    lite.at("04-02").terms(catalog())
    with pytest.raises(Refused, match="have not closed, for acme"):
        lite.ledger.lock("2026-03", "reported")
    lite.ledger.lock("2026-02", "reported")


def test_bill_does_not_write_over_another_months_invoices(cli):
    for month, status in (("03", 0), ("03", 0), ("04", 2)):
        write("billing.toml", catalog(subscription=f"start = 2026-{month}-01"))
        write("usage.jsonl", [use(1, f"{month}-10")])
        cli.at("06-01")("bill usage.jsonl --config billing.toml --out out", status)
    assert time("03-01").isoformat()[:10] in Path("out/INV-000001.json").read_text()


def test_the_unset_date_of_dot_net_is_no_day_in_2001(lite):
    event = use(1, "03-10") | {"occurred_at": "1/1/0001 12:00:00 AM +00:00"}
    assert "before the year 2000" in lite.at("03-20").record([event]).problems[0].reason


@pytest.mark.parametrize("slip", ["apj", "API", "ap", "apii", "pai", "gate_way", "Batch"])
def test_a_near_miss_makes_no_source(lite, slip):
    lite.terms(catalog(more="[sources.api]\n[sources.gateway]"))
    lite.send(use(1, "03-10"), source="batch")
    for attempt in (
        lambda: lite.send(use(1, "03-10"), source=slip),
        lambda: lite.sources.heartbeat(slip),
        lambda: lite.keys.create("new", "ingest", slip),
    ):
        with pytest.raises(Refused, match="did you mean"):
            attempt()
    assert (len(lite.sources.list().sources), len(lite.events.list())) == (3, 1)
    lite.terms(catalog(more=f"[sources.api]\n[sources.gateway]\n[sources.{slip}]"))
    assert lite.send(use(1, "03-10"), source=slip) == {"accepted": 1}


@pytest.mark.parametrize("name", ["api2", "api-eu", "zone-b", "worker2", "us", "web"])
def test_a_sibling_of_a_source_is_no_near_miss(lite, name):
    declared = ("api", "zone-a", "worker1", "eu")
    lite.terms(catalog(more="".join(f"[sources.{one}]\n" for one in declared)))
    assert lite.send(use(1, "03-10"), source=name) == {"accepted": 1}
