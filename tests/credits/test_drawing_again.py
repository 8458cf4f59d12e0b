"""Late usage ends with the customer having paid what punctual usage would have cost."""

import pytest

from credit_checks import ledger
from scenario import catalog, lines, paid, totals, use

LENIENT = "review_floor = 1000"


@pytest.mark.parametrize("late", [False, True])
def test_late_usage_moves_a_later_period_to_the_grant_that_was_left(shop, late):
    shop.at("03-01").terms(catalog(policy=LENIENT))
    shop.prepaid.add("acme", 100, "spring", free=True, expires="2026-05-01")
    shop.prepaid.add("acme", 100, "summer", free=True, start="2026-04-01")
    shop.send(use(80, "04-10"), *[use(70, "03-10")] * (not late))
    shop.close_on("05-02")
    if late:
        shop.send(use(70, "03-10"))
        assert lines(shop.invoice_on("06-02")) == [
            *[("usage", "70.00", "Mar"), ("prepaid", "-70.00", "Mar")],
            *[("prepaid", "50.00", "Apr"), ("prepaid", "-50.00", "Apr")],
        ]
    assert (paid(shop), [balance.left for balance in shop.balances()]) == (0, [0, 50])
    assert ledger(shop) == {}


def test_credit_that_had_expired_comes_back_for_a_backfill(lite):
    lite.at("03-01").terms(catalog(policy=f"{LENIENT}\nmax_age_periods = 0"))
    lite.prepaid.add("acme", 100, "deal", expires="2026-04-01")
    lite.send(use(60, "03-10"))
    lite.close_on("04-02")
    assert (lite.balances()[0].expired, ledger(lite)) == (40, {"revenue": 100})
    lite.record([use(30, "03-11")], backfill="found")
    lite.backfills.approve("found", "real")
    assert (totals(lite.close_on("05-02")), lite.balances()[0].expired) == (["0.00"], 10)
    assert [month.recognized for month in lite.revenue()][:3] == [90, 40, -30]
    assert ledger(lite) == {"revenue": 100}


@pytest.mark.parametrize(("free", "owed"), [(True, 25), (False, 115)])
def test_a_revoked_grant_still_pays_the_late_usage_of_its_own_periods(lite, free, owed):
    lite.at("03-01").terms(catalog(policy=LENIENT))
    lite.prepaid.add("acme", 100, "deal", free=free)
    lite.send(use(60, "03-10"))
    lite.close_on("04-02")
    lite.prepaid.revoke(1, "they left")
    lite.send(use(30, "03-11"), use(25, "04-01"))
    lite.close_on("05-02")
    assert (paid(lite), lite.balances()[0].revoked, ledger(lite)) == (owed, 10, {"revenue": owed})


def test_a_revoked_grant_pays_no_more_of_a_fee_than_had_been_billed(lite):
    more = '[plans.big]\nextends = "basic"\nfee = 62'
    lite.at("03-01").terms(catalog(plan='fee = 31\nfee_timing = "advance"', more=more))
    lite.prepaid.add("acme", 100, "welcome", free=True)
    lite.close()
    lite.prepaid.revoke(1, "abuse")
    lite.subscriptions.end("acme", at="period-end")
    lite.send(use(5, "03-10"))
    assert (totals(lite.close_on("04-02")), lite.balances()[0].drawn) == (["5.00"], 31)
