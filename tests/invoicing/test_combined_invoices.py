"""One invoice for several subscriptions, and a move between intervals."""

import pytest

from credit_checks import ledger
from meterbook import Manner, Refused
from price_lists import assert_proven
from scenario import catalog, lines, paid, totals, use

SUPPORT = """
    [meters.tickets]
    event = "use"
    aggregation = "count"
    [plans.support]
    currency = "USD"
    interval = "quarter"
    fee = "90.05"
    fee_timing = "advance"
    prices = [{ meter = "tickets", price = 2 }]
    [[customers.acme.subscriptions]]
    plan = "support"
    start = 2026-01-01
"""
YEARLY = """
    [plans.yearly]
    extends = "basic"
    interval = "year"
    fee = 365
"""


def combined(shop):
    terms = catalog(
        plan='fee = "10.05"\nfee_timing = "advance"',
        policy="review_floor = 1000",
        customer='combine_invoices = true\ntax = "10%"',
        subscription="start = 2026-01-01",
        more=SUPPORT,
    )
    shop.terms(terms)
    return shop


def test_subscriptions_that_close_together_share_an_invoice(shop, tmp_path):
    assert totals(combined(shop).close()) == ["110.11"]  # tax is rounded once
    shop.prepaid.add("acme", 6, "welcome", free=True, usage_only=True)
    shop.send(use(5, "03-10"))
    assert totals(shop.close_on("03-31")) == ["11.06", "11.06"]
    shop.one_offs.charge("acme", 1, "setup")
    march = shop.invoice_on("04-02")
    assert (march.period, str(march.total)) == ("Q1 2026", "112.31")
    assert [(line.subscription, line.period, str(line.amount)) for line in march.lines] == [
        *[(2, None, "2.00"), (2, None, "-2.00"), (None, None, "1.00")],
        *[(1, "March 2026", "5.00"), (1, "March 2026", "-4.00")],
        *[(2, None, "90.05"), (1, None, "10.05"), (None, None, "10.21")],
    ]
    shop.send(use(3, "03-11", id="late"))
    later = shop.close_on("07-02").issued
    assert [its.number for its in shop.invoices.related(march.number).corrected_by] == [
        *[later[0].number, later[2].number]
    ]
    assert [billed.number for billed in shop.trace("late")[0].billed] == [
        *[later[0].number, later[2].number]
    ]
    assert_proven(shop, tmp_path)
    assert ledger(shop)["deferred"] * 100 == 10010


def test_each_subscriptions_part_can_be_credited_repriced_and_reissued(lite, tmp_path):
    combined(lite).send(use(5, "03-10"))
    march = lite.close_on("04-02").issued[-1]
    lite.customers.change("acme", po_number="7")
    number = lite.reissue(march.number, "the order").replacement.number
    assert lite.one_offs.credit(None, None, "goodwill", invoice=number, line=2).amount == -5
    lite.subscriptions.change(
        "acme", None, Manner(retroactive=True), discount="50%", subscription=1
    )
    with pytest.raises(Refused, match="is for the subscriptions 2, 1; name one"):
        lite.reprice(number)
    assert str(lite.reprice(number, subscription=1).due) == "-7.53"
    lite.render(number, tmp_path / "march.pdf")
    lite.close_on("07-02")
    assert_proven(lite, tmp_path)
    assert "tax" in ledger(lite)


def monthly(shop, subscription=""):
    plan, start = 'fee = 31\nfee_timing = "advance"', f"start = 2026-03-01\n{subscription}"
    shop.at("03-01").terms(terms := catalog(plan=plan, subscription=start, more=YEARLY))
    shop.close()
    return terms


def test_a_move_to_a_yearly_plan_is_one_step(shop):
    monthly(shop, 'discount = "10%"')
    shop.send(use(10, "03-10"))
    shop.at("03-11").subscriptions.change("acme", "yearly")
    assert shop.subscriptions.change("acme", "yearly").changes == []
    shop.send(use(20, "03-12"))
    shop.close_on("03-13")
    assert paid(shop) * 10 == (10 + 10 + 365) * 9
    shop.subscriptions.change("acme", "basic", at="period-end")
    issued = shop.close_on("2027-03-12").issued
    assert [(its.period, str(its.total)) for its in issued] == [
        ("11 March 2026 to 10 March 2027", "18.00"),
        ("11 March 2027 to 10 April 2027", "27.90"),
    ]
    assert shop.terms(shop.export_catalog(), overwrite=True).changes == []


def test_a_move_that_is_still_to_come_is_a_change_like_any_other(lite):
    monthly(lite)
    lite.subscriptions.change("acme", "yearly", at="period-end")
    with pytest.raises(Refused, match="later changes of plan are scheduled: yearly"):
        lite.at("03-02").subscriptions.change("acme", "basic")
    lite.subscriptions.change("acme", discount="50%")
    assert [(its.id, its.discount) for its in lite.subscriptions.list()] == [(1, 50), (2, 50)]
    lite.subscriptions.end("acme", at="2026-03-20")
    lite.close_on("06-02")
    assert paid(lite) == 1 + 9


def test_a_catalog_can_list_such_a_move_among_its_changes(lite):
    terms = monthly(lite, 'changes = [{ at = 2026-04-01, plan = "yearly" }]')
    assert [lines(its) for its in lite.close_on("04-02").issued] == [[], [("fee", "365.00")]]
    assert lite.terms(terms).changes == []


@pytest.mark.parametrize("first", ["use", "ticket"])
def test_a_grant_pays_the_earliest_usage_whichever_subscription_has_it(lite, first):
    more = '[meters.tickets]\nevent = "ticket"\naggregation = "sum"\nvalue = "units"\n'
    more += '[plans.support]\ncurrency = "USD"\nprices = [{ meter = "tickets", price = 1 }]\n'
    more += '[[customers.acme.subscriptions]]\nplan = "support"\nstart = 2026-03-01'
    lite.at("03-01").terms(catalog(more=more))
    lite.prepaid.add("acme", 100, "one", free=True, expires="2026-04-01")
    lite.prepaid.add("acme", 100, "two", free=True, start="2026-03-15")
    (second,) = {"use", "ticket"} - {first}
    lite.send(use(100, "03-05", type=first), use(100, "03-20", type=second))
    lite.close_on("04-02")
    assert paid(lite) == 0
