"""What a customer reads on an invoice, and the invoices that they are spared."""

import re

import pytest

from meterbook import Refused
from meterbook.invoicing.documents.rendering.document_files import as_html
from price_lists import LARGE, assert_proven, with_card
from scenario import ROOT, catalog, lines, totals, use


def text_of(invoice):
    body = as_html(invoice, {}).decode().partition('<table class="lines">')[2]
    return " ".join(re.sub(r"<[^>]+>", " ", body).split())


def test_no_internal_name_and_no_long_quantity_is_shown(lite):
    meter = 'aggregation = "time_weighted"\nvalue = "units"'
    terms = catalog(
        "price = 30", meter=meter, plan="fee = 31", subscription="start = 2026-03-02T01:02:03"
    )
    lite.terms(
        terms.replace("units]", "team_seats]").replace('meter = "units"', 'meter = "team_seats"')
    )
    lite.at("03-01").prepaid.add("acme", 5, "a private reason", free=True)
    lite.send(use(1, "03-01"))
    text = text_of(lite.invoice_on("04-02"))
    assert re.search(r"Monthly fee, 2 March.* 96\.64% 31\.00 29\.96 Team seats, 2 March", text)
    assert "about 0.9664 30.00 28.99 Paid from free credit, which has 0.00 left -5.00" in text
    assert not re.search("basic|grant|private", text)


def test_a_meters_lines_are_grouped_after_the_fees(lite):
    change = 'changes = [{ at = 2026-03-16, discount = "10%" }]'
    lite.terms(with_card(LARGE, plan="fee = 31", subscription=change))
    lite.send(*(use(10, at, model="large") for at in ("03-10", "03-20")))
    found = re.findall(
        r"Monthly fee|Units 60.00 in all|Units \(model|Discount", text_of(lite.invoice_on("04-02"))
    )
    assert found == [*["Monthly fee"] * 2, "Units 60.00 in all", *["Units (model"] * 2, "Discount"]


def test_a_fee_for_each_transaction_shows_their_number_and_volume(shop, tmp_path):
    shop.apply(ROOT / "examples/deals/payments/billing.toml")
    shop.send(*(use(None, "04-10", type="payment", amount=amount) for amount in (10, 100, 1000)))
    assert "3 8.79 3 transactions, with a volume of 1,110.00" in text_of(shop.invoice_on("05-02"))
    shop.send(use(None, "04-20", type="payment", amount="0.50"))
    assert "1 0.31 1 transaction, with a volume of 0.50" in text_of(shop.invoice_on("06-02"))
    assert shop.not_billed() == []
    assert_proven(shop, tmp_path)


@pytest.mark.parametrize("where", ["policy", "customer"])
def test_a_period_that_comes_to_nothing_closes_without_an_invoice(shop, tmp_path, where):
    shop.terms(catalog(**{where: "skip_zero_invoices = true"}))
    closing = shop.close_on("04-02")
    assert (closing.issued, closing.statements, shop.invoices.list()) == ([], 1, [])
    shop.send(use("0.50", "03-20"), use(2, "04-10"))
    april = shop.invoice_on("05-02")
    assert (april.number, lines(april)[1]) == ("INV-000001", ("usage", "0.50", "Mar"))
    assert shop.invoices.related(april.number).corrects == {}
    assert [its.number for its in shop.invoices.list(statements=True)] == [
        "NIL-000001",
        "INV-000001",
    ]
    with pytest.raises(Refused, match="never sent"):
        shop.reissue("NIL-000001", "a new name")
    assert_proven(shop, tmp_path)


def test_what_credit_pays_for_is_booked_though_no_invoice_is_sent(lite):
    lite.terms(catalog(policy="skip_zero_invoices = true"))
    lite.at("03-01").prepaid.add("acme", 100, "deal")
    lite.send(use(30, "03-10"))
    assert lite.close_on("04-02").issued == []
    assert str(lite.revenue()[0].recognized) == "30.00"
    lite.customers.change("acme", skip_zero_invoices=False)
    assert totals(lite.close_on("05-02")) == ["0.00"]
