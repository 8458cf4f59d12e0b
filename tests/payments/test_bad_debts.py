"""Charges that are credited after they were written off."""

from fractions import Fraction

import pytest

from credit_checks import ledger
from meterbook import Refused
from scenario import catalog, totals, use

YEARLY = 'fee = "{}"\nfee_timing = "advance"\ninterval = "year"\n'
ADDED, INCLUDED = YEARLY.format(365), YEARLY.format(438) + "prices_include_tax = true"
USAGE = 'price = 1, tax_category = "usage"'
RATES = '[tax_rates.vat]\nrate = "0%"\ncategories = { usage = "20%" }'


def written_off(shop, plan=ADDED, paid=0, **how):
    """A year's fee of 438.00 with its tax. By 1 April it has earned 90.00, and 18.00 of tax."""
    shop.terms(catalog(plan=plan, customer='tax = "20%"', subscription="start = 2026-01-01"))
    number = shop.invoice_on("01-01T08:00").number
    shop.close_on("04-01")
    if paid:
        shop.payments.add(number, paid, "part")
    shop.write_off(number, "insolvent", **how)
    return number


def ended(shop):
    shop.subscriptions.end("acme")
    return totals(shop.close_on("04-02"))


def still_open(shop):
    return [str(its.open) for its in shop.receivables()]


@pytest.mark.parametrize("plan", [ADDED, INCLUDED])
@pytest.mark.parametrize(
    ("paid", "how", "reversed_", "accounts", "left"),
    [
        (0, {}, "330.00", {"bad_debt": -90}, []),
        (60, {}, "330.00", {"cash": -60, "bad_debt": -40, "tax": 10}, []),
        (360, {}, "78.00", {"cash": -360, "tax": 18}, ["-252.00"]),
        (0, {"keep_tax": True}, "330.00", {"bad_debt": -108, "tax": 18}, []),
        (0, {"amount": 360}, "252.00", {"bad_debt": -90}, []),
        (0, {"amount": 60}, None, {"bad_debt": -50, "tax": 8}, ["48.00"]),
    ],
)
def test_a_cancellation_lowers_the_bad_debt_first(lite, plan, paid, how, reversed_, accounts, left):
    written_off(lite, plan, paid, **how)
    assert ended(lite) == ["-330.00", *filter(None, [reversed_])]
    assert (ledger(lite), still_open(lite)) == ({"revenue": 90} | accounts, left)
    assert [row.recognized for row in lite.revenue()[:3]] == [31, 28, 31]


@pytest.mark.parametrize("plan", [ADDED, INCLUDED])
def test_a_void_after_that_leaves_nothing(shop, plan):
    number = written_off(shop, plan)
    ended(shop)
    shop.void(number, "a mistake")
    assert (ledger(shop), still_open(shop)) == ({}, [])


def test_a_payment_after_that_is_owed_back_as_far_as_the_fee_was_not_earned(lite):
    number = written_off(lite)
    ended(lite)
    lite.payments.add(number, 438, "from the liquidator")
    assert ledger(lite) == {"cash": -438, "revenue": 90, "tax": 18}
    assert still_open(lite) == ["-330.00"]


def test_a_change_of_tax_after_that_leaves_what_was_earned(lite):
    number = written_off(lite)
    ended(lite)
    lite.customers.change("acme", tax="exempt")
    (note,) = lite.reissue(number, "wrong tax", retax=True).still_to_retax
    lite.reissue(note, "wrong tax", retax=True)
    assert ledger(lite) == {"revenue": 90}
    assert sum(map(Fraction, still_open(lite))) == 90


def march(shop):
    """100.00 of usage with 20.00 of tax, and a fee of 100.00 that bears none."""
    terms = {"plan": "fee = 100", "customer": 'tax = "vat"', "policy": 'review_above = "1000%"'}
    shop.terms(catalog(USAGE, more=RATES, **terms))
    shop.send(use(60, "03-10", "a"), use(40, "03-11", "b"))
    invoice = shop.invoice_on("04-02")
    assert (str(invoice.total), str(invoice.tax)) == ("220.00", "20.00")
    return invoice.number


def test_a_credit_on_the_next_invoice_opens_the_debt_again_with_its_own_tax(lite):
    lite.write_off(march(lite), "insolvent")
    lite.events.void("acme", "use", "b", "never happened")
    assert totals(lite.close_on("05-02")) == ["52.00", "48.00"]
    assert still_open(lite) == ["48.00", "52.00"]
    assert ledger(lite) == {"revenue": 260, "bad_debt": -160}


def test_a_write_off_reclaims_no_tax_that_a_credit_has_returned(lite):
    plan = 'fee = 100\nfee_timing = "advance"'
    lite.terms(catalog(USAGE, plan=plan, customer='tax = "vat"', more=RATES))
    lite.payments.add(lite.invoice_on("03-01T08:00").number, 100, "for March")
    lite.send(use(100, "03-10"))
    number = lite.invoice_on("04-02").number
    lite.at("04-16").subscriptions.end("acme")
    lite.payments.apply(lite.invoice_on("04-17").number, number)
    note = lite.write_off(number, "insolvent")
    assert (str(note.total), str(note.tax)) == ("-170.00", "-20.00")
    assert ledger(lite) == {"cash": -100, "revenue": 250, "bad_debt": -150}


def test_a_credit_by_hand_lowers_what_is_open_and_then_the_bad_debt(lite):
    number = written_off(lite, paid=240, amount=120)
    lite.one_offs.credit(None, 50, "goodwill", invoice=number)
    assert (ledger(lite)["bad_debt"], still_open(lite)) == (-100, ["18.00"])
    lite.one_offs.credit(None, 50, "goodwill", invoice=number)
    assert (ledger(lite)["bad_debt"], still_open(lite)) == (-65, [])


def with_another_plan(shop, fee, was):
    """A year's fee with 20% of tax, and a change of plan after 100 days."""
    other = f'[plans.other]\ncurrency = "USD"\n{YEARLY.format(fee)}'
    terms = {"customer": 'tax = "20%"', "subscription": "start = 2026-01-01", "more": other}
    shop.terms(catalog(plan=YEARLY.format(was), **terms))
    number = shop.invoice_on("01-01T08:00").number
    shop.at("04-11").subscriptions.change("acme", "other")
    return number


@pytest.mark.parametrize(("was", "fee"), [(730, 365), (365, 730)])
@pytest.mark.parametrize("is_before_the_change", [False, True])
def test_a_cancellation_after_a_change_of_plan_lowers_the_bad_debt(
    lite, was, fee, is_before_the_change
):
    number = with_another_plan(lite, fee, was)
    if is_before_the_change:
        lite.write_off(number, "insolvent")
    change, *reversals = lite.close_on("04-12").issued
    assert [its.total for its in reversals] == [318] * (is_before_the_change and fee < was)
    if change.total < 0 and not reversals:
        lite.payments.apply(change.number, number)
    for owed in lite.receivables():
        lite.write_off(owed.number, "insolvent")
    lite.at("07-20").subscriptions.end("acme")
    lite.close_on("07-21")
    assert (ledger(lite), still_open(lite)) == ({"revenue": 300, "bad_debt": -300}, [])


def test_a_credit_that_a_void_gives_again_lowers_the_bad_debt_once(lite):
    lite.write_off(march(lite), "insolvent")
    lite.events.void("acme", "use", "b", "never happened")
    lite.void(lite.close_on("05-02").issued[0].number, "a mistake")
    assert (ledger(lite), still_open(lite)) == ({"revenue": 160, "bad_debt": -160}, [])


def test_a_cancellation_lowers_an_upgrades_open_invoice_before_the_bad_debt(lite):
    lite.write_off(with_another_plan(lite, 730, was=365), "insolvent")
    assert totals(lite.close_on("04-12")) == ["318.00"]
    lite.at("07-20").subscriptions.end("acme")
    assert totals(lite.close_on("07-21")) == ["-396.00", "78.00"]
    assert (ledger(lite), still_open(lite)) == ({"revenue": 300, "bad_debt": -300}, [])


def used_grant_written_off(shop):
    """A grant of 100.00 and 20% of tax paid for 60 units. The rest was revoked."""
    shop.terms(catalog(customer='tax = "20%"', policy='review_above = "1000%"'))
    sale = shop.at("03-01").prepaid.add("acme", 100, "top-up").invoice
    shop.send(use(60, "03-10"))
    statement = shop.invoice_on("04-02").number
    shop.prepaid.revoke(1, "they left")
    assert str(shop.write_off(sale, "insolvent").total) == "-72.00"
    return statement


@pytest.mark.parametrize("cash", [0, 240])
def test_a_void_that_refunds_a_grant_lowers_the_bad_debt_of_its_sale(shop, cash):
    statement = used_grant_written_off(shop)
    others = {}
    if cash:
        shop.send(use(200, "04-10"))
        shop.payments.add(shop.invoice_on("05-02").number, cash, "for April")
        others = {"cash": -240, "revenue": 200, "tax": 40}
    shop.void(statement, "a load test of ours")
    assert (ledger(shop), still_open(shop)) == (others, [])


def test_a_void_that_only_cancels_a_refund_taken_back_leaves_the_bad_debt(lite):
    used_grant_written_off(lite)
    lite.send(use(25, "03-20"))
    april = lite.invoice_on("05-02")
    assert str(april.total) == "30.00"
    lite.void(april.number, "a load test of ours")
    assert (ledger(lite), still_open(lite)) == ({"revenue": 60, "bad_debt": -60}, [])


def credit_applied_to_may(shop):
    """March's 120.00 is credited 48.00 on a note of its own, which settles part of May."""
    shop.terms(catalog(customer='tax = "20%"', policy='review_above = "1000%"'))
    shop.send(use(60, "03-10", "a"), use(40, "03-11", "b"))
    march = shop.invoice_on("04-02").number
    shop.events.void("acme", "use", "b", "never happened")
    note = shop.invoice_on("05-02").number
    shop.send(use(50, "05-10"))
    may = shop.invoice_on("06-02").number
    shop.payments.apply(note, may)
    return march, may


def test_a_customer_who_never_paid_is_not_owed_the_credit_that_a_void_frees(shop):
    march, may = credit_applied_to_may(shop)
    shop.write_off(march, "insolvent")
    shop.void(may, "a mistake")
    assert (ledger(shop), still_open(shop)) == ({"revenue": 60, "bad_debt": -60}, [])


def test_what_they_paid_of_a_void_invoice_stays_owed_beside_a_bad_debt(lite):
    march, may = credit_applied_to_may(lite)
    lite.payments.add(may, 12, "the rest")
    lite.write_off(march, "insolvent")
    lite.void(may, "a mistake")
    assert (ledger(lite), still_open(lite)) == (
        {"cash": -12, "revenue": 60, "bad_debt": -60},
        ["-12.00"],
    )


def test_the_rest_can_be_applied_to_a_bad_debt_by_hand(lite):
    march, may = credit_applied_to_may(lite)
    lite.payments.add(may, 12, "the rest")
    lite.write_off(march, "insolvent")
    lite.void(may, "a mistake")
    lite.payments.apply(may, march)
    assert (ledger(lite), still_open(lite)) == (
        {"cash": -12, "revenue": 60, "bad_debt": -50, "tax": 2},
        [],
    )


def test_freed_credit_lowers_its_own_charges_bad_debt_whatever_else_they_have_paid(shop):
    march, may = credit_applied_to_may(shop)
    shop.send(use(200, "06-10"))
    shop.payments.add(shop.invoice_on("07-02").number, 240, "for June")
    shop.write_off(march, "insolvent")
    shop.void(may, "a mistake")
    assert ledger(shop) == {"cash": -240, "revenue": 260, "tax": 40, "bad_debt": -60}
    assert still_open(shop) == []


def test_credit_that_has_passed_through_two_void_invoices_is_not_owed_either(lite):
    march, may = credit_applied_to_may(lite)
    lite.send(use(70, "06-10"))
    june = lite.invoice_on("07-02").number
    lite.void(may, "a mistake")
    lite.payments.apply(may, june)
    lite.write_off(march, "insolvent")
    lite.void(june, "a mistake")
    assert (ledger(lite), still_open(lite)) == ({"revenue": 60, "bad_debt": -60}, [])


def test_a_void_invoice_whose_applied_payment_came_back_says_what_to_do(lite):
    march, may = credit_applied_to_may(lite)
    lite.payments.add(may, 12, "the rest")
    lite.void(may, "a mistake")
    lite.payments.apply(may, march)
    lite.payments.fail(may, "the rest")
    with pytest.raises(Refused, match="undo that with `meterbook payments reverse`"):
        lite.write_off(may, "insolvent")
