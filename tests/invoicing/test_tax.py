"""Named rates, several on one invoice, prices that include tax, and exemptions."""

import sys
from collections import Counter
from decimal import Decimal
from fractions import Fraction

import pytest

from credit_checks import ledger
from meterbook import InvalidTerms, Refused
from meterbook.invoicing.documents.rendering.sheet import sheet_of
from scenario import catalog, lines, totals, use

RATES = """
    [tax_rates.de]
    description = "VAT"
    rate = "19%"
    categories = { books = "7%", training = "exempt" }
    changes = [{ from = 2026-04-01, rate = "21%" }]
    [tax_rates.gst]
    description = "GST"
    rate = "5%"
    [tax_rates.qst]
    description = "QST"
    rate = "9.975%"
"""
BOOKS = 'price = 1, tax_category = "books"'


def taxes(invoice):
    return [(str(tax.percent), str(tax.taxable), str(tax.amount)) for tax in invoice.taxes]


def test_a_period_bears_the_rate_of_its_last_day_and_so_does_its_late_usage(shop):
    shop.terms(catalog(customer='tax = "de"', more=RATES))
    shop.send(use(100, "03-10"))
    march = shop.invoice_on("04-02")
    assert (taxes(march), march.lines[-1].description) == (
        [("19", "100.00", "19.00")],
        "VAT at 19% on 100.00",
    )
    shop.send(use(10, "03-20"), use(200, "04-10"))
    assert taxes(shop.invoice_on("05-02")) == [("21", "200.00", "42.00"), ("19", "10.00", "1.90")]
    assert ledger(shop) == {"revenue": 310, "tax": Fraction("62.90")}
    report = [
        (row.month, row.name, str(row.percent), str(row.tax)) for row in shop.ledger.tax_report()
    ]
    assert report == [
        ("2026-04", "de", "19", "19.00"),
        ("2026-05", "de", "19", "1.90"),
        ("2026-05", "de", "21", "42.00"),
    ]


def test_a_fee_in_advance_bears_the_rate_of_the_day_it_is_billed(lite):
    plan = 'fee = 1200\nfee_timing = "advance"\ninterval = "year"'
    lite.terms(
        catalog(
            plan=plan,
            customer='tax = "de"',
            subscription='start = 2026-03-01\nalign = "start"',
            more=RATES,
        )
    )
    assert taxes(lite.invoice_on("03-01T08:00")) == [("19", "1200.00", "228.00")]
    assert taxes(lite.invoice_on("2027-03-02")) == [("21", "1200.00", "252.00")]


def test_what_a_grant_no_longer_pays_of_a_fee_bears_the_rate_of_that_fee(shop):
    shop.terms(
        catalog(
            plan='fee = 100\nfee_timing = "advance"',
            customer='tax = "de"',
            subscription="start = 2026-02-01",
            more=RATES.replace("2026-04-01", "2026-03-15"),
        )
    )
    shop.at("02-01").prepaid.add("acme", 200, "welcome", free=True)
    assert totals(shop.close_on("02-01T08:00")) + totals(shop.close_on("03-02")) == ["0.00"] * 2
    # February's late usage takes the grant from the fee for March, which was billed at 19%.
    shop.send(use(10, "02-20"))
    assert taxes(shop.invoice_on("04-02")) == [("19", "10.00", "1.90"), ("21", "100.00", "21.00")]
    shop.send(use(5, "02-21"))
    assert taxes(shop.invoice_on("05-02")) == [("19", "5.00", "0.95"), ("21", "100.00", "21.00")]
    assert shop.reconcile().diffs == []


def test_a_one_off_bears_the_rate_of_the_day_it_was_added(lite):
    lite.terms(catalog(customer='tax = "de"', more=RATES))
    lite.at("03-31").one_offs.charge("acme", 100, "workshop")
    lite.at("04-01").one_offs.charge("acme", 10, "another")
    assert taxes(lite.invoice_on("04-02")) == [("19", "100.00", "19.00"), ("21", "10.00", "2.10")]


def test_two_taxes_on_one_line_are_each_rounded_once_and_credited_exactly(shop):
    shop.terms(catalog('price = "0.10"', customer='tax = ["gst", "qst"]', more=RATES))
    shop.send(use(1001, "03-10"))
    invoice = shop.invoice_on("04-02")
    assert taxes(invoice) == [("5", "100.10", "5.01"), ("9.975", "100.10", "9.98")]
    assert (str(invoice.total), str(invoice.lines[0].tax_rate)) == ("115.09", "14.975")
    for amount in ("33.37", "33.37", None):
        shop.one_offs.credit(None, amount, "goodwill", invoice=invoice.number)
    assert ledger(shop) == {}
    assert {(row.name, row.tax) for row in shop.ledger.tax_report()} == {("gst", 0), ("qst", 0)}


def test_a_credit_against_a_rate_of_zero_is_reported_under_it(lite):
    lite.terms(catalog(customer='tax = "0%"'))
    lite.send(use(100, "03-10"))
    lite.one_offs.credit(None, 30, "goodwill", invoice=lite.invoice_on("04-02").number)
    assert [(row.percent, row.taxable) for row in lite.ledger.tax_report()] == [(0, 70)]


def test_a_discount_and_a_grant_come_off_each_rate_in_proportion(lite):
    lite.terms(
        catalog(
            BOOKS,
            plan="fee = 300",
            customer='tax = "de"',
            subscription='start = 2026-03-01\ndiscount = "10%"',
            more=RATES,
        )
    )
    lite.at("03-01").prepaid.add("acme", 180, "welcome", free=True)
    lite.send(use(100, "03-10"))
    invoice = lite.invoice_on("04-02")
    assert [amount for _, amount in lines(invoice)] == [
        *("300.00", "100.00", "-30.00", "-10.00", "-135.00", "-45.00", "25.65", "3.15")
    ]
    assert taxes(invoice) == [("19", "135.00", "25.65"), ("7", "45.00", "3.15")]
    assert ledger(lite) == {"revenue": 180, "tax": Fraction("28.80")}


def test_credit_that_is_for_usage_comes_off_the_usages_rate_alone(lite):
    lite.terms(
        catalog(
            BOOKS, plan="fee = 100\ncredit = { amount = 100 }", customer='tax = "de"', more=RATES
        )
    )
    lite.send(use(100, "03-10"))
    assert taxes(lite.invoice_on("04-02")) == [("19", "100.00", "19.00"), ("7", "0.00", "0.00")]


def test_a_category_may_be_exempt_and_one_that_no_rate_knows_is_refused(lite):
    training = BOOKS.replace("books", "training")
    with pytest.raises(InvalidTerms, match="no tax rate has the category 'bookz'; did you mean"):
        lite.terms(catalog(BOOKS.replace("books", "bookz"), more=RATES))
    lite.terms(catalog(training, plan="fee = 100", customer='tax = "de"', more=RATES))
    lite.send(use(50, "03-10"))
    invoice = lite.invoice_on("04-02")
    assert taxes(invoice) == [("19", "100.00", "19.00"), ("0", "50.00", "0.00")]
    assert sheet_of(invoice, {}).notes == ["This supply is exempt from tax."]


def test_a_price_that_includes_tax_is_what_the_customer_pays(shop):
    shop.terms(catalog(plan='fee = "9.99"\nprices_include_tax = true', customer='tax = "19%"'))
    shop.at("03-16T12:00")
    assert str(shop.revenue()[0].accrued) == "4.20"  # half of 9.99 is 5.00, of which 0.80 is tax
    invoice = shop.invoice_on("04-02")
    assert [str(n) for n in (invoice.subtotal, invoice.tax, invoice.total)] == [
        "8.39",
        "1.60",
        "9.99",
    ]
    assert lines(invoice) == [("fee", "9.99")]
    assert ledger(shop) == {"revenue": Fraction("8.39"), "tax": Fraction("1.60")}
    assert next((row.month, str(row.recognized)) for row in shop.revenue()) == ("2026-03", "8.39")
    shop.one_offs.charge("acme", "11.90", "a sticker", now=True)
    assert taxes(shop.invoices.list()[-1]) == [("19", "10.00", "1.90")]


def test_a_yearly_fee_that_includes_tax_is_deferred_without_it(lite):
    plan = 'fee = "434.35"\nfee_timing = "advance"\ninterval = "year"\nprices_include_tax = true'
    lite.terms(
        catalog(
            plan=plan, customer='tax = "19%"', subscription="start = 2026-01-01\nend = 2027-01-01"
        )
    )
    assert taxes(lite.invoice_on("01-01T08:00")) == [("19", "365.00", "69.35")]
    lite.close_on("02-02")
    assert ledger(lite) == {"deferred": 334, "revenue": 31, "tax": Fraction("69.35")}
    lite.close_on("2027-01-02")
    assert ledger(lite) == {"revenue": 365, "tax": Fraction("69.35")}
    assert [str(row.recognized) for row in lite.revenue()][:3] == ["31.00", "28.00", "31.00"]


def test_a_grant_that_includes_tax_buys_what_it_cost(lite):
    lite.terms(catalog(plan="prices_include_tax = true", customer='tax = "19%"'))
    lite.at("03-01").prepaid.add("acme", 119, "top-up")
    assert taxes(sale := lite.invoices.list()[0]) == [("19", "100.00", "19.00")]
    lite.send(use("59.5", "03-10"))
    assert (str(sale.total), totals(lite.close_on("04-02"))) == ("119.00", ["0.00"])
    assert ledger(lite) == {"deferred": 50, "revenue": 50, "tax": 19}
    lite.prepaid.revoke(1, "they left")
    assert str(lite.invoices.list()[-1].total) == "-59.50"


def test_prices_with_and_without_tax_are_not_mixed(lite):
    other = '[plans.other]\ncurrency = "USD"\nfee = 5\nprices_include_tax = true'
    lite.terms(catalog(more=other))
    with pytest.raises(InvalidTerms, match="some of their prices would include tax"):
        lite.subscriptions.add("acme", "other", start="2026-03-01")


def test_a_reverse_charge_needs_a_sound_tax_id_and_says_what_it_is(lite):
    lite.terms(catalog(more=RATES))
    with pytest.raises(InvalidTerms, match="a reverse charge needs the customer's tax id"):
        lite.customers.change("acme", tax="reverse-charge")
    with pytest.raises(InvalidTerms, match="is no tax id of FR"):
        lite.customers.change("acme", tax="reverse_charge", tax_id="FR41303265045")
    lite.customers.change("acme", tax="reverse_charge", tax_id="FR 40 303 265 045")
    lite.send(use(100, "03-10"))
    invoice = lite.invoice_on("04-02")
    assert (str(invoice.total), invoice.taxes[0].exemption) == ("100.00", "reverse_charge")
    assert sheet_of(invoice, {}).notes[0].startswith("Reverse charge")


@pytest.mark.parametrize(
    ("tax_id", "country", "is_sound"),
    [
        ("DE136695976", None, True),
        ("DE12345", None, False),
        ("DE123456789", None, True),  # its check digit counts only once the country is known
        ("DE123456789", "DE", False),
        ("181/815/08155", "DE", True),
        ("EL094259216", "GR", True),
        ("CHE-107.787.577 MWST", "CH", True),
        ("91-1144442", "US", True),
        ("91-114444", "US", False),
        ("51 824 753 556", "AU", True),
        ("91-114444", None, True),
    ],
)
def test_tax_ids_are_checked_for_form(lite, tax_id, country, is_sound):
    lite.terms(catalog())
    try:
        lite.customers.change("acme", tax_id=tax_id, country=country)
    except InvalidTerms as error:
        assert not is_sound, error  # noqa: PT017
    else:
        assert is_sound


def test_a_rate_that_a_customer_has_cannot_leave_the_catalog(lite):
    lite.terms(catalog(more=RATES + '[seller]\ndefault_tax = "gst"'))
    lite.customers.add("bolt", tax="gst+qst")
    with pytest.raises(InvalidTerms, match=r"customers.bolt.tax: there is no tax rate 'gst'"):
        lite.terms(catalog())
    lite.send(use(100, "03-10"))
    assert taxes(lite.invoice_on("04-02")) == [("5", "100.00", "5.00")]
    assert lite.terms(lite.export_catalog()).changes == []


SERVICE = """
from decimal import Decimal
from meterbook import TaxRate

class Rates:
    def rates(self, query):
        if query.customer.country != "US":
            raise ConnectionError("no answer")
        county = Decimal("1.5") if query.day.month == 3 else Decimal(2)
        districts = [TaxRate(Decimal(1))] * 2
        return [TaxRate(Decimal("6.25"), "state"), TaxRate(county, "county"), *districts]
"""


def test_a_tax_service_gives_the_rates_and_its_failure_blocks_one_customer(
    lite, tmp_path, monkeypatch
):
    rates = '[tax_rates.us]\nservice = "sample"'
    bolt = '[customers.bolt]\ntax = "us"\nsubscriptions = [{ plan = "basic", start = 2026-03-01 }]'
    terms = catalog(customer='tax = "us"\ncountry = "US"', more=f"{rates}\n{bolt}")
    with pytest.raises(InvalidTerms, match="no package here offers 'sample'"):
        lite.terms(terms)
    (tmp_path / "sample_rates.py").write_text(SERVICE)
    (package := tmp_path / "sample_rates-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: sample-rates\nVersion: 1\n")
    (package / "entry_points.txt").write_text(
        "[meterbook.tax_services]\nsample = sample_rates:Rates\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    lite.terms(terms)
    lite.send(use(200, "03-10"))

    closing = lite.close_on("04-02")

    assert taxes(closing.issued[0]) == [
        ("6.25", "200.00", "12.50"),
        ("1.5", "200.00", "3.00"),
        *[("1", "200.00", "2.00")] * 2,
    ]
    assert [(its.customer, its.reason) for its in closing.blocked] == [
        ("bolt", "the tax service sample gave no rates for bolt: no answer")
    ]
    monkeypatch.undo()
    del sys.modules["sample_rates"]
    assert lite.verify().mismatches == []  # the rates are frozen with the invoice


def test_a_total_is_rounded_to_what_can_be_collected(shop):
    shop.terms(
        catalog(
            'price = "0.001"', currency="KWD", more='[seller]\nround_totals_to = { KWD = "0.01" }'
        )
    )
    shop.send(use(1236, "03-10"))
    invoice = shop.invoice_on("04-02")
    assert (lines(invoice), invoice.total) == (
        [("usage", "1.236"), ("rounding", "0.004")],
        Decimal("1.240"),
    )
    assert ledger(shop) == {"revenue": Fraction("1.236"), "rounding": Fraction("0.004")}
    with pytest.raises(Refused, match="no line 2"):
        shop.one_offs.credit(None, None, "goodwill", invoice=invoice.number, line=2)
    shop.one_offs.credit(None, "0.604", "goodwill", invoice=invoice.number)
    assert str(shop.void(invoice.number, "a mistake").cancellation.total) == "-0.640"
    assert (ledger(shop), shop.receivables()) == ({}, [])


def test_a_parents_included_tax_is_shared_among_the_children(lite):
    child = '[customers.kid]\nparent = "acme"'
    lite.terms(
        catalog(plan="fee = 119\nprices_include_tax = true", customer='tax = "19%"', more=child)
    )
    lite.send(use(238, "03-10", customer="kid"))
    invoice = lite.invoice_on("04-02")
    shares = [
        (its.customer, str(its.subtotal), str(its.tax), str(its.total)) for its in invoice.shares
    ]
    assert shares == [("kid", "200.00", "38.00", "238.00"), ("acme", "100.00", "19.00", "119.00")]
    assert taxes(lite.invoices.show(invoice.number, "kid")) == [("19", "200.00", "38.00")]


def test_a_grant_pays_no_category_more_than_a_void_has_left_of_it(shop):
    """The 10 units that a prorated allowance makes billable count with the fee."""
    toml = catalog(
        f'where = {{ kind = "book" }}, {BOOKS} }}, {{ meter = "units", price = 1, included = 20',
        meter='aggregation = "sum"\nvalue = "units"\ndimensions = ["kind"]',
        policy='review_above = "1000%"',
        plan='fee = 30\nfee_timing = "advance"',
        customer='tax = "de"',
        subscription="start = 2026-04-01\nend = 2026-04-16",
        more=RATES,
    )
    shop.terms(toml)
    shop.close_on("04-02")
    shop.prepaid.add("acme", 10, "welcome", free=True, usage_only=True)
    shop.send(use(30, "04-10", kind="book"), use(20, "04-11", kind="film"))
    april = shop.invoice_on("04-17")
    shop.send(use(10, "04-12", kind="book"))
    assert shop.invoice_on("04-19").subtotal == 10
    shop.void(april.number, "a mistake")
    drawn = Counter()
    for line in (line for its in shop.invoices.list() for line in its.lines if line.grant):
        drawn[line.tax_category] -= Fraction(line.amount)
    # The late usage took the rest of the period from 22.50 and 7.50 to 32.00 and 8.00.
    assert drawn == {"books": Decimal("9.50"), None: Decimal("0.50")}
    assert shop.reconcile().diffs == []
