"""Nothing is billed from a record that has changed, and evidence shows only what is theirs."""

from zipfile import ZipFile

import pytest
from msgspec.structs import replace
from sqlalchemy import text

from meterbook import Damaged, verify_bundle
from meterbook.ledger import journal
from scenario import catalog, drop_guard, use


def run(shop, statement):
    with shop.log.database.write() as tx:
        assert tx.execute(text(statement)).rowcount


def edit(table, old, new):
    return f"UPDATE {table} SET body = replace(body, '{old}', '{new}') WHERE body LIKE '%{old}%'"


def busy(shop):
    shop.terms(catalog(plan='fee = 31\nfee_timing = "advance"', customer='tax = "10%"'))
    shop.at("03-01").prepaid.add("acme", 40, "deal")
    shop.send(use(100, "03-10"))
    shop.close_on("04-02")
    shop.one_offs.charge("acme", 8, "workshop")
    shop.send(use(1, "03-11"))
    drop_guard(shop, "catalogs")


@pytest.mark.parametrize(
    ("statement", "where"),
    [
        (edit("periods", '"price":"1"', '"price":"1.10"'), "the period from 2026-03-01"),
        (edit("periods", '"2026-03":"131.00"', '"2026-03":"13.00"'), "the period from 2026-03-01"),
        (edit("catalogs", '"price":"1"', '"price":"1.10"'), "catalog version 1"),
        (edit("customers", '"10"', '"1"'), "the customer acme"),
        (edit("subscriptions", '"discount":null', '"discount":"50"'), "the customer acme"),
        ("DELETE FROM subscriptions", "the customer acme"),
        (edit("advances", '"31"', '"13"'), "its fees in advance"),
        (edit("grants", '"amount":"40.00"', '"amount":"90.00"'), "grant 1"),
        (edit("shares", '"9.00"', '"4.00"'), "what grants paid"),
        (edit("one_offs", '"8.00"', '"80.00"'), "one-off 1"),
    ],
)
def test_a_changed_record_is_found_and_never_billed_from(shop, statement, where):
    busy(shop)
    run(shop, statement.replace(":", r"\:"))
    assert [where in mismatch.where for mismatch in shop.verify().mismatches] == [True]
    assert shop.reconcile().diffs
    before = shop.invoices.list()
    if "catalog" in where:
        with pytest.raises(Damaged, match=where):
            shop.close_on("05-02")
    else:
        assert [where in blocked.reason for blocked in shop.close_on("05-02").blocked] == [True]
    assert shop.invoices.list() == before


@pytest.mark.parametrize("table", ["periods", "advances", "grants", "shares", "one_offs"])
def test_a_record_that_is_gone_is_found(lite, table):
    busy(lite)
    run(lite, f"DELETE FROM {table}")
    assert lite.verify().mismatches


@pytest.mark.parametrize(
    "statement",
    ["DELETE FROM advances", "DELETE FROM one_offs", "UPDATE one_offs SET waiting = false"],
)
def test_no_invoice_is_issued_without_a_fee_or_a_one_off_that_has_gone(shop, statement):
    busy(shop)
    run(shop, statement)
    closing = shop.close_on("05-02")
    assert (closing.issued, [blocked.customer for blocked in closing.blocked]) == ([], ["acme"])


def test_an_entry_that_does_not_balance_is_never_written(shop):
    busy(shop)
    entries = shop.ledger.journal()
    with pytest.raises(Damaged, match="out of balance"), shop.log.database.write() as tx:
        journal.book(tx, [journal.JournalEntry((replace(entries[0], document="odd"),))])
    assert shop.ledger.journal() == entries
    drop_guard(shop, "entries")
    run(shop, "UPDATE entries SET amount = '4O.00' WHERE id = 2")
    with pytest.raises(Damaged, match="cannot be read"):
        shop.revenue()


def test_a_document_says_the_same_after_another_is_reissued(shop, tmp_path):
    shop.terms(catalog())
    shop.send(use(100, "03-10"))
    march = shop.invoice_on("04-02")
    shop.send(use(5, "03-11"))
    april = shop.invoice_on("05-02")
    shop.render(april.number, before := tmp_path / "before.html")
    shop.customers.change("acme", name="Acme Ltd")
    again = shop.reissue(march.number, "wrong name").replacement
    shop.render(april.number, after := tmp_path / "after.html")
    assert (after.read_text(), march.number in after.read_text()) == (before.read_text(), True)
    shop.send(use(5, "03-12"))
    assert [*shop.invoices.related(shop.invoice_on("06-02").number).corrects.values()] == [
        again.number
    ]


@pytest.mark.parametrize("aggregation", ["sum", "time_weighted", "unique_count"])
@pytest.mark.parametrize("discloses", [False, True])
def test_evidence_keeps_a_formula_and_its_inputs_private(shop, tmp_path, aggregation, discloses):
    meter = f"""aggregation = "{aggregation}"
        formula = "upstream_cost * 1.35"
        default = {{ upstream_cost = "0.77" }}
        unless = {{ upstream_cost = "free" }}
        dimensions = ["model"]
        disclose_inputs = {str(discloses).lower()}"""
    shop.terms(catalog(meter=meter, policy="review_floor = 1000"))
    shop.send(use(None, "02-20", upstream_cost="61.3"), use(None, "03-10", upstream_cost="40.1"))
    shop.close_on("04-02")
    shop.send(use(None, "03-20", model="m"), use(None, "04-10", upstream_cost="2e1"))
    shop.send(use(None, "04-11", upstream_cost="free"), use(None, "03-21", upstream_cost="oops"))
    shop.events.void("acme", "use", shop.events.list()[-1].id, "unreadable")
    (number,) = (invoice.number for invoice in shop.close_on("05-02").issued if invoice.total)
    bundle = shop.evidence(number, tmp_path / "b.zip").file
    assert verify_bundle(bundle).mismatches == []
    with ZipFile(bundle) as opened:
        content = "".join(opened.read(name).decode() for name in ("terms.json", "events.csv"))
    assert {it in content for it in ("upstream_cost", "* 1.35", '"40.1"', '"0.77"')} == {discloses}
    assert ("54.135" in content) or discloses
