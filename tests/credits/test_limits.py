"""Credit that is limited to some usage, that has a priority, or that is counted in credits."""

import pytest

from credit_checks import ledger
from meterbook import InvalidTerms, Refused, verify_bundle
from scenario import catalog, lines, paid, totals, use

LENIENT = "review_floor = 1000"
BY_MODEL = 'aggregation = "sum"\nvalue = "units"\ndimensions = ["model"]'
TIERS = 'model = "graduated", tiers = [{ up_to = 100, price = 1 }, { price = "0.5" }]'


def march(shop, price="price = 1", **terms):
    shop.at("03-01").terms(catalog(price, **{"meter": BY_MODEL, "policy": LENIENT} | terms))
    return shop


def left(shop):
    return [balance.left for balance in shop.balances()]


@pytest.mark.parametrize("timing", ["arrears", "advance"])
def test_credit_for_usage_pays_no_fee_and_no_minimum(lite, timing):
    plan = f'fee = 40\nminimum = 100\nfee_timing = "{timing}"'
    march(lite, plan=plan, subscription='start = 2026-03-01\nend = 2026-04-01\ndiscount = "10%"')
    lite.prepaid.add("acme", 500, "trial", free=True, usage_only=True)
    lite.send(use(30, "03-10"))
    lite.close_on("04-02")
    assert (paid(lite), left(lite), ledger(lite)) == (73, [473], {"revenue": 73})


def test_credit_for_one_model_pays_its_share_of_a_tiered_line(shop, tmp_path):
    march(shop, TIERS).prepaid.add("acme", 500, "launch", free=True, where={"model": "gpt-*"})
    shop.send(use(60, "03-10", model="gpt-5"), use(90, "03-11", model="claude"))
    invoice = shop.invoice_on("04-02")
    assert lines(invoice) == [("usage", "125.00"), ("prepaid", "-50.00")]
    assert verify_bundle(shop.evidence(invoice.number, tmp_path / "b.zip").file).mismatches == []
    shop.send(use(50, "03-12", model="claude"))  # 150.00 in all, of which 60 in 200 is 45.00
    assert (totals(shop.close_on("05-02")), ledger(shop)) == (["30.00"], {"revenue": 105})


def test_usage_that_is_corrected_to_another_model_changes_who_pays(lite):
    march(lite).prepaid.add("acme", 500, "launch", free=True, where={"model": "new"})
    lite.send(use(40, "03-10", "a", model="old"))
    lite.close_on("04-02")
    lite.send(use(40, "03-10", "a", model="new"), correct=True, reason="mislabelled")
    assert (totals(lite.close_on("05-02")), ledger(lite)) == (["-40.00"], {})


def test_general_credit_leaves_to_limited_credit_what_that_can_pay(lite):
    add = march(lite).prepaid.add
    add("acme", 30, "sorry", free=True, expires="2026-04-01")
    add("acme", 100, "launch", free=True, where={"model": "new"}, start="2026-03-11")
    lite.send(use(9, "03-05", model="new"), use(50, "03-20", model="new"), use(25, "03-21"))
    assert (totals(lite.close_on("04-02")), left(lite)) == (["4.00"], [0, 50])


def test_priority_comes_before_expiry(lite):
    add = march(lite).prepaid.add
    add("acme", 50, "soon", free=True, expires="2026-06-01")
    add("acme", 50, "first", priority=10)
    lite.send(use(60, "03-10"))
    lite.close_on("04-02")
    assert left(lite) == [40, 0]


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ({"meters": "unit"}, "did you mean 'units'"),
        ({"where": {"modle": "a"}}, "did you mean 'model'"),
        ({"priority": 101}, "from 0 to 100"),
        ({"meters": "units", "usage_only": False}, "pays no fee"),
        ({"credits": 5}, "no plan has prices in credits"),
    ],
)
def test_a_limit_that_could_match_nothing_is_refused(lite, how, cause):
    with pytest.raises(InvalidTerms, match=cause):
        march(lite).prepaid.add("acme", 5, "deal", **how)


IN_CREDITS = {"price": "price = 5", "plan": 'fee = 10\ncredit_rate = "0.01"'}


def test_credits_are_sold_at_the_contracts_rate_and_stay_credits_when_it_changes(shop):
    march(shop, **IN_CREDITS, subscription='start = 2026-03-01\ncredit_rate = "0.008"')
    grant = shop.prepaid.add("acme", None, "pack", credits=10_000)
    assert shop.invoices.show(grant.invoice).total == 80
    shop.subscriptions.change("acme", credit_rate="0.02", at="2026-04-01")
    shop.send(use(1_200, "03-10"), use(1_000, "04-10"))
    first, second = shop.close_on("05-02").issued
    assert [(line.amount, line.credits) for line in first.lines[1:]] == [(48, 6_000), (-48, -6_000)]
    assert first.lines[2].description == "Paid from prepaid credit, which has 4,000 credits left"
    assert lines(second) == [("fee", "10.00"), ("usage", "100.00"), ("prepaid", "-80.00")]
    assert [month.recognized for month in shop.revenue()][:2] == [58, 62]
    assert ledger(shop) == {"revenue": 120}
    assert shop.terms(shop.export_catalog()).changes == []


def test_credits_are_sold_with_the_subscriptions_discount(lite):
    subscription = 'start = 2026-03-01\ndiscount = "10%"'
    march(lite, "price = 5", plan='credit_rate = "0.01"', subscription=subscription)
    lite.prepaid.add("acme", None, "a pack", credits=10_000)
    lite.send(use(2_000, "03-10"))
    assert (totals(lite.close_on("04-02")), paid(lite)) == (["0.00"], 90)


def test_credits_are_drawn_exactly_though_each_month_is_worth_less_than_a_cent(lite):
    march(lite, 'price = "0.1"', plan='credit_rate = "0.01"')
    lite.prepaid.add("acme", "1.00", "pack", credits=3, expires="2026-06-01")
    lite.send(use(1, "03-10"), use(2, "04-10"), use(4, "05-10"))
    assert totals(lite.close_on("06-02")) == ["0.00"] * 3
    assert [str(amount) for amount in left(lite)] == ["2.3"]
    for month in ("07", "08"):
        lite.close_on(f"{month}-02")
    assert ledger(lite) == {"revenue": 1}


def test_revoked_credits_are_refunded_at_what_they_cost(lite):
    grant = march(lite, **IN_CREDITS).prepaid.add("acme", 60, "pack", credits=10_000)
    lite.send(use(500, "03-10"))
    lite.close_on("04-02")
    with pytest.raises(Refused, match="revoke grant 1"):
        lite.one_offs.credit(None, 5, "sorry", invoice=grant.invoice)
    lite.prepaid.revoke(1, "they left")
    assert (lite.invoices.show("CN-000001").total, ledger(lite)) == (-45, {"revenue": 25})
