"""A month that is locked while a period is open stays as it was reported."""

from fractions import Fraction

import pytest

from credit_checks import ledger
from meterbook import Manner
from scenario import catalog, use

YEARLY = 'fee = 438\ninterval = "year"\nprices_include_tax = true\nfee_timing = "{}"'


def yearly(shop, timing="advance", customer=""):
    """It earns 1.00 a day, after its tax."""
    terms = {"customer": f'tax = "20%"\n{customer}', "subscription": "start = 2026-01-01"}
    shop.terms(catalog(plan=YEARLY.format(timing), **terms))


def reported(shop, through="9999"):
    rows = (row for row in shop.revenue() if row.month <= through)
    return [(Fraction(row.recognized) + Fraction(row.accrued), row.deferred) for row in rows]


def earned(shop, through="9999"):
    return [amount for amount, _ in reported(shop, through)]


def retax(shop):
    shop.customers.change("acme", tax="exempt")
    shop.reissue("INV-000001", "wrong tax", retax=True)


def end(shop):
    shop.subscriptions.end("acme", at="2026-02-11", manner=Manner(retroactive=True))


@pytest.mark.parametrize(
    ("correct", "in_all"),
    [
        (lambda shop: None, 365),
        (lambda shop: shop.void("INV-000001", "a mistake"), 0),
        (lambda shop: shop.one_offs.credit(None, 219, "goodwill", invoice="INV-000001"), 182.5),
        (retax, 438),
        (end, 41),
    ],
)
def test_a_fee_that_no_close_had_released_stays_in_its_locked_months(lite, correct, in_all):
    yearly(lite)
    lite.invoice_on("01-01T08:00")
    lite.at("04-01T08:00").ledger.lock("2026-03", "reported")
    correct(lite.at("04-10"))
    for day in ("04-11", "06-02", "2027-01-02"):
        lite.close_on(day)
        assert reported(lite, "2026-03") == [(31, 334), (28, 306), (31, 275)]
    assert ledger(lite).get("revenue", 0) == in_all


@pytest.mark.parametrize("billed_on", ["01-01T08:00", "04-02"])
def test_each_month_is_locked_at_what_it_earned(shop, billed_on):
    yearly(shop)
    if billed_on < "04":
        shop.invoice_on(billed_on)
    for month in (3, 4, 5):
        shop.at(f"0{month + 1}-01T08:00").ledger.lock(f"2026-0{month}", "reported")
        shop.close_on(f"0{month + 1}-02")
    assert earned(shop, "2026-05") == [31, 28, 31, 30, 31]
    shop.close_on("2027-01-02")
    assert earned(shop, "2026-12") == [31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31]
    assert ledger(shop)["revenue"] == 365


def test_a_locked_month_keeps_its_accrual_when_the_period_is_ended_before_it(lite):
    yearly(lite, "arrears")
    lite.at("04-01").ledger.lock("2026-03", "reported")
    end(lite.at("04-10"))
    lite.close_on("04-11")
    assert earned(lite) == [31, 28, 31, -49]
    assert ledger(lite)["revenue"] == 41


def test_late_usage_of_a_locked_month_is_locked_with_the_month_that_showed_it(lite):
    lite.terms(catalog(plan='interval = "quarter"', subscription="start = 2026-01-01"))
    lite.send(use(100, "01-10"), use(50, "02-10"))
    lite.at("02-15").ledger.lock("2026-01", "reported")
    lite.send(use(3, "01-11"))
    lite.at("03-01").ledger.lock("2026-02", "reported")
    assert earned(lite, "2026-02") == [100, 53]
    lite.close_on("04-02")
    assert (earned(lite, "2026-03")[:2], ledger(lite)) == ([100, 53], {"revenue": 153})
