"""Credit that comes with each period of a plan."""

import pytest

from credit_checks import ledger
from meterbook import InvalidTerms, Manner, Refused
from scenario import catalog, lines, paid, totals, use

LENIENT = "review_floor = 1000"
PRO = "fee = 20\ncredit = { amount = 20, rollover = 1 }"


def pro(shop, **terms):
    shop.at("03-01").terms(catalog(**{"plan": PRO, "policy": LENIENT} | terms))
    return shop


def test_what_is_left_lasts_one_more_period_and_the_older_goes_first(shop):
    pro(shop).send(use(5, "03-10"), use(10, "04-10"), use(45, "05-10"))
    closed = shop.close_on("06-02")
    assert totals(closed) == ["20.00", "20.00", "25.00"]
    words = "Paid from the credit for March 2026, which has 5.00 left"
    assert closed.issued[1].lines[2].description == words
    assert [(grant.drawn, grant.expired) for grant in shop.balances()][:3] == [
        *[(15, 5), (20, 0), (20, 0)]
    ]
    assert ledger(shop) == {"revenue": 65}


def test_late_usage_brings_back_what_had_expired_and_draws_later_months_again(lite):
    pro(lite).send(use(5, "03-10"), use(10, "04-10"), use(45, "05-10"))
    lite.close_on("06-02")
    lite.send(use(12, "03-11"))
    # March takes 17 of its 20, April 3 and 7, and May has 13 and 20 for its 45.
    assert totals(lite.close_on("07-02")) == ["27.00"]
    assert [grant.expired for grant in lite.balances()][:3] == [0, 0, 0]
    assert [month.recognized for month in lite.revenue()][:4] == [20, 20, 32, 20]
    assert ledger(lite) == {"revenue": 92}


def test_it_is_prorated_with_the_fee_and_pooled_across_a_change_of_plan(lite):
    more = '[plans.max]\nextends = "basic"\nfee = 62\ncredit = { amount = 93, rollover = 1 }'
    pro(lite, plan=PRO.replace("20", "31"), subscription="start = 2026-03-11", more=more)
    lite.subscriptions.change("acme", "max", at="2026-03-21")
    lite.send(use(50, "03-12"))
    assert lines(lite.invoice_on("04-02"))[-1] == ("prepaid", "-43.00")  # 10 days, and 11 at 3
    assert paid(lite) == 10 + 22 + 7


def test_the_open_periods_credit_shows_before_any_close(lite):
    pro(lite).send(use(5, "03-06"))
    (balance,) = lite.balances("acme")
    assert (balance.id, balance.left, balance.available) == (None, 20, 15)
    assert f"{balance.runs_out:%m-%d}" == "03-21"
    lite.send(use(15, "03-07"))
    assert (totals(lite.preview()), lite.alerts()) == (["20.00"], [])
    lite.close_on("04-02")
    with pytest.raises(Refused, match="is the credit for March 2026"):
        lite.prepaid.revoke(1, "no")


def test_it_pays_for_no_other_subscription_and_ends_with_its_own(lite):
    more = """
        [meters.jobs]
        event = "job"
        aggregation = "count"
        [plans.jobs]
        currency = "USD"
        prices = [{ meter = "jobs", price = 3 }]
        [[customers.acme.subscriptions]]
        plan = "jobs"
        start = 2026-03-01
    """
    pro(lite, subscription="start = 2026-03-01\nend = 2026-04-01", more=more)
    lite.send(use(None, "03-10", type="job"))
    assert totals(lite.close_on("04-02")) == ["20.00", "3.00"]
    assert [(grant.state, grant.expired) for grant in lite.balances()] == [("ended", 20)]


def test_a_default_subscription_has_it_too(lite):
    pro(lite, more='[default_subscription]\nplan = "basic"\nstart = 2026-03-01')
    lite.send(use(5, "03-10", customer="new"), use(40, "04-10", customer="new"))
    lite.close_on("05-02")
    assert [str(invoice.total) for invoice in lite.invoices.list("new")] == ["20.00", "25.00"]


def test_a_repricing_changes_the_periods_credit(lite):
    pro(lite).send(use(30, "03-10"))
    number = lite.invoice_on("04-02").number
    lite.apply_text(catalog(plan=PRO.replace("amount = 20", "amount = 26")), Manner(True))
    lite.reprice(number, confirm=True, reason="as agreed")
    assert (totals(lite.close_on("05-02")), ledger(lite)) == (["14.00"], {"revenue": 44})


def test_it_may_be_in_credits(lite):
    pro(lite, price="price = 4", plan='credit_rate = "0.25"\ncredit = { credits = 100 }')
    lite.send(use(30, "03-10"))
    assert lines(lite.invoice_on("04-02")) == [("usage", "30.00"), ("prepaid", "-25.00")]


@pytest.mark.parametrize(
    ("credit", "cause"),
    [
        ("20", "must be a table"),
        ("{ rollover = 1 }", "needs one of amount and credits"),
        ("{ credits = 5 }", "needs a credit_rate"),
        ('{ amount = 5, meter = "unit" }', "did you mean 'units'"),
    ],
)
def test_a_slip_in_it_is_refused(lite, credit, cause):
    with pytest.raises(InvalidTerms, match=cause):
        pro(lite, plan=f"credit = {credit}")
