"""Prepaid grants, fees in advance, one-offs and reissues."""

from datetime import timedelta
from fractions import Fraction
from random import Random

import pytest
from sqlalchemy import text

from credit_checks import ledger
from meterbook import Manner, Refused, verify_bundle
from meterbook.invoicing.close.cutoff import CloseOptions
from meterbook.invoicing.close.run import close
from scenario import SIGNED, Shop, catalog, lines, long, time, totals, use

LENIENT = "review_floor = 1000"
ADVANCE = 'fee = 31\nfee_timing = "advance"'
BIG = '[plans.big]\nextends = "basic"\nfee = 62'


def balances(shop):
    return [
        (str(balance.left), str(balance.available), balance.state) for balance in shop.balances()
    ]


def test_late_usage_draws_on_its_own_periods_grant_though_that_has_expired(shop, tmp_path):
    shop.terms(catalog())
    grant = shop.at("03-01").prepaid.add("acme", 105, "deal", expires="2026-04-01")
    assert lines(shop.invoices.show(grant.invoice)) == [("prepaid", "105.00")]
    shop.send(use(100, "03-10"))
    assert balances(shop) == [("105.00", "5.00", "valid")]
    assert totals(shop.close_on("04-02")) == ["0.00"]
    shop.send(use(12, "03-31"), use(50, "04-10"))
    shop.one_offs.credit("acme", 3, "goodwill")
    assert balances(shop) == [("5.00", "0.00", "lapsed")]
    assert totals(shop.preview()) == ["54.00"]
    april = shop.invoice_on("05-02")
    assert (str(april.total), lines(april)) == (
        "54.00",
        [
            ("usage", "50.00"),
            ("manual", "-3.00"),
            ("usage", "12.00", "Mar"),
            ("prepaid", "-5.00", "Mar"),
        ],
    )
    assert ledger(shop) == {"revenue": 159}
    assert [
        (month.month, month.recognized, month.invoiced, month.deferred) for month in shop.revenue()
    ] == [
        ("2026-03", 112, 105, 105),
        ("2026-04", 50, 0, 5),
        ("2026-05", -3, 54, 0),
    ]
    bundle = shop.evidence(april.number, tmp_path / "april.zip")
    assert verify_bundle(bundle.file).mismatches == []


def test_what_is_left_expires_only_past_the_age_bound(lite):
    lite.terms(catalog(policy=LENIENT))
    lite.at("03-01").prepaid.add("acme", 105, "deal", expires="2026-04-01")
    lite.send(use(60, "03-10", id="a"))
    lite.close_on("05-02")
    lite.close_on("05-31")
    lite.send(use(5, "03-11"))
    lite.close_on("06-02")  # both months closed in one run, so this is the first to count
    assert balances(lite) == [("40.00", "40.00", "lapsed")]
    lite.close_on("07-02")
    assert (balances(lite), ledger(lite)) == ([("0.00", "0.00", "ended")], {"revenue": 105})
    lite.events.void("acme", "use", "a", "wrong")
    assert lines(lite.invoice_on("08-02")) == [
        ("usage", "-60.00", "Mar"),
        ("prepaid", "60.00", "Mar"),
    ]
    assert (lite.balances()[0].expired, ledger(lite)) == (100, {"revenue": 105})


def test_a_held_adjustment_keeps_its_grant_alive(lite):
    lite.terms(catalog(policy="max_age_periods = 1"))
    lite.at("03-01").prepaid.add("acme", 100, "deal", expires="2026-04-01")
    lite.close_on("04-02")
    lite.send(use(70, "03-10"))
    (held,) = lite.close_on("05-02").held
    assert balances(lite) == [("100.00", "30.00", "lapsed")]
    lite.reviews.approve(held.id, reason="real")
    assert totals(lite.close_on("06-02")) == ["0.00"]
    assert lite.balances()[0].expired == 30


def test_the_earliest_expiry_pays_first_before_tax_and_a_credit_goes_back(lite):
    lite.terms(catalog(customer='tax = "10%"', plan="fee = 10", policy=LENIENT))
    sold = lite.at("03-01").prepaid.add("acme", 50, "deal")
    lite.prepaid.add("acme", 30, "welcome", expires="2026-06-01", free=True)
    assert str(lite.invoices.show(sold.invoice).total) == "55.00"
    lite.send(use(20, "03-10", id="a"), use(40, "03-11"))
    march = lite.invoice_on("04-02")
    assert [(line.grant, str(line.amount)) for line in march.lines[2:4]] == [
        (2, "-30.00"),
        (1, "-40.00"),
    ]
    assert ledger(lite) == {"revenue": 40, "deferred": 10, "tax": 5}
    lite.events.void("acme", "use", "a", "wrong")
    lite.send(use(25, "04-10"))
    assert lines(lite.invoice_on("05-02")) == [
        *[("fee", "10.00"), ("usage", "25.00"), ("prepaid", "-30.00")],
        *[("usage", "-20.00", "Mar"), ("prepaid", "20.00", "Mar"), ("tax", "0.50")],
    ]


def test_what_goes_back_is_offered_to_the_period_that_ran_short(lite):
    lite.terms(catalog(policy=LENIENT))
    lite.at("03-01").prepaid.add("acme", 105, "deal", expires="2026-05-01", free=True)
    lite.send(use(88, "03-10"), use(12, "03-11", id="a"), use(50, "04-10"))
    assert totals(lite.close_on("05-02")) == ["0.00", "45.00"]
    lite.events.void("acme", "use", "a", "wrong")
    assert lines(lite.invoice_on("06-02")) == [
        *[("usage", "-12.00", "Mar"), ("prepaid", "12.00", "Mar"), ("prepaid", "-12.00", "Apr")]
    ]
    assert ledger(lite) == {"revenue": 33}


def test_a_grant_pays_nothing_that_was_billed_before_it(lite):
    lite.terms(catalog(plan=ADVANCE, policy=LENIENT))
    lite.send(use(10, "03-10"))
    lite.close_on("04-02")
    lite.prepaid.add("acme", 500, "top-up", free=True)
    lite.send(use(3, "03-30"), use(7, "04-10"))
    assert lines(lite.invoice_on("05-02")) == [
        *[("usage", "7.00"), ("prepaid", "-7.00"), ("usage", "3.00", "Mar")],
        *[("fee", "31.00"), ("prepaid", "-31.00")],
    ]


def test_a_grant_that_starts_later_or_is_in_another_currency_does_not_pay(lite):
    lite.terms(catalog())
    lite.at("03-01").prepaid.add("acme", 9, "next year", start="2026-03-11", free=True)
    lite.prepaid.add("acme", 9, "euros", currency="eur", free=True)
    lite.send(use(5, "03-10"), use(5, "04-10"))
    assert totals(lite.close_on("05-02")) == ["5.00", "0.00"]


def test_a_default_subscription_draws_on_a_grant_from_before_its_first_event(lite):
    lite.terms(catalog(more='[default_subscription]\nplan = "basic"\nstart = 2026-01-01'))
    lite.at("03-10").customers.add("new")
    lite.prepaid.add("new", 8, "welcome", free=True)
    lite.one_offs.charge("new", 1, "stickers")
    lite.send(use(5, "03-11", customer="new"), use(5, "04-11", customer="new"))
    lite.close_on("05-02")
    assert [str(invoice.total) for invoice in lite.invoices.list("new")] == ["1.00", "0.00", "2.00"]
    assert ledger(lite) == {"revenue": 3}


def test_a_low_balance_raises_an_alert_and_a_refund_ends_the_grant(lite):
    lite.terms(catalog(customer='tax = "10%"'))
    lite.at("03-01").prepaid.add("acme", 100, "deal")
    lite.send(use(89, "03-10"))
    assert lite.alerts() == []
    lite.send(use(1, "03-10"))
    assert "acme is down to 10.00 USD" in lite.alerts()[0].message
    lite.close_on("04-02")
    lite.prepaid.revoke(1, "they left")
    assert (str(lite.invoices.show("CN-000001").total), lite.alerts()) == ("-11.00", [])
    assert ledger(lite) == {"revenue": 90, "tax": 9}


def test_verify_sees_a_balance_that_was_changed(lite):
    lite.terms(catalog())
    lite.at("03-01").prepaid.add("acme", 100, "deal")
    lite.send(use(60, "03-10"), use(60, "04-10"))
    lite.close_on("04-02")
    with lite.log.database.write() as tx:
        tx.execute(text("""UPDATE grants SET body = replace(body, '"60.00"', '"10.00"')"""))
    assert [mismatch.where for mismatch in lite.verify().mismatches] == ["grant 1"]
    closed = lite.close_on("05-02")
    (blocked,) = closed.blocked
    assert (closed.issued, blocked.customer, "grant 1" in blocked.reason) == ([], "acme", True)


def test_a_fee_in_advance_with_a_change_and_an_early_end(shop):
    shop.terms(catalog(plan=ADVANCE, more=BIG))
    assert shop.close_on("02-28").issued == []
    opening = shop.invoice_on("03-01")
    assert (opening.purpose, lines(opening)) == ("advance", [("fee", "31.00")])
    assert (shop.close().issued, ledger(shop)) == ([], {"deferred": 31})
    shop.subscriptions.change("acme", plan="big", at="2026-03-11")
    assert shop.close_on("03-10").issued == []
    assert lines(shop.invoice_on("03-11")) == [("fee", "-21.00"), ("fee", "42.00")]
    shop.send(use(5, "03-20"))
    march = shop.invoice_on("04-02")
    assert lines(march) == [("usage", "5.00"), ("fee", "62.00")]
    assert march.lines[1].description == "In advance for April 2026: Monthly fee"
    assert ledger(shop) == {"revenue": 57, "deferred": 62}
    shop.subscriptions.end("acme", at="2026-04-16")
    april = shop.invoice_on("04-17")
    assert (april.number, lines(april)) == ("CN-000001", [("fee", "-31.00")])
    assert ledger(shop) == {"revenue": 88}


def test_a_fee_is_refunded_if_its_period_is_taken_away(lite):
    lite.terms(catalog(plan=ADVANCE, subscription='start = 2026-03-01\ndiscount = "10%"'))
    assert totals(lite.close_on("03-02")) == ["27.90"]
    lite.terms(catalog(plan=ADVANCE, subscription="start = 2026-04-01"), retroactive=True)
    assert totals(lite.close_on("03-03")) == ["-27.90"]
    assert totals(lite.close_on("05-02")) == ["31.00", "31.00"]
    lite.subscriptions.end("acme", Manner(retroactive=True), at="2026-05-01")
    assert (totals(lite.close_on("05-03")), ledger(lite)) == (["-31.00"], {"revenue": 31})


def test_a_fee_is_refunded_if_its_subscription_is_taken_away(lite):
    lite.terms(toml := catalog(plan=ADVANCE))
    lite.close_on("03-02")
    lite.terms(toml.partition("[[customers")[0] + "subscriptions = []", retroactive=True)
    assert (totals(lite.close_on("03-03")), lite.close().issued) == (["-31.00"], [])
    assert ledger(lite) == {}


@pytest.mark.parametrize("seed", [0, *map(long, range(1, 12))])
def test_in_advance_comes_to_the_same_as_in_arrears(tmp_path, seed):
    """Before tax: through changes of plan, discount and tax, at any times, with any grant."""
    paid = []
    for timing in ("advance", "arrears"):
        chance, anyway = Random(seed), Manner(retroactive=True)
        with Shop(str(tmp_path / f"{timing}.db")) as shop:
            plan = f'fee = 100\nminimum = 120\nfee_timing = "{timing}"'
            more = f'{BIG}\n[plans.after]\nextends = "basic"\nfee_timing = "arrears"'
            shop.terms(catalog(plan=plan, more=more, subscription="start = 2026-03-07"))
            shop.at("03-07").prepaid.add("acme", chance.choice([1, 150, 900]), "deal")
            for _ in range(10):
                shop.send(use(chance.randint(0, 20), shop.now.isoformat()))
                at = shop.now + timedelta(days=chance.choice([0, 3, 20]))
                if (change := chance.choice(["basic", "big", "after", "10%", "tax"])) == "tax":
                    shop.customers.change("acme", tax=f"{chance.choice([0, 100])}%")
                elif change == "10%":
                    shop.subscriptions.change("acme", manner=anyway, discount=change)
                else:
                    shop.subscriptions.change("acme", change, anyway, at=at, later="drop")
                shop.close_on((shop.now + timedelta(days=chance.choice([1, 9, 25]))).isoformat())
            shop.subscriptions.end("acme", at=shop.now + timedelta(days=21))
            shop.close_on("2027-06-01")
            paid.append(ledger(shop) | {"tax": None})
    assert paid[0] == paid[1]


def test_one_offs_wait_for_the_next_invoice_or_go_alone(shop):
    shop.terms(catalog(customer='tax = "10%"'))
    shop.at("03-05").one_offs.charge("acme", 20, "ticket 7", description="Workshop")
    shop.one_offs.credit("acme", "4.3499999999999996", "outage")
    shop.one_offs.withdraw(shop.one_offs.charge("acme", 999, "slip").id, "a slip")
    alone = shop.invoices.show(shop.one_offs.credit("acme", 5, "sorry", now=True).document)
    assert (alone.number, lines(alone)) == ("CN-000001", [("manual", "-5.00"), ("tax", "-0.50")])
    march, april = shop.close_on("05-02").issued
    assert lines(march) == [("manual", "20.00"), ("manual", "-4.35"), ("tax", "1.57")]
    assert (march.lines[0].description, april.total, shop.one_offs.list()) == ("Workshop", 0, [])
    assert ledger(shop) == {"revenue": Fraction("10.65"), "tax": Fraction("1.07")}
    with pytest.raises(Refused, match="already billed on INV-000001"):
        shop.one_offs.withdraw(1, "too late")


def test_a_one_off_whose_invoice_will_never_come_goes_alone(lite):
    lite.terms(catalog())
    lite.close_on("04-02")
    lite.one_offs.charge("acme", 20, "exit fee")
    lite.subscriptions.end("acme", Manner(retroactive=True), at="2026-04-01")
    assert (totals(lite.close()), lite.close().issued) == (["20.00"], [])
    assert lite.one_offs.charge("acme", 1, "postage").document == "INV-000003"


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"customer": "acne"}, "did you mean 'acme'"),
        ({"amount": "-5"}, "must not be negative"),
        ({"amount": "0.004"}, "comes to nothing in USD"),
        ({"amount": "1,000"}, "not an exact number"),
        ({"amount": 0.1}, "not an exact number"),
        ({"currency": "US"}, "not an ISO 4217 currency"),
        ({"reason": " "}, "a reason is required"),
        ({"expires": "2026-04-01"}, "would cover no period"),
        ({"customer": "held"}, "on hold"),
    ],
)
def test_a_bad_grant_changes_nothing(lite, asked, cause):
    lite.terms(catalog(more="[customers.held]\nhold = true"))
    lite.close_on("04-02")
    before = lite.history(), lite.invoices.list()
    with pytest.raises(Refused, match=cause):
        lite.prepaid.add(**{"customer": "acme", "amount": 5, "reason": "deal"} | asked)
    assert (lite.history(), lite.invoices.list(), lite.balances()) == (*before, [])


def test_a_reissue_changes_the_details_and_nothing_else(shop, tmp_path):
    shop.terms(catalog(customer='tax = "10%"', policy='adjustments = "amendment"'))
    shop.at("03-01").prepaid.add("acme", 30, "welcome", free=True)
    shop.send(use(100, "03-10", id="a"))
    first = shop.invoice_on("04-02")
    with pytest.raises(Refused, match="mend those first"):
        shop.reissue(first.number, "no cause")
    shop.ledger.lock("2026-03", "reported")
    before, revenue = ledger(shop), shop.revenue()
    shop.customers.change("acme", name="Acme Ltd", tax="20%")
    result = shop.reissue(first.number, "wrong name")
    credit, again = result.cancellation, result.replacement
    assert (credit.cancels, credit.bill_to.name, lines(credit)) == (
        "INV-000001",
        "acme",
        [("usage", "-100.00"), ("prepaid", "30.00"), ("tax", "-7.00")],
    )
    assert (again.replaces, again.bill_to.name, again.lines) == (
        "INV-000001",
        "Acme Ltd",
        first.lines,
    )
    assert (shop.invoices.show(first.number), ledger(shop), shop.revenue()) == (
        first,
        before,
        revenue,
    )
    for number, cause in [("INV-000001", "reissued, as INV-000002"), ("CN-000001", "cannot be")]:
        with pytest.raises(Refused, match=cause):
            shop.reissue(number, "again")
    shop.send(use(5, "03-11", id="late"))
    amendment = shop.invoice_on("04-03")
    assert (amendment.amends, str(amendment.total)) == ("INV-000002", "5.50")
    shop.customers.change("acme", name="Acme plc")
    copy = shop.reissue(amendment.number, "wrong again").replacement.number
    assert [event.id for event in shop.explain(copy, 1).lines[0].events] == ["late"]
    assert [one.number for one in shop.trace("a")[0].billed] == ["INV-000002"]
    assert [one.number for one in shop.invoices.related("INV-000002").corrected_by] == [copy]
    assert verify_bundle(shop.evidence(credit.number, tmp_path / "b.zip").file).mismatches == []
    assert shop.reconcile().diffs == []


def test_documents_of_no_period_can_be_shown_in_every_way(lite, tmp_path):
    lite.terms(catalog(plan=ADVANCE))
    lite.at("03-01").prepaid.add("acme", 30, "deal", expires="2027-03-01")
    lite.one_offs.charge("acme", 1, "postage", now=True)
    lite.close()
    for invoice in lite.invoices.list():
        assert len(lite.explain(invoice.number).lines) == len(invoice.lines)
        assert (
            verify_bundle(lite.evidence(invoice.number, tmp_path / invoice.number).file).checked
            == 1
        )
        lite.render(invoice.number, page := tmp_path / f"{invoice.number}.html")
        assert invoice.lines[0].item in page.read_text()
        with pytest.raises(Refused, match="bills no usage"):
            lite.reprice(invoice.number)
    assert lite.invoices.list()[0].lines[0].description.endswith("through 28 February 2027")
    assert lite.invoices.list()[2].period_end == time("04-01")


def test_a_request_that_is_sent_again_adds_nothing(site):
    asked = {"customer": "acme", "amount": "50", "reason": "top-up"}
    http = site.approve
    for route in ("prepaid", "credits", "charges"):
        first, again = (
            http.post(f"/v1/{route}", json=asked, headers={"Idempotency-Key": route}).json()
            for _ in range(2)
        )
        assert first == again
    assert [one["available"] for one in http.get("/v1/prepaid").json()["data"]] == ["50.00"]
    assert [one["amount"] for one in http.get("/v1/one-offs").json()["data"]] == [
        "-50.00",
        "50.00",
    ]


@pytest.mark.parametrize(
    "edit", [{"subscription": "start = 2026-03-01"}, {"customer": 'timezone = "Asia/Tokyo"'}]
)
def test_a_first_period_that_moves_earlier_is_billed_ahead_once(lite, edit):
    lite.terms(catalog(plan=ADVANCE, subscription="start = 2026-03-10"))
    lite.close_on("03-11")
    terms = {"plan": ADVANCE, "subscription": "start = 2026-03-10"} | edit
    lite.terms(catalog(**terms), retroactive=True)
    refund, again = lite.close().issued
    assert (refund.total, lite.close().issued) == (-22, [])
    assert ledger(lite) == {"deferred": again.total}


def test_a_grant_waits_for_usage_that_would_begin_a_default_subscription(lite):
    lite.terms(catalog(more='[default_subscription]\nplan = "basic"\nstart = 2026-01-01'))
    for name in ("late", "silent"):
        lite.at("03-01").customers.add(name)
        lite.prepaid.add(name, 105, "deal", expires="2026-04-01")
    lite.close_on("04-02")
    lite.send(use(100, "03-30", customer="late"))
    assert totals(lite.close()) == ["0.00"]
    lite.close_on("07-03")
    assert [balance.expired for balance in lite.balances()] == [5, 105]


def test_a_free_grant_comes_off_the_months_that_earned_what_it_paid(lite):
    lite.terms(
        catalog(plan=ADVANCE, subscription='start = 2026-03-15\nalign = "start"\nend = 2026-04-15')
    )
    lite.at("03-15").prepaid.add("acme", 131, "welcome", free=True)
    assert (totals(lite.close()), ledger(lite)) == (["0.00"], {})
    lite.send(use(100, "03-20"))
    lite.close_on("04-16")
    assert [(month.recognized, month.deferred) for month in lite.revenue()] == [(0, 0), (0, 0)]


@pytest.mark.parametrize(("free", "credit"), [(False, "-5.00"), (True, "0.00")])
def test_a_credit_does_not_revive_a_revoked_grant(lite, free, credit):
    lite.terms(catalog(meter=SIGNED))
    lite.at("03-01").prepaid.add("acme", 100, "deal", free=free)
    lite.send(use(60, "03-10"))
    lite.close_on("04-02")
    lite.prepaid.revoke(1, "they left")
    lite.send(use(-5, "03-11"))
    assert (totals(lite.close_on("05-02")), balances(lite)) == (
        [credit],
        [("0.00", "0.00", "ended")],
    )
    assert ledger(lite) == ({} if free else {"revenue": 55})


def test_the_scheduler_issues_nothing_that_is_left_to_a_person(lite):
    lite.terms(toml := catalog(plan=ADVANCE, policy='issue = "manual"'))
    lite.at("02-27").one_offs.charge("acme", 500, "setup")
    assert totals(lite.close_on("03-02")) == ["531.00"]
    lite.one_offs.charge("acme", 7, "exit")
    lite.terms(toml.partition("[[customers")[0] + "subscriptions = []", retroactive=True)
    assert close(lite.log, CloseOptions(scheduled=True)).issued == []
    assert totals(lite.close()) == ["-31.00", "7.00"]


def test_a_grant_counts_only_while_it_is_valid_and_as_it_was_granted(lite):
    lite.at("03-10").terms(catalog())
    with pytest.raises(Refused, match="would cover no period"):
        lite.prepaid.add("acme", 500, "slip", expires="2026-01-01")
    lite.prepaid.add("acme", 100, "deal")
    lite.prepaid.add("acme", 200, "renewal", start="2027-01-01")
    lite.send(use(99, "03-10"))
    assert [alert.kind for alert in lite.alerts()] == ["prepaid_low"]
    with lite.log.database.write() as tx:
        tx.execute(text("""UPDATE grants SET body = replace(body, '"200.00"', '"900.00"')"""))
    assert [mismatch.where for mismatch in lite.verify().mismatches] == ["grant 2"]


def test_lines_say_how_they_stand_to_what_was_billed_in_advance(lite):
    plan, subscription = 'fee = 31\nfee_timing = "advance"', 'start = 2026-03-01\ndiscount = "10%"'
    lite.terms(catalog(plan=plan, subscription=subscription))
    lite.close_on("03-01")
    lite.subscriptions.end("acme", at="2026-03-11")
    lite.send(use(100, "03-10"))
    assert [(line.description, str(line.amount)) for line in lite.invoice_on("04-02").lines] == [
        ("Monthly fee: credit for what was billed in advance", "-21.00"),
        ("Units, 1 March 2026 to 10 March 2026", "100.00"),
        ("Discount of 10%, less what was billed in advance", "-7.90"),
    ]


def test_a_grant_does_not_cover_the_period_that_begins_as_it_expires(lite):
    lite.terms(catalog())
    lite.at("03-01").prepaid.add("acme", 100, "deal", expires="2026-04-01", free=True)
    lite.send(use(10, "03-10"), use(20, "04-10"))
    assert totals(lite.close_on("05-02")) == ["0.00", "20.00"]


def test_a_credit_goes_back_to_the_last_grant_drawn_and_no_more_than_it_paid(lite):
    lite.terms(catalog(policy=LENIENT))
    lite.at("03-01").prepaid.add("acme", 50, "trial", expires="2026-04-01", free=True)
    lite.prepaid.add("acme", 100, "deal", free=True)
    lite.send(use(30, "03-10"), use(25, "03-11", "wrong"), use(15, "03-12", "worse"))
    lite.close_on("04-02")
    lite.events.void("acme", "use", "worse", "a test")
    lite.close_on("05-02")
    assert [str(balance.left) for balance in lite.balances()] == ["0.00", "95.00"]
    lite.events.void("acme", "use", "wrong", "a test")
    assert lines(lite.invoice_on("06-02"))[-3:] == [
        ("usage", "-25.00", "Mar"),
        ("prepaid", "20.00", "Mar"),
        ("prepaid", "5.00", "Mar"),
    ]


def test_a_balance_from_another_biller_is_deferred_with_no_invoice(lite):
    lite.at("03-01").terms(catalog(customer='tax = "10%"'))
    lite.prepaid.add("acme", 300, "from the old biller", carried_over=True)
    lite.send(use(100, "03-10"))
    lite.close_on("04-02")
    assert [str(invoice.total) for invoice in lite.invoices.list()] == ["0.00"]
    assert [(month.recognized, month.invoiced, month.deferred) for month in lite.revenue()] == [
        (100, 0, 300),
        (0, 0, 200),
    ]
    assert lite.reconcile().diffs == []
