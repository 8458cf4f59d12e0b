"""What a grant pays bears no tax twice and none too little, whatever happens to the rate."""

import random
from collections import Counter
from fractions import Fraction

import pytest

from scenario import ANY_SIZE, SIGNED, catalog, long, paid, time, totals, use

ADVANCE = 'fee = 90\nfee_timing = "advance"'
MORE = """
    [tax_rates.vat]
    rate = "19%"
    changes = [{ from = 2026-05-15, rate = "21%" }, { from = 2026-06-15, rate = "25%" }]
    [tax_rates.gst]
    rate = "5%"
    [tax_rates.qst]
    rate = "9.975%"
    [plans.big]
    currency = "USD"
    fee = 180
    fee_timing = "advance"
    prices = [{ meter = "units", price = 1 }]
"""


def terms(shop, tax='"vat"', is_included=False):
    included = "prices_include_tax = true" * is_included
    shop.terms(
        catalog(
            meter=SIGNED,
            policy=f'{ANY_SIZE}\nreview_above = "100000%"',
            plan=f"{ADVANCE}\n{included}",
            customer=f"tax = {tax}",
            subscription="start = 2026-04-01",
            more=MORE + included,
        )
    )
    return shop.at("04-01")


def with_may_paid(shop, grant, free=True, **how):
    terms(shop, **how).prepaid.add("acme", grant, "welcome", free=free)
    assert totals(shop.close_on("04-01T08:00")) + totals(shop.close_on("05-02")) == ["0.00"] * 2


def taxes(invoice):
    return [(str(its.percent), str(its.taxable), str(its.amount)) for its in invoice.taxes]


@pytest.mark.parametrize(("was", "now"), [("vat", "vat"), ("20%", "exempt"), ("exempt", "20%")])
def test_a_fee_that_a_grant_paid_in_full_is_credited_at_its_own_rate(shop, was, now):
    with_may_paid(shop, 400, tax=f'"{was}"')
    shop.at("05-10").customers.change("acme", tax=now)
    shop.subscriptions.end("acme", at=time("05-21"))
    last = shop.invoice_on("05-22")
    assert (str(last.total), [str(its.amount) for its in last.taxes]) == ("0.00", ["0.00"])
    assert shop.reconcile().diffs == []


def test_what_goes_back_to_a_revoked_grant_is_refunded_with_the_tax_of_its_sale(lite):
    with_may_paid(lite, 400, free=False)
    lite.at("05-16").prepaid.revoke(1, "they left")
    lite.subscriptions.end("acme", at=time("05-21"))
    # 11 of May's 31 days, at 90 a month.
    assert taxes(lite.invoice_on("05-22")) == [("19", "-31.94", "-6.07")]


@pytest.mark.parametrize(("grant", "total"), [(400, "0.00"), (180, "54.45")])
def test_an_upgrade_bears_the_new_rate_only_on_what_the_grant_leaves(lite, grant, total):
    with_may_paid(lite, grant)
    lite.at("05-15").subscriptions.change("acme", "big", at=time("05-16T12:00"))
    # Half of May costs 45 more, and the rate is now 21%.
    assert totals(lite.close_on("05-17")) == [total]


def test_refunds_of_a_grant_that_includes_tax_are_what_was_paid_for_it(shop):
    with_may_paid(shop, 400, free=False, is_included=True)
    shop.send(use(90, "05-10"))
    assert totals(shop.close_on("06-02")) == ["0.00"]
    shop.at("06-16").prepaid.revoke(1, "they left")
    shop.subscriptions.end("acme", at=time("06-21"))
    shop.send(use(20, "05-20"))
    # A third of June's fee comes back, less the late usage.
    assert totals(shop.close_on("06-22")) == ["-10.00"]
    assert (paid(shop), shop.reconcile().diffs) == (350, [])


def money(rng, least, most):
    return f"{rng.randint(least, most)}.{rng.randint(0, 99):02}"


def balance(shop):
    return shop.prepaid.statement(1).closing


def a_quarter(shop, rng, is_included):
    """Usage that comes late or is taken back, and a new plan, tax or end at any time."""
    choices = ["vat", "20%", "exempt", ["gst", "qst"]]
    shop.close_on("04-01T08:00")
    for month in (4, 5, 6):
        for day in (8, 16, 24):
            shop.at(today := f"0{month}-{day:02}")
            used = money(rng, 1, 60)
            at = f"0{rng.randint(4, month)}-03"
            shop.send(use(used, at))
            if rng.random() < 0.3:
                shop.close_on(today + "T06:00")
                shop.send(use(f"-{used}", at))
            if rng.random() < 0.3:
                shop.customers.change("acme", tax=rng.choice(choices))
            if rng.random() < 0.3:
                plan = rng.choice(["basic", "big"])
                shop.subscriptions.change("acme", plan, at=time(today + "T07:00"))
            if is_included and rng.random() < 0.1 and balance(shop):
                shop.prepaid.revoke(1, "asked for")
            shop.close_on(today + "T12:00")
        if month == 6:
            shop.subscriptions.end("acme", at=time("06-26"))
        shop.close_on(f"0{month + 1}-02")
    shop.send(use("7.77", "04-03"))
    shop.close_on("07-20")
    assert (shop.reviews.list(), shop.reconcile().diffs) == ([], [])
    return [shop.invoices.show(its.number) for its in shop.invoices.list()]


SEEDS = [*range(3), *map(long, range(3, 40))]


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_is_due_while_a_grant_pays_for_everything(lite, seed):
    terms(lite).prepaid.add("acme", 5_000, "welcome", free=True)
    documents = a_quarter(lite, random.Random(seed), False)
    assert {(str(its.total), str(its.tax)) for its in documents} == {("0.00", "0.00")}


@pytest.mark.parametrize("seed", SEEDS)
def test_no_rate_gives_back_more_than_it_was_charged_on(lite, seed):
    rng = random.Random(seed)
    terms(lite).prepaid.add("acme", rng.randint(50, 700), "welcome", free=True)
    taxable = Counter()
    for document in a_quarter(lite, rng, False):
        taxable.update({its.rate: Fraction(its.taxable) for its in document.taxes})
        assert min(taxable.values()) >= 0


@pytest.mark.parametrize("seed", SEEDS)
def test_where_prices_include_tax_a_customer_pays_just_those_prices(lite, seed):
    rng = random.Random(seed)
    terms(lite, rng.choice(['"vat"', '["gst", "qst"]']), is_included=True)
    lite.prepaid.add("acme", money(rng, 50, 900), "top-up")
    lines = [line for its in a_quarter(lite, rng, True) for line in its.lines]
    if balance(lite):
        lite.prepaid.revoke(1, "they left")
    assert paid(lite) == sum(Fraction(its.amount) for its in lines if its.kind in ("fee", "usage"))
