"""What a grant pays for, what a credit undoes, and when a fee in advance is earned."""

from fractions import Fraction

import pytest

from credit_checks import ledger
from meterbook import Refused, verify_bundle
from scenario import SIGNED, catalog, lines, paid, totals, use, write

APRIL, LENIENT = "start = 2026-04-01", "review_floor = 1000"
ADVANCE = 'fee = 90\nfee_timing = "advance"'
TAXED = 'tax = "10%"'


def april(shop, **terms):
    shop.terms(catalog(**{"subscription": APRIL, "policy": LENIENT} | terms))
    return shop.at("04-01")


def credit(shop, number, amount=None, **how):
    one = shop.one_offs.credit(None, amount, "agreed", invoice=number, **how)
    return shop.invoices.show(one.document)


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(
    ("valid", "usage", "owed"),
    [
        ({"expires": "2026-04-15"}, [(40, "04-25")], 40),
        ({"start": "2026-04-10", "expires": "2026-04-20"}, [(40, "04-12"), (7, "04-25")], 7),
    ],
)
def test_a_grant_pays_for_what_happened_while_it_was_valid(shop, valid, usage, owed, late):
    april(shop).prepaid.add("acme", 50, "welcome", free=True, **valid)
    if late:
        shop.close_on("05-02")
    shop.send(*(use(*period_use) for period_use in usage))
    assert [balance.available for balance in shop.balances()] == [
        50 - sum(it for it, _ in usage) + owed
    ]
    shop.close_on("06-02")
    assert (paid(shop), ledger(shop)) == (owed, {"revenue": owed})


def test_grants_that_overlap_each_pay_for_their_own_time(lite, tmp_path):
    add = april(lite, plan="fee = 30").prepaid.add
    add("acme", 100, "early", free=True, expires="2026-04-11")
    add("acme", 25, "middle", start="2026-04-06", expires="2026-04-21")
    lite.send(use(3, "04-02"), use(20, "04-08"), use(40, "04-15"), use(9, "04-25"))
    invoice = lite.invoice_on("05-02")
    assert [(line.grant, line.amount) for line in invoice.lines[2:]] == [(1, -33), (2, -25)]
    assert verify_bundle(lite.evidence(invoice.number, tmp_path / "b.zip").file).mismatches == []


def test_usage_that_is_moved_out_of_a_grants_time_is_no_longer_paid_by_it(lite):
    april(lite).prepaid.add("acme", 50, "welcome", free=True, expires="2026-04-15")
    lite.send(use(40, "04-12", "a"))
    assert totals(lite.close_on("05-02")) == ["0.00"]
    lite.send(use(40, "04-25", "a"), correct=True, reason="the wrong day")
    assert (totals(lite.close_on("06-02")), ledger(lite)) == (["40.00"], {"revenue": 40})


def test_a_move_that_changes_nothing_that_is_paid_issues_nothing(lite):
    april(lite, policy='adjustments = "amendment"')
    lite.prepaid.add("acme", 5, "welcome", free=True, expires="2026-04-20")
    lite.send(use(30, "04-02"), use(10, "04-12", "a"))
    lite.close_on("05-02")
    lite.send(use(10, "04-25", "a"), correct=True, reason="the wrong day")
    assert (lite.close().issued, lite.not_billed(), ledger(lite)) == ([], [], {"revenue": 35})


def test_negative_usage_outside_a_grants_time_does_not_lower_what_it_pays(lite):
    valid = {"start": "2026-04-10", "expires": "2026-04-20"}
    april(lite, meter=SIGNED).prepaid.add("acme", 50, "welcome", free=True, **valid)
    lite.send(use(-10, "04-02"), use(40, "04-12"), use(20, "04-25"))
    assert totals(lite.close_on("05-02")) == ["10.00"]


def test_a_grant_pays_nothing_of_a_period_that_had_closed_when_it_came(lite):
    april(lite).send(use(60, "04-12"), use(40, "04-25"))
    lite.close_on("05-02")
    lite.prepaid.add("acme", 500, "sorry", free=True, start="2026-04-10", expires="2026-04-20")
    lite.send(use(5, "04-13"), use(7, "04-26"))
    assert (totals(lite.close_on("06-02")), ledger(lite)) == (["12.00"], {"revenue": 112})


def test_a_grant_pays_for_its_own_days_of_a_fee_in_advance(lite):
    grant = {"start": "2026-04-11", "expires": "2026-04-21"}
    april(lite, plan=ADVANCE).prepaid.add("acme", 500, "sorry", free=True, **grant)
    assert totals(lite.close()) == ["60.00"]
    lite.subscriptions.end("acme", at="2026-04-06")
    assert (totals(lite.close_on("04-07")), ledger(lite)) == (["-45.00"], {"revenue": 15})


def test_what_a_revoked_grant_paid_is_refunded_at_its_own_tax_rate(shop):
    april(shop, customer=TAXED).prepaid.add("acme", 100, "deal")
    shop.customers.change("acme", tax="20%")
    shop.send(use(60, "04-10", "a"))
    shop.close_on("05-02")
    shop.prepaid.revoke(1, "they left")
    shop.events.void("acme", "use", "a", "wrong")
    assert totals(shop.close_on("06-02")) == ["-66.00"]
    assert (paid(shop), ledger(shop)) == (0, {})


@pytest.mark.parametrize(("refund", "on_cancelling"), [(None, 25), (50, -15), (20, -35)])
def test_a_fee_that_was_refunded_is_not_refunded_again(shop, refund, on_cancelling):
    invoice = april(shop, plan=ADVANCE).invoice_on("04-01")
    note = credit(shop, invoice.number, refund)
    assert (note.kind, note.amends, note.total) == ("credit_note", invoice.number, -(refund or 90))
    shop.send(use(25, "04-05"))
    shop.at("04-11").subscriptions.end("acme")
    assert shop.invoice_on("04-12").total == on_cancelling
    assert (shop.not_billed(), shop.close_on("09-01").issued) == ([], [])
    assert ledger(shop) == {"revenue": paid(shop)}


def test_a_refunded_fee_stays_refunded_when_the_tax_changes(lite):
    credit(lite, april(lite, plan=ADVANCE, customer=TAXED).invoice_on("04-01").number)
    lite.customers.change("acme", tax="20%")
    lite.at("04-11").subscriptions.end("acme")
    assert (totals(lite.close_on("04-12")), ledger(lite)) == (["0.00"], {})


def test_a_fee_that_a_grant_partly_paid_is_credited_at_the_tax_that_it_bore(lite):
    april(lite, plan=ADVANCE, customer=TAXED)
    lite.prepaid.add("acme", 30, "gift", free=True, start="2026-04-21")
    assert totals(lite.close_on("04-01")) == ["66.00"]
    lite.customers.change("acme", tax="0%")
    lite.at("04-06").subscriptions.end("acme")
    assert totals(lite.close_on("04-07")) == ["-49.50"]
    assert ledger(lite) == {"revenue": 15, "tax": Fraction("1.5")}


def test_credits_never_pass_a_charge_over_all_its_documents(shop):
    april(shop, customer=TAXED).send(use(100, "04-10", "a"))
    first = shop.invoice_on("05-02")
    shop.send(use(10, "04-11", "b"))
    shop.close_on("06-02")
    shop.customers.change("acme", tax="20%")
    assert str(credit(shop, first.number, 30).total) == "-33.00"
    with pytest.raises(Refused, match=r"only 70\.00 USD"):
        credit(shop, first.number, 71)
    credit(shop, first.number)
    for name in "ab":
        shop.events.void("acme", "use", name, "wrong")
    assert (totals(shop.close_on("07-02")), shop.not_billed()) == (["-11.00"], [])
    assert (paid(shop), ledger(shop)) == (0, {})
    with pytest.raises(Refused, match="nothing is left"):
        credit(shop, "INV-000002")


def test_what_was_withheld_is_settled(lite):
    april(lite, policy=f'{LENIENT}\nadjustments = "amendment"').send(use(100, "04-10", "a"))
    credit(lite, lite.invoice_on("05-02").number)
    lite.events.void("acme", "use", "a", "wrong")
    assert totals(lite.close_on("05-03")) == ["0.00"]
    assert [month.recognized for month in lite.revenue()] == [100, -100]
    lite.send(use(30, "04-11"))
    assert totals(lite.close_on("05-05")) == ["30.00"]


@pytest.mark.parametrize("by", ["voids", "credit notes"])
def test_the_last_credit_returns_just_the_tax_that_is_left(shop, by):
    april(shop, customer=TAXED, policy=f'{LENIENT}\nadjustments = "amendment"')
    shop.send(*(use("1.05", "04-10", name) for name in "abc"))
    invoice, taxes = shop.invoice_on("05-02"), []
    for day, name in enumerate("abc", 3):
        if by == "voids":
            shop.events.void("acme", "use", name, "wrong")
        note = (
            shop.invoice_on(f"05-0{day}") if by == "voids" else credit(shop, invoice.number, "1.05")
        )
        taxes.append(str(note.tax))
    assert (str(invoice.tax), taxes) == ("0.32", ["-0.11", "-0.11", "-0.10"])
    shop.customers.change("acme", name="Acme Ltd")
    assert str(shop.reissue(note.number, "wrong name").cancellation.tax) == "0.10"
    assert ledger(shop) == {}


def test_a_credit_goes_to_the_charge_that_it_names_or_equals(lite):
    april(lite, plan=ADVANCE).close()
    lite.send(use(25, "04-10"))
    invoice = lite.invoice_on("05-02")
    assert lines(invoice) == [("usage", "25.00"), ("fee", "90.00")]
    lite.customers.change("acme", name="Acme Ltd")
    number = lite.reissue(invoice.number, "wrong name").replacement.number
    for wrong, cause in [(invoice.number, "reissued as"), ("CN-000001", "is a credit note")]:
        with pytest.raises(Refused, match=cause):
            credit(lite, wrong)
    assert (credit(lite, number, 90).total, credit(lite, number, 5, line=1).total) == (-90, -5)
    with pytest.raises(Refused, match="nothing is left to credit of line 2"):
        credit(lite, number, line=2)
    lite.at("05-11").subscriptions.end("acme")
    assert totals(lite.close_on("05-12")) == ["0.00"]
    assert len(lite.invoices.related(number).corrected_by) == 2
    assert ledger(lite) == {"revenue": 110}


def test_a_credit_against_its_sale_comes_off_the_grant(lite):
    grant = april(lite, customer=TAXED).prepaid.add("acme", 100, "deal")
    assert credit(lite, grant.invoice, 30).total == -33
    lite.send(use(80, "04-10"))
    assert totals(lite.close_on("05-02")) == ["11.00"]
    with pytest.raises(Refused, match=r"only 0\.00 USD is left"):
        credit(lite, grant.invoice)
    assert ledger(lite) == {"revenue": 80, "tax": 8}


@pytest.mark.parametrize(("fee", "owed"), [(180, 120), (30, 20)])
@pytest.mark.parametrize("closes", [["04-11", "05-02"], ["05-02"]])
def test_a_refunded_fee_is_not_credited_again_on_a_change_of_plan(lite, fee, owed, closes):
    april(lite, plan=ADVANCE, more=f'[plans.next]\nextends = "basic"\nfee = {fee}')
    credit(lite, lite.invoice_on("04-01").number)
    lite.at("04-11").subscriptions.change("acme", "next")
    lite.subscriptions.end("acme", at="period-end")
    for when in closes:
        lite.close_on(when)
    assert (paid(lite), ledger(lite)) == (owed, {"revenue": owed})


@pytest.mark.parametrize(("used", "owed"), [(2_000, 0), (2_100, 10), (500, 0)])
def test_a_refund_of_the_fee_covers_what_the_fee_included(lite, used, owed):
    terms = {"price": 'included = 2000, price = "0.10"', "plan": ADVANCE.replace("90", "200")}
    credit(lite, april(lite, **terms).invoice_on("04-01").number)
    lite.send(use(used, "04-01T12:00"))
    lite.at("04-02").subscriptions.end("acme")
    lite.close_on("04-03")
    assert (paid(lite), ledger(lite).get("revenue", 0)) == (owed, owed)


@pytest.mark.parametrize(
    ("discount", "then", "last"),
    [
        ("", {}, "114.00"),  # May's fee, and 5 of usage, at 20%
        ("", {"at": "2026-04-11"}, "-60.00"),  # 66.00 back, and 6.00 of usage
        ('discount = "10%"', {"at": "2026-04-11"}, "-54.00"),
    ],
)
def test_a_fee_in_advance_keeps_the_tax_that_it_was_billed_with(shop, discount, then, last):
    april(shop, plan=ADVANCE, customer=TAXED, subscription=f"{APRIL}\n{discount}").close()
    shop.customers.change("acme", tax="20%")
    if then:
        shop.subscriptions.end("acme", **then)
    shop.send(use(5, "04-05"))
    invoice = shop.invoice_on("05-02")
    assert (str(invoice.total), ledger(shop).keys() >= {"revenue", "tax"}) == (last, True)
    if then and not discount:
        assert [(line.amount, line.tax_rate) for line in invoice.lines[:2]] == [(-60, 10), (5, 20)]


BIG = '[plans.big]\nextends = "basic"\nfee = 180'
INCLUDING = {"price": 'included = 2000, price = "0.10"', "plan": ADVANCE.replace("90", "200")}


def test_two_grants_never_pay_a_fee_that_was_billed_before_them(lite):
    april(lite, plan=ADVANCE).close()
    lite.prepaid.add("acme", 500, "welcome", free=True)
    lite.prepaid.add("acme", 100, "more", free=True, start="2026-04-21")
    lite.send(use(100, "04-25"))
    lite.subscriptions.end("acme", at="period-end")
    assert (totals(lite.close_on("05-02")), ledger(lite)) == (["0.00"], {"revenue": 90})


@pytest.mark.parametrize(("refunded", "last"), [(False, "-60.00"), (True, "0.00")])
def test_a_grant_pays_the_usage_and_the_unused_fee_goes_back(lite, refunded, last):
    invoice = april(lite, plan=ADVANCE).invoice_on("04-01")
    if refunded:
        credit(lite, invoice.number)
    lite.prepaid.add("acme", 500, "welcome", free=True)
    lite.send(use(100, "04-05"))
    lite.at("04-11").subscriptions.end("acme")
    assert [balance.available for balance in lite.balances()] == [400]
    assert (totals(lite.close_on("05-02")), lite.balances()[0].left) == ([last], 400)


def test_a_fee_that_went_back_because_a_grant_paid_is_not_refunded_again(lite):
    april(lite, **INCLUDING).prepaid.add("acme", 500, "trial", free=True, expires="2026-04-02")
    invoice = lite.invoice_on("04-01")
    lite.send(use(2_000, "04-01T05:00"))
    lite.at("04-02").subscriptions.end("acme")
    lite.close_on("04-03")
    with pytest.raises(Refused, match="nothing is left"):
        credit(lite, invoice.number)
    assert (paid(lite), ledger(lite)) == (0, {})


def test_a_refunded_fee_covers_its_included_usage_also_when_that_is_late(lite):
    credit(lite, april(lite, **INCLUDING).invoice_on("04-01").number)
    lite.at("04-02").subscriptions.end("acme")
    lite.close_on("04-03")
    lite.send(use(2_000, "04-01T05:00"))
    assert (totals(lite.close_on("04-05")), ledger(lite)) == (["0.00"], {})


def test_both_invoices_of_an_upgrade_can_be_credited_in_full(lite):
    first = april(lite, plan=ADVANCE, customer=TAXED, more=BIG).invoice_on("04-01")
    lite.at("04-11").subscriptions.change("acme", "big")
    second = lite.invoice_on("04-12")
    assert [credit(lite, one.number).total for one in (first, second)] == [-99, -66]
    lite.subscriptions.end("acme", at="period-end")
    assert (totals(lite.close_on("05-02")), ledger(lite)) == (["0.00"], {})


def test_a_line_is_credited_for_no_more_than_was_paid_for_it(lite):
    april(lite, plan="fee = 90", subscription=f'{APRIL}\ndiscount = "10%"').send(use(100, "04-05"))
    assert credit(lite, lite.invoice_on("05-02").number, line=1).total == -81


def test_a_grant_pays_for_its_days_of_a_plan_with_no_usage(shop):
    shop.terms(catalog(plan="fee = 30", subscription=APRIL).replace("prices =", "# prices ="))
    shop.at("04-01").prepaid.add("acme", 50, "welcome", free=True, expires="2026-04-16")
    assert (totals(shop.close_on("05-02")), ledger(shop)) == (["15.00"], {"revenue": 15})


def test_an_invoice_is_credited_by_command(cli):
    cli.at("04-01")("init --sandbox")
    cli(f"apply {write('billing.toml', catalog(plan=ADVANCE, subscription=APRIL))}")
    cli("close")
    cli("credit --reason sorry --amount 5", 2)
    assert "invoice to acme" in cli("credit --reason r --invoice INV-000001 --customer b", 2).stderr
    assert cli.json("credit --reason sorry --invoice INV-000001")["amount"] == "-90.00"


def test_an_invoice_is_credited_by_the_api(site):
    site.send(use(100, "03-10"))
    number = site.shop.invoice_on("04-02").number
    asked = {"invoice": number, "amount": "60", "reason": "sorry"}
    answers = [site.approve.post("/v1/credits", json=asked) for _ in range(2)]
    assert (answers[0].json()["document"], answers[1].status_code) == ("CN-000001", 422)


def yearly(shop):
    plan = 'interval = "year"\nfee = 365\nfee_timing = "advance"'
    shop.terms(catalog(plan=plan, subscription='start = 2026-01-15\nalign = "start"'))
    return shop.at("01-15")


def months(shop, **when):
    return [(month.recognized, month.accrued, month.deferred) for month in shop.revenue(**when)]


def test_a_yearly_fee_is_released_as_time_passes(shop):
    yearly(shop).close()
    assert months(shop.at("03-11")) == [(0, 17, 348), (0, 28, 320), (0, 10, 310)]
    shop.close()
    assert months(shop) == [(17, 0, 348), (28, 0, 320), (0, 10, 310)]
    assert (ledger(shop), shop.close().issued) == ({"deferred": 320, "revenue": 45}, [])
    assert months(shop, as_of="2026-02-01") == [(0, 17, 348)]
    shop.ledger.lock("2026-02", "reported")
    shop.subscriptions.end("acme")
    assert totals(shop.close_on("03-12")) == ["-310.00"]
    assert (months(shop), ledger(shop)) == (
        [(17, 0, 348), (28, 0, 320), (10, 0, 0)],
        {"revenue": 55},
    )


def test_a_month_that_is_locked_before_its_release_stays_as_it_was_reported(lite):
    yearly(lite).close()
    lite.at("02-01").ledger.lock("2026-01", "reported")
    before = months(lite)[0]
    lite.close_on("03-02")
    assert months(lite)[0] == before == (17, 0, 348)


def test_a_whole_year_leaves_nothing_deferred(lite):
    yearly(lite).close()
    lite.subscriptions.end("acme", at="period-end")
    for when in ("02-01", "07-09", "2027-01-02", "2027-02-03"):
        lite.close_on(when)
    assert [month.recognized for month in lite.revenue()][:13:12] == [17, 14]
    assert ([month.deferred for month in lite.revenue()][11:13], ledger(lite)) == (
        [14, 0],
        {"revenue": 365},
    )


@pytest.mark.parametrize("by", ["credit note", "free grant"])
def test_only_what_was_paid_for_is_released(lite, by):
    if by == "free grant":
        yearly(lite).prepaid.add("acme", 73, "welcome", free=True)
        lite.close()
    else:
        credit(lite, yearly(lite).invoice_on("01-15").number, 73)
    lite.close_on("02-01")
    assert [month.accrued for month in lite.at("02-11").revenue()] == [0, 8]
    assert ledger(lite) == {"deferred": Fraction("278.40"), "revenue": Fraction("13.60")}
    lite.subscriptions.end("acme", at="period-end")
    lite.close_on("2027-02-01")
    assert ledger(lite) == {"revenue": 292}
