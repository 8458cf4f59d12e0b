"""Slips that would otherwise bill wrongly or lose something, under the default settings."""

import shutil
from pathlib import Path

import pytest

from meterbook import Manner, Refused, RetroactiveEdit
from meterbook.billing.close import close
from meterbook.billing.horizon import Request
from meterbook.log.sources import ProducersWord
from meterbook.restoring import restore
from scenario import Shop, catalog, time, totals, use, write


def test_a_restore_keeps_numbers_and_revocations_and_waits_for_a_person(cli):
    with Shop("meterbook.db") as shop:
        shop.terms(toml := catalog())
        shop.keys.create("gateway", "ingest")
        shop.one_offs.charge("acme", 1, "before", now=True)
        link, _ = (shop.portal.create("acme", "300d") for _ in range(2))
        shop.webhooks.add("https://old.invalid/hooks")
        shop.send(use(10, "03-10"))
        shop.backup("copy.db")
        shop.send(use(90, "03-11"))
        shop.one_offs.charge("acme", 2, "after", now=True)
        shop.keys.revoke("gateway")
        shop.portal.revoke(link.id)
        shop.webhooks.remove(1)
        assert "is in use" in cli("restore copy.db --reason x", 2).stderr
        for suffix in ("", "-wal"):  # as a server that was killed leaves them
            shutil.copy(f"meterbook.db{suffix}", f"killed.db{suffix}")
    result = cli.at("04-02").json("restore copy.db --books killed.db --reason x", 1)
    assert result["lost_documents"] == ["INV-000002"]
    assert result["revoked_again"] == ["gateway", "portal link 1", "webhook 1"]
    with Shop("killed.db").at("04-02") as shop, Shop(result["set_aside"]) as before:
        assert (shop.status().events, before.status().events) == (1, 2)
        assert ([one.id for one in shop.portal.list()], shop.webhooks.list()) == ([2], [])
        shop.sources.heartbeat("api")
        assert close(shop.log, Request(scheduled=True)).issued == []
        assert [one.kind for one in shop.alerts()] == ["restored"]
        assert [one.number for one in shop.close().issued] == ["INV-000003"]
        shop.at("05-02").sources.heartbeat("api")
        assert len(close(shop.log, Request(scheduled=True)).issued) == 1
        assert (shop.verify().mismatches, shop.terms(toml).changes) == ([], [])


def test_books_that_cannot_be_read_are_restored_too(cli):
    with Shop("good.db") as shop:
        shop.terms(catalog())
    Path("meterbook.db").write_bytes(b"rubbish" * 1_000)
    assert "cannot be read as books" in cli("restore meterbook.db --reason x", 2).stderr
    assert "none of the catalog's series" in cli("restore good.db --reason x --issued 7", 2).stderr
    cli("restore good.db --reason x --issued INV-000041", 1)
    assert (
        cli.json("charge --customer acme --amount 1 --reason x --now")["document"] == "INV-000042"
    )


def test_books_that_were_put_back_some_other_way_are_marked(shop):
    shop.terms(catalog())
    restore(shop.location, None, ["INV-000007"], "pg_restore", lambda: shop.now, "tester")
    assert shop.invoice_on("04-02").number == "INV-000008"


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
    assert {one.key for one in lite.terms(toml).changes} == {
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
    assert [str(one.total) for one in lite.invoices.list()] == ["0.00"]
    assert [(one.recognized, one.invoiced, one.deferred) for one in lite.revenue()] == [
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
